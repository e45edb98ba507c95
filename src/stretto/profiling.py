"""Where the time of a model's real runs goes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stretto import system
from stretto.files import atomic_path
from stretto.plan import Plan, Step
from stretto.runtime.executable import Executable, Frame
from stretto.runtime.program import Program
from stretto.runtime.variants import Link

MOST_TRACED = 20_000  # Runs and stages. The totals cover earlier ones too.

_PROFILE: ContextVar[Profile] = ContextVar("profile")  # That of the model which is running. Its bodies report there.


class TimedStage(NamedTuple):
    name: str
    time: float


@dataclass(frozen=True)
class TimedStep(Step):
    """Its ``time``, and that of each stage, is in seconds for an average run of the model."""

    stages: tuple[TimedStage, ...] = ()
    calls: int = 0
    """How often it ran in all."""
    depth: int = 0
    """The number of bodies of control flow that it lies in."""


class _Outline(NamedTuple):
    """What a profile keeps of a program. Each stage has a name and its step's number. A body lies ``within`` the step
    that produces those values. Equal programs have equal keys."""

    steps: Sequence[Step]
    stages: Sequence[tuple[str, int]]
    within: tuple[str, ...]
    key: Hashable


@dataclass
class _Tally:
    outline: _Outline
    seconds: np.ndarray
    calls: int = 0


class _Span(NamedTuple):
    """One run of a program or, without an outline, of the model. Starts are nanoseconds of the monotonic clock."""

    outline: _Outline | None
    thread: int
    starts: Any
    seconds: Any


class Profile:
    """The times of all runs since the model was made or ``clear`` was called, and a trace of the latest."""

    def __init__(self) -> None:
        self._lock = system.thread_lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.runs, self._seconds, self._traced = 0, 0.0, 0
            self._tallies: dict[Hashable, _Tally] = {}
            self._spans: deque[tuple[int, _Span]] = deque()

    @property
    def time(self) -> float:
        """The seconds of an average run."""
        return self._seconds / max(self.runs, 1)

    @property
    def steps(self) -> list[TimedStep]:
        """In the order in which they run. Each is followed by the steps of its bodies, whose times it includes."""
        with self._lock:
            return [*self._steps_within(())]

    def events(self) -> list[dict[str, Any]]:
        """The latest runs, their steps and their stages, as Chrome's trace events."""
        with self._lock:
            spans = [span for _, span in self._spans]
        origin = min((int(span.starts[0]) for span in spans), default=0)
        events = [event for span in spans for event in _events(span, origin)]
        return sorted(events, key=lambda event: (event["ts"], -event["dur"]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens."""
        with atomic_path(path) as temporary:
            temporary.write_text(json.dumps({"traceEvents": self.events(), "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        return f"Profile(runs={self.runs}, time={self.time:.3g})"

    def measure(self, run: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        """Make a run of the model, and count it unless it fails."""
        token, start = _PROFILE.set(self), time.monotonic_ns()
        try:
            results = run(*arguments)
        finally:
            _PROFILE.reset(token)
        seconds = (time.monotonic_ns() - start) * 1e-9
        with self._lock:
            self.runs, self._seconds = self.runs + 1, self._seconds + seconds
            self._trace(1, _Span(None, threading.get_native_id(), [start], seconds))
        return results

    def _note(self, outline: _Outline, starts: np.ndarray, seconds: np.ndarray) -> None:
        with self._lock:
            if not (tally := self._tallies.get(outline.key)):
                tally = self._tallies[outline.key] = _Tally(outline, np.zeros_like(seconds))
            tally.seconds += seconds
            tally.calls += 1
            self._trace(len(starts), _Span(outline, threading.get_native_id(), starts, seconds))

    def _trace(self, size: int, span: _Span) -> None:
        self._spans.append((size, span))
        self._traced += size
        while self._traced > MOST_TRACED:
            self._traced -= self._spans.popleft()[0]

    def _steps_within(self, holder: tuple[str, ...], outer: Sequence[_Tally] = ()) -> Iterator[TimedStep]:
        for tally in self._tallies.values():
            if tally.outline.within != holder or any(tally is other for other in outer):
                continue
            means = (tally.seconds / max(self.runs, 1)).tolist()
            for step, indices in _by_step(tally.outline):
                stages = tuple(TimedStage(tally.outline.stages[index][0], means[index]) for index in indices)
                fields: dict[str, Any] = vars(step) | {"time": float(sum(stage.time for stage in stages))}
                yield TimedStep(**fields, stages=stages, calls=tally.calls, depth=len(outer))
                if step.routine.endswith("/control"):
                    yield from self._steps_within(step.values, [*outer, tally])


def timed_link(plan: Plan | None, within: tuple[str, ...] = ()) -> Link:
    """Makes executables that report to the running model's profile. ``plan`` is that of the general program."""
    return partial(_TimedExecutable, plan, within)


class _TimedExecutable(Executable):
    def __init__(self, plan: Any, within: tuple[str, ...], program: Program, threads: int) -> None:
        super().__init__(program, threads)
        steps, stages = (program.plan or plan).steps, [(stage.name, stage.step) for stage in program.stages]
        key = repr((within, [(step.values, step.routine) for step in steps], stages))
        self.outline = _Outline(steps, stages, within, key)

    def new_frame(self) -> Frame:
        return _TimedFrame(self)


class _TimedFrame(Frame):
    def __init__(self, executable: _TimedExecutable) -> None:
        super().__init__(executable)
        self._outline = executable.outline
        self.start_clock()

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None, inherited: Sequence[int] = ()
    ) -> list[Any]:
        results = super().run(inputs, outputs, inherited)
        _PROFILE.get()._note(self._outline, self.clock.copy(), self.stage_seconds())
        return results


def _by_step(outline: _Outline) -> Iterator[tuple[Step, list[int]]]:
    """Each step with the numbers of its stages."""
    indices: list[list[int]] = [[] for _ in outline.steps]
    for index, (_, number) in enumerate(outline.stages):
        indices[number].append(index)
    return zip(outline.steps, indices)


def _events(span: _Span, origin: int) -> Iterator[dict[str, Any]]:
    def event(category: str, name: str, first: int, seconds: float, **arguments: Any) -> dict[str, Any]:
        times = {"ts": (int(span.starts[first]) - origin) / 1e3, "dur": round(float(seconds) * 1e6, 3)}
        place = {"pid": os.getpid(), "tid": span.thread}
        return {"name": name, "cat": category, "ph": "X", **times, **place, "args": arguments}

    if span.outline is None:
        yield event("run", "run", 0, span.seconds)
        return
    for step, indices in _by_step(span.outline):
        if indices:
            first, last = indices[0], indices[-1]
            seconds = (span.starts[last] - span.starts[first]) * 1e-9 + span.seconds[last]
            name = step.layers[0] if step.layers else step.op
            yield event("step", name, first, seconds, op=step.op, routine=step.routine, layers=list(step.layers))
            yield from (event("stage", span.outline.stages[i][0], i, span.seconds[i]) for i in indices)
