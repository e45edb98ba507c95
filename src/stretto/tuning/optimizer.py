"""Finds the fastest plan from a profiler's timings, and checks it whole."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from stretto.errors import PlanError, PlanWarning
from stretto.formats.onnx_reader import fingerprint
from stretto.graph import Node
from stretto.ops.evaluation import run_graph
from stretto.passes.inference import inferred_copy
from stretto.plan import Candidate, Plan
from stretto.routines.control import COMPILED, Control
from stretto.routines.routine import Routine
from stretto.runtime import cache
from stretto.runtime.program import Program
from stretto.tuning.ceilings import measure_ceilings
from stretto.tuning.compiler import Body, blank_plan, follow
from stretto.tuning.contender import Contender, time_in_turns
from stretto.tuning.preparation import Sample, observed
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
        default.run(profiler.samples[0])
        reference = inferred_copy(profiler.source)
        names = [value.name for value in reference.outputs]
        samples = [*(group[0] for group in profiler.groups), *profiler.groups[0][1:]]
        samples = samples[: CHECKED_SAMPLES if budget is None else 1]
        expected = [(sample, dict(zip(names, run_graph(reference, *sample)))) for sample in samples]
        default.check(expected)

        start = default
        if self._tune_bodies(default, deadline):
            start = Contender(catalog, default.selection)
            start.check(expected)
        profiler.profile(deadline - plan_seconds)
        best = select(catalog, profiler.candidates, profiler.adapter_time)
        local = select(catalog, profiler.candidates, profiler.adapter_time, greedy)
        mark, rivals = fingerprint(profiler.source), [*dict.fromkeys((default, start))]
        for rival in self._contenders(start, best, mark, deadline - 2 * plan_seconds):
            rival.check(expected)
            rivals += [] if rival in rivals else [rival]
            if rival.error <= ALLOWED_ERROR:
                break
        # An ill-conditioned model is inexact under any plan, and then only a clearly worse one is refused.
        limit = max(ALLOWED_ERROR, 2 * min(rival.error for rival in rivals))
        time_in_turns(rivals, profiler.groups, deadline)
        accurate = [rival for rival in rivals if rival.error <= limit]
        # Tuned bodies have each beaten their defaults already.
        winner = min(accurate, key=lambda rival: (rival is default is not start, rival.time))
        if winner.error > FLOAT32_ERROR:
            cause = "the model may be ill-conditioned, discontinuous or random"
            warnings.warn(f"every plan differs from the reference, by {winner.error:.1e}; {cause}", PlanWarning, 2)
        figures: dict[str, Any] = {"time": winner.time, "default_time": default.time, "error": winner.error}
        if profiler.timings:
            figures |= {"proven": best.proven, "search_gain": local.cost / best.cost if best.cost else 1.0}
        self._result = replace(self._plan_of(winner), fingerprint=mark, **figures), winner.program
        return self.plan

    def _tune_bodies(self, default: Contender, deadline: float) -> bool:
        """Tune the bodies of control flow on what they are given for the samples, and say whether there were any."""
        layers = [step.layer for step in default.selection.steps if isinstance(step, Control)]
        bodies = {(layer, role): body for layer in layers for role, body in layer.attrs[COMPILED].items()}
        calls: dict[tuple[Node, str], list] = {}
        for sample in self.profiler.samples if bodies else ():
            for body in bodies.values():
                body.calls = []
            default.run(sample)
            for key, body in bodies.items():
                if body.calls:
                    calls.setdefault(key, []).extend(body.calls)
                body.calls = None
        for done, ((layer, role), given) in enumerate(calls.items()):
            body = bodies[layer, role]
            source = observed(body.source, *given[0])
            ranks = [[*map(_rank, inputs)] for inputs, _ in given]
            samples = [Sample.of(source, *call) for call, rank in zip(given, ranks) if rank == ranks[0]]
            share = max(0.0, deadline - time.monotonic()) / (len(calls) - done + 1)
            options = replace(body.options, time_budget=None if share == math.inf else share)
            with Optimizer(Profiler(source, options, samples, progress=self.profiler.progress)) as optimizer:
                tuned = Body(body.source, body.options, optimizer.optimize(), optimizer.program)
            layer.attrs[COMPILED] = layer.attrs[COMPILED] | {role: tuned}
        return bool(calls)

    def _contenders(self, default: Contender, best: Selection, mark: str, deadline: float) -> Iterator[Contender]:
        """The fastest plan, then ever more cautious ones."""
        profiler, catalog, known = self.profiler, self.profiler.catalog, [default]

        def compiled(selection: Selection) -> Contender:
            wanted = [*map(identity, selection.steps)]
            same = (rival for rival in known if [*map(identity, rival.selection.steps)] == wanted)
            return next(same, None) or Contender(catalog, selection)

        sizes = [group[0].sizes for group in profiler.groups]
        key = cache.key_of("rehearsal", mark, profiler.machine, sizes, profiler.options.routines)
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
        ceilings, plan = measure_ceilings(profiler.machine), winner.plan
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


def _rank(item: Any) -> int | None:
    return getattr(item, "ndim", None)
