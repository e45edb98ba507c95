"""Tuning the bodies of control flow, on what they are given when the samples run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from stretto.graph import Node
from stretto.options import FLOAT32_ERROR
from stretto.plan import Plan
from stretto.routines.control import COMPILED, Control
from stretto.runtime.program import Program
from stretto.tuning.compiler import Body
from stretto.tuning.contender import Contender
from stretto.tuning.preparation import Sample, observed
from stretto.tuning.profiler import Profiler

METRIC_TOLERANCE = 0.03  # The relative error to start from, if a metric decides.

Call = tuple[list[Any], Sequence[int]]


def with_tuned_bodies(
    profiler: Profiler, default: Contender, deadline: float, tune: Callable[[Profiler], tuple[Plan, Program]]
) -> Iterator[Contender]:
    """The default plan with tuned bodies, under ever smaller tolerances and at last none. The graph keeps the bodies
    of the last one that is taken."""
    layers = [step.layer for step in default.selection.steps if isinstance(step, Control)]
    bodies = {(layer, role): body for layer in layers for role, body in layer.attrs[COMPILED].items()}
    if not (calls := _calls(profiler, default, bodies)):
        yield default
        return
    options = profiler.options
    loosest = METRIC_TOLERANCE if options.metric else options.tolerance or 0
    for tolerance in [*(t for t in (0.8 * loosest, loosest / 4, loosest / 20) if t > FLOAT32_ERROR), None]:
        for done, ((layer, role), given) in enumerate(calls.items()):
            body = bodies[layer, role]
            source = observed(body.source, *given[0])
            samples = [Sample.of(source, *call) for call in given if _ranks(call) == _ranks(given[0])]
            share = max(0.0, deadline - time.monotonic()) / (len(calls) - done + 1)
            own = replace(body.options, time_budget=None if share == math.inf else share, tolerance=tolerance)
            tuned = Body(body.source, body.options, *tune(Profiler(source, own, samples, progress=profiler.progress)))
            layer.attrs[COMPILED] = layer.attrs[COMPILED] | {role: tuned}
        yield Contender(profiler.catalog, default.selection)


def _calls(
    profiler: Profiler, default: Contender, bodies: dict[tuple[Node, str], Body]
) -> dict[tuple[Node, str], list[Call]]:
    calls: dict[tuple[Node, str], list[Call]] = {}
    for sample in profiler.samples if bodies else ():
        for body in bodies.values():
            body.calls = []
        default.run(sample)
        for key, body in bodies.items():
            if body.calls:
                calls.setdefault(key, []).extend(body.calls)
            body.calls = None
    return calls


def _ranks(call: Call) -> list[int | None]:
    return [getattr(item, "ndim", None) for item in call[0]]
