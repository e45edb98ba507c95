"""Timing the closest candidates inside whole runs.

Alone, a step finds other data in the caches than it will in the model, and the machine's speed drifts between one
layer's trials and the next. So the best plan and its runners-up are run in turns, and the search is repeated on the
times that their steps took there.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Hashable

from stretto.graph import Node
from stretto.routines.routine import Routine
from stretto.tuning.contender import Contender, time_in_turns
from stretto.tuning.profiler import Profiler
from stretto.tuning.selection import Priced, Selection, has_own, identity, select

PLANS = 3
HANDICAP = 1.2  # On steps that have been rehearsed, so that rivals this close get their turn.
MOST_WEIGHT_BYTES = 2 << 30  # Of the plans that are held at once.


def rehearse(profiler: Profiler, default: Contender, deadline: float) -> list[Contender]:
    """The default plan and some others, timed."""
    rivals, seen = [default], {*map(identity, default.selection.steps)}
    for number in range(min(PLANS, max(1, MOST_WEIGHT_BYTES // (1 + len(default.program.weights))))):
        if number and time.monotonic() > deadline:
            break
        profiler.progress("Rehearsing plans", number, PLANS)

        def candidates(layer: Node) -> list[Priced]:
            priced = profiler.candidates(layer)
            return [(step, cost * (HANDICAP if number and identity(step) in seen else 1)) for step, cost in priced]

        selection = select(profiler.catalog, candidates, profiler.adapter_time)
        if not seen.issuperset(map(identity, selection.steps)):
            rivals.append(Contender(profiler.catalog, selection))
            seen.update(map(identity, selection.steps))
    time_in_turns(rivals, profiler.groups, deadline)
    return rivals


def best_of(profiler: Profiler, rivals: list[Contender]) -> Selection:
    """The cheapest combination of the rivals' steps."""
    times: dict[Hashable, list[float]] = defaultdict(list)
    steps: dict[Node, dict[Hashable, Routine]] = defaultdict(dict)
    for rival in rivals:
        for step, seconds in zip(rival.selection.steps, rival.step_times()):
            times[identity(step)].append(seconds)
            steps[step.layer][identity(step)] = step

    def candidates(layer: Node) -> list[Priced]:
        rehearsed = [(step, statistics.mean(times[key])) for key, step in steps[layer].items()]
        if has_own(rehearsed):
            return rehearsed
        return rehearsed + [
            (step, HANDICAP * cost) for step, cost in profiler.candidates(layer) if len(step.layers) == 1
        ]

    def adapter_time(adapter: Routine) -> float:
        return statistics.mean(times.get(identity(adapter)) or [profiler.adapter_time(adapter)])

    return select(profiler.catalog, candidates, adapter_time)
