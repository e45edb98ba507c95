"""Finds the fastest plan from a profiler's timings, and checks it whole."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from stretto import ops
from stretto.errors import InputError, PlanError
from stretto.formats.onnx_reader import fingerprint
from stretto.passes.pipeline import inferred_copy
from stretto.plan import Candidate, Plan
from stretto.routines.cpu.movement import Adapter
from stretto.routines.routine import Routine
from stretto.runtime.executable import Executable, Frame, ShapeNotCovered
from stretto.runtime.program import Program
from stretto.signature import conform
from stretto.tuning.ceilings import measure_ceilings
from stretto.tuning.compiler import blank_plan, build
from stretto.tuning.profiler import Profiler
from stretto.tuning.search import greedy
from stretto.tuning.selection import Selection, estimated, select

FLOAT32_ERROR = 1e-4
ALLOWED_ERROR = FLOAT32_ERROR / 3  # Leaves room for inputs that the check did not see.
CHECKED_SAMPLES = 2
WHOLE_RUN_SECONDS = 0.4

# If a plan is not accurate enough, the routines that round differently go, the least proven first.
BACK_OFF: Sequence[Callable[[Routine], bool]] = (
    lambda routine: True,
    lambda routine: routine.level != "faster" or routine.estimate() is not None,
    lambda routine: routine.level != "faster",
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
        profiler.progress("Compiling the default plan", 0, 1)
        default = _Contender(profiler, select(catalog, lambda layer: estimated(catalog, layer)))
        compiled = time.monotonic()
        default.run(profiler.feeds[0])
        reference = inferred_copy(profiler.source)
        samples = profiler.feeds[: CHECKED_SAMPLES if profiler.options.time_budget is None else 1]
        expected = [(feed, ops.run_reference(reference, feed)) for feed in samples]
        # The rest of a budget must cover compiling the winner, and timing it.
        budget = math.inf if profiler.options.time_budget is None else profiler.options.time_budget
        profiler.profile((profiler.started or began) + budget - 1.2 * (compiled - began) - 3 * WHOLE_RUN_SECONDS)

        profiler.progress("Checking the plan", 0, 1)
        default.error, rivals, gain = default.error_on(expected), [default], None
        for selection, gain in self._selections() if profiler.timings else ():  # noqa: B007
            rival = _Contender(profiler, selection)
            rival.error = rival.error_on(expected)
            rivals.append(rival)
            if rival.error <= ALLOWED_ERROR:
                break
        # An ill-conditioned model is inexact under any plan, and then only a clearly worse one is refused.
        limit = max(ALLOWED_ERROR, 2 * min(rival.error for rival in rivals))
        _time_in_turns(rivals, profiler.feeds[0])
        winner = min((rival for rival in rivals if rival.error <= limit), key=lambda rival: rival.time)
        plan = replace(self._plan_of(winner), default_time=default.time, search_gain=gain)
        self._result = replace(plan, proven=plan.proven and winner is not default), winner.program
        return self.plan

    def _selections(self) -> Iterator[tuple[Selection, float]]:
        """The best selection at each stage of backing off, and what it gains over each layer's own fastest."""
        profiler = self.profiler
        for admits in BACK_OFF:

            def candidates(layer: Any) -> list:
                priced = profiler.candidates(layer)
                admitted = [entry for entry in priced if admits(entry[0])]
                return admitted if any(len(routine.layers) == 1 for routine, _ in admitted) else priced

            best = select(profiler.catalog, candidates, profiler.adapter_time)
            local = select(profiler.catalog, candidates, profiler.adapter_time, greedy)
            yield best, local.cost / best.cost if best.cost else 1.0
            if all(step.level != "faster" for step in best.steps):
                break

    def _plan_of(self, winner: _Contender) -> Plan:
        profiler, routines = self.profiler, winner.selection.steps
        ceilings, plan = measure_ceilings(profiler.machine), blank_plan(profiler.catalog, routines)
        are_cold = len(winner.program.weights) > profiler.machine.cpu.l3 // 2
        steps = []
        for step, routine, seconds in zip(plan.steps, routines, winner.step_times()):
            timed = [] if isinstance(routine, Adapter) else profiler.timings.get(routine.layer, [])
            candidates = [Candidate(str(r.descriptor), dict(r.params), t, len(r.layers)) for r, t in timed]
            candidates.sort(key=lambda candidate: (-candidate.covers, candidate.time))
            steps.append(
                replace(step, time=seconds, floor=ceilings.floor(routine, are_cold), candidates=(*candidates,))
            )
        figures: dict[str, Any] = {"time": winner.time, "error": winner.error, "proven": winner.selection.proven}
        return replace(plan, steps=tuple(steps), fingerprint=fingerprint(profiler.source), **figures)

    def _finished(self) -> tuple[Plan, Program]:
        if self._result is None:
            raise PlanError("there is no plan yet; call optimize() first")
        return self._result


class _Contender:
    """A whole plan, compiled."""

    def __init__(self, profiler: Profiler, selection: Selection) -> None:
        self.selection, self.program = selection, build(profiler.catalog, selection.steps)
        self.frame = Frame(Executable(self.program, profiler.machine.threads))
        self.error = math.inf
        self.stage_times: list[np.ndarray] = []

    def arrays(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        return conform(self.program.inputs, feed, self.program.defaults)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self.frame.run(self.arrays(feed))
        except ShapeNotCovered:
            shapes = ", ".join(f"{name!r} {list(np.shape(array))}" for name, array in feed.items())
            raise InputError(f"cannot tune at the shapes {shapes}: they are empty or do not fit the model") from None

    def error_on(self, expected: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> float:
        names = [info.name for info in self.program.outputs]
        pairs = [(y, outputs[name]) for feed, outputs in expected for name, y in zip(names, self.run(feed))]
        return max((relative_error(*pair) for pair in pairs), default=0.0)

    @property
    def time(self) -> float:
        return float(np.median(np.sum(self.stage_times, axis=1)))

    def step_times(self) -> list[float]:
        steps = np.array([stage.step for stage in self.program.stages], int)
        return np.bincount(steps, np.median(self.stage_times, axis=0), len(self.selection.steps)).astype(float).tolist()


def _time_in_turns(rivals: Sequence[_Contender], feed: Mapping[str, Any]) -> None:
    """Each turn starts with a run that is not counted, which displaces the rival's weights from the caches."""
    for _ in range(4):
        for rival in rivals:
            arrays, stop, count = rival.arrays(feed), time.perf_counter() + WHOLE_RUN_SECONDS / 4, 0
            rival.frame.run(arrays)
            while count == 0 or (time.perf_counter() < stop and count < 50):
                rival.stage_times.append(rival.frame.time(arrays))
                count += 1


def relative_error(result: Any, reference: Any) -> float:
    """‖result − reference‖ / ‖reference‖ over the finite elements. The others must be the same."""
    if not isinstance(reference, np.ndarray) or reference.dtype.kind not in "fiub":
        return 0.0
    if np.shape(result) != reference.shape:
        return math.inf
    got, wanted = np.asarray(result, np.float64), reference.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    return float(np.linalg.norm(got[finite] - wanted[finite]) / (np.linalg.norm(wanted[finite]) or 1.0))
