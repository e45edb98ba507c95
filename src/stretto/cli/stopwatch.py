"""Timing calls in the same way for every engine."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

Feed = dict[str, Any]

WARM_UP_SHARE = 0.1


def time_calls(run: Callable[[Feed], object], feeds: Sequence[Feed], seconds: float) -> list[float]:
    """The seconds that each call takes, over changing feeds and after a warm-up. There is at least one."""
    repeat_calls(run, feeds, WARM_UP_SHARE * seconds)
    return repeat_calls(run, feeds, seconds)


def repeat_calls(run: Callable[[Feed], object], feeds: Sequence[Feed], seconds: float) -> list[float]:
    times, deadline = [], time.perf_counter() + seconds
    for feed in itertools.cycle(feeds):
        start = time.perf_counter()
        run(feed)
        end = time.perf_counter()
        times.append(end - start)
        if end >= deadline:
            break
    return times
