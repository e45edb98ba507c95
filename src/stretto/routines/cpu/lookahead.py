"""Prefetching that is spread through a computation, so that memory and arithmetic overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stretto.codegen.control import loop, repeat_while
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Pointer, Variable
from stretto.codegen.values import Index, Val, minimum
from stretto.graph.dims import ceil_div

HARMLESS_BURST = 6
FRACTION = 1 << 16
LEAD = 2048  # Floats by which prefetches must precede the loads of a stream, to hide the latency of memory.


class Region(NamedTuple):
    """Floats that will be needed soon. ``size`` may be a guess, since any address is safe to prefetch."""

    start: Pointer
    size: float


class Lookahead:
    """Prefetches regions evenly, while ``work`` units of work are done ``passes`` times: terms of tiles, say."""

    def __init__(self, regions: Sequence[Region], work: float, passes: Index = 1) -> None:
        self._streams = [(Variable(region.start.word()), 4 * region.size / work) for region in regions]
        self._passes = passes
        # Dividing is too slow for an inner loop, so a number of passes that is open becomes a fraction.
        self._share = FRACTION // passes if isinstance(passes, Val) else None

    def advance(self, work: float) -> None:
        for position, rate in self._streams:
            first = Pointer.from_word(position.value, "uint8")
            distance: Index
            if isinstance(self._passes, int):
                distance = math.ceil(rate * work / self._passes)
                offsets = range(0, distance, LINE) if distance <= 16 * LINE else loop(0, distance, LINE)
            else:
                distance = ceil_div(self._share * math.ceil(rate * work), FRACTION)
                first.prefetch()
                offsets = loop(LINE, distance, LINE)
            for offset in offsets:
                (first + offset).prefetch()
            position.value += distance


class Trickle:
    """Prefetches a region in equal shares, each during a loop whose length depends on the data.

    A burst of prefetches stalls the loads behind it, so a large share goes a line at a time.
    """

    def __init__(self, region: Region, shares: int) -> None:
        self._position, self._bytes = Variable(region.start.word()), math.ceil(4 * region.size / shares)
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
