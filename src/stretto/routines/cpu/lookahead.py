"""Prefetching that is spread through a computation, so that memory and arithmetic overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stretto.codegen.control import loop, repeat_while
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Pointer, Variable
from stretto.codegen.values import Val, minimum
from stretto.graph.dims import ceil_div

HARMLESS_BURST = 6
FRACTION = 1 << 16
LEAD = 2048  # Elements by which prefetches must precede the loads of a stream, to hide the latency of memory.


class Region(NamedTuple):
    """Elements that will be needed soon. ``size`` may be a guess, since any address is safe to prefetch."""

    start: Pointer
    size: float

    @property
    def bytes(self) -> float:
        return self.size * np.dtype(self.start.stored).itemsize


class Lookahead:
    """Prefetches regions evenly, while ``work`` units of work are done: terms of tiles, say."""

    def __init__(self, regions: Sequence[Region], work: float) -> None:
        self._streams = [(Variable(region.start.word()), region.bytes / work) for region in regions]

    def prepare(self, work: float) -> None:
        """Called before the work that ``advance`` follows."""

    def advance(self, work: float) -> None:
        for position, rate in self._streams:
            distance, first = math.ceil(rate * work), Pointer.from_word(position.value, "uint8")
            for offset in (range if distance <= 16 * LINE else loop)(0, distance, LINE):
                (first + offset).prefetch()
            position.value += distance


class PacedLookahead(Lookahead):
    """For work that is done in a number of ``passes`` that only the call knows."""

    def __init__(self, regions: Sequence[Region], work: float, passes: Val) -> None:
        super().__init__(regions, work)
        self._share = FRACTION // passes  # Dividing is too slow for an inner loop.

    def prepare(self, work: float) -> None:
        # If this loop followed the work, LLVM would move the products behind it and spill their operands.
        for position, rate in self._streams:
            for offset in loop(LINE, self._distance(rate * work), LINE):
                Pointer.from_word(position.value + offset).prefetch()

    def advance(self, work: float) -> None:
        for position, rate in self._streams:
            Pointer.from_word(position.value).prefetch()
            position.value += self._distance(rate * work)

    def _distance(self, in_one_pass: float) -> Val:
        return ceil_div(self._share * math.ceil(in_one_pass), FRACTION)


class Trickle:
    """Prefetches a region in equal shares, each during a loop whose length depends on the data.

    A burst of prefetches stalls the loads behind it, so a large share goes a line at a time.
    """

    def __init__(self, region: Region, shares: int) -> None:
        self._position, self._bytes = Variable(region.start.word()), math.ceil(region.bytes / shares)
        self._whole = Lookahead([region], shares)

    @contextmanager
    def share(self) -> Iterator[Callable[[], None]]:
        """Gives a function to call in each iteration. What is left of the share follows at the end."""
        if self._bytes <= HARMLESS_BURST * LINE:
            self._whole.advance(1)
            yield lambda: None
            return
        stop = self._position.value + self._bytes

        def fetch_a_line() -> None:
            Pointer.from_word(self._position.value).prefetch()
            self._position.value = minimum(self._position.value + LINE, stop)

        yield fetch_a_line
        with repeat_while(lambda: self._position.value < stop):
            fetch_a_line()
