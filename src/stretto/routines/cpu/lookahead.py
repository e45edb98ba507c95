"""Prefetching that is spread through a computation, so that memory and arithmetic overlap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stretto.codegen.control import loop
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Pointer, Variable


class Region(NamedTuple):
    """Floats that will be needed soon. ``count`` may be a guess, since any address is safe to prefetch."""

    start: Pointer
    count: float


class Lookahead:
    """Prefetches regions evenly, while ``work`` units of work are done: terms of tiles, say."""

    def __init__(self, regions: Sequence[Region], work: float) -> None:
        self._streams = [(Variable(region.start.word()), 4 * region.count / work) for region in regions]

    def advance(self, work: float) -> None:
        for position, rate in self._streams:
            distance, first = math.ceil(rate * work), Pointer.from_word(position.value, "uint8")
            for offset in (range if distance <= 16 * LINE else loop)(0, distance, LINE):
                (first + offset).prefetch()
            position.value += distance
