"""Finds the fastest plan from a profiler's timings, and checks it whole."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from stretto import ops
from stretto.errors import PlanError, PlanWarning
from stretto.formats.onnx_reader import fingerprint
from stretto.graph import Node
from stretto.passes.inference import inferred_copy
from stretto.plan import Candidate, Plan
from stretto.routines.routine import Routine
from stretto.runtime import cache
from stretto.runtime.program import Program
from stretto.tuning.ceilings import measure_ceilings
from stretto.tuning.compiler import blank_plan, follow
from stretto.tuning.contender import Contender, time_in_turns
from stretto.tuning.profiler import Profiler
from stretto.tuning.rehearsal import best_of, rehearse
from stretto.tuning.search import greedy
from stretto.tuning.selection import Priced, Selection, estimated, has_own, identity, select

FLOAT32_ERROR = 1e-4
ALLOWED_ERROR = FLOAT32_ERROR / 3  # Leaves room for inputs that the check did not see.
CHECKED_SAMPLES = 2

# If a plan is not accurate enough, the routines that round differently go, the least proven first,
# and at last all but the plainest.
BACK_OFF: Sequence[Callable[[Routine], bool]] = (
    lambda routine: routine.level != "faster" or routine.estimate() is not None,
    lambda routine: routine.level != "faster",
    lambda routine: routine.level != "faster" and len(routine.layers) == 1 and not routine.depends_on_data,
)


class Optimizer:
    """``optimize`` profiles, searches, and keeps the result only if it is accurate and beats the default plan."""

    def __init__(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self._result: tuple[Plan, Program] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()

    @property
    def plan(self) -> Plan:
        return self._finished()[0]

    @property
    def program(self) -> Program:
        return self._finished()[1]

    def cleanup(self) -> None:
        self.profiler.cleanup()

    def optimize(self) -> Plan:
        profiler, catalog, began = self.profiler, self.profiler.catalog, time.monotonic()
        budget = profiler.options.time_budget
        deadline = math.inf if budget is None else (profiler.started or began) + budget
        profiler.progress("Compiling the default plan", 0, 1)
        default = Contender(catalog, select(catalog, lambda layer: estimated(catalog, layer)))
        plan_seconds = 1.2 * (time.monotonic() - began) + 0.5  # To compile and time one more plan.
        default.run(profiler.feeds[0])
        reference = inferred_copy(profiler.source)
        samples = profiler.feeds[: CHECKED_SAMPLES if budget is None else 1]
        expected = [(feed, ops.run_reference(reference, feed)) for feed in samples]
        default.check(expected)

        profiler.profile(deadline - plan_seconds)
        best = select(catalog, profiler.candidates, profiler.adapter_time)
        local = select(catalog, profiler.candidates, profiler.adapter_time, greedy)
        mark, rivals = fingerprint(profiler.source), [default]
        for rival in self._contenders(default, best, mark, deadline - 2 * plan_seconds):
            rival.check(expected)
            rivals += [] if rival is default else [rival]
            if rival.error <= ALLOWED_ERROR:
                break
        # An ill-conditioned model is inexact under any plan, and then only a clearly worse one is refused.
        limit = max(ALLOWED_ERROR, 2 * min(rival.error for rival in rivals))
        time_in_turns(rivals, profiler.feeds, deadline)
        winner = min((rival for rival in rivals if rival.error <= limit), key=lambda rival: rival.time)
        if winner.error > FLOAT32_ERROR:
            cause = "the model may be ill-conditioned, discontinuous or random"
            warnings.warn(f"every plan differs from the reference, by {winner.error:.1e}; {cause}", PlanWarning, 2)
        figures: dict[str, Any] = {"time": winner.time, "default_time": default.time, "error": winner.error}
        if profiler.timings:
            figures |= {"proven": best.proven, "search_gain": local.cost / best.cost if best.cost else 1.0}
        self._result = replace(self._plan_of(winner), fingerprint=mark, **figures), winner.program
        return self.plan

    def _contenders(self, default: Contender, best: Selection, mark: str, deadline: float) -> Iterator[Contender]:
        """The fastest plan, then ever more cautious ones."""
        profiler, catalog, known = self.profiler, self.profiler.catalog, [default]

        def compiled(selection: Selection) -> Contender:
            wanted = [*map(identity, selection.steps)]
            same = (rival for rival in known if [*map(identity, rival.selection.steps)] == wanted)
            return next(same, None) or Contender(catalog, selection)

        key = cache.key_of("rehearsal", mark, profiler.machine, profiler.options.routines)
        if profiler.timings and (entry := cache.fetch(key)):
            best = follow(catalog, Plan.from_json(entry[0]))
        elif profiler.timings and time.monotonic() < deadline:
            known = rehearse(profiler, default, deadline)
            best = best_of(profiler, known)
            if time.monotonic() < deadline:
                cache.store(key, blank_plan(catalog, best.steps).to_json())
        profiler.progress("Checking the plan", 0, 1)
        yield compiled(best)
        for admits in BACK_OFF:

            def candidates(layer: Node) -> list[Priced]:
                priced = profiler.candidates(layer)
                admitted = [entry for entry in priced if admits(entry[0])]
                return admitted if has_own(admitted) else priced

            if not all(map(admits, best.steps)):
                best = select(catalog, candidates, profiler.adapter_time)
                yield compiled(best)

    def _plan_of(self, winner: Contender) -> Plan:
        profiler, routines = self.profiler, winner.selection.steps
        ceilings, plan = measure_ceilings(profiler.machine), blank_plan(profiler.catalog, routines)
        are_cold = len(winner.program.weights) > profiler.machine.cpu.l3 // 2
        steps = []
        for step, routine, seconds in zip(plan.steps, routines, winner.step_times()):
            timed = profiler.timings.get(routine.layer, [])
            candidates = [Candidate(str(r.descriptor), dict(r.params), t, len(r.layers)) for r, t in timed]
            candidates.sort(key=lambda candidate: (-candidate.covers, candidate.time))
            steps.append(
                replace(step, time=seconds, floor=ceilings.floor(routine, are_cold), candidates=(*candidates,))
            )
        return replace(plan, steps=tuple(steps))

    def _finished(self) -> tuple[Plan, Program]:
        if self._result is None:
            raise PlanError("there is no plan yet; call optimize() first")
        return self._result
