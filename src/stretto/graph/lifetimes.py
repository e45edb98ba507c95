"""Shares storage among buffers whose lifetimes do not overlap."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

MOST_WASTE = 16  # A small buffer does not occupy a slot that is more times its size than this.
MOST_COMPARED = 32  # Only the smallest so many capacities that fit are compared, which bounds the work for a buffer.


@dataclass(frozen=True)
class Lifetime:
    """A buffer of a typical ``size``, used from step ``first`` to step ``last``.

    ``replaces`` lists buffers that its first step can overwrite as it reads them.
    """

    size: int
    first: int
    last: int
    replaces: tuple[int, ...] = ()


def assign_slots(lifetimes: Sequence[Lifetime]) -> list[int]:
    """A slot for each buffer: one that it overwrites, else a free one, else a new one."""
    slots = [-1] * len(lifetimes)
    capacity: list[int] = []
    tenants: dict[int, int] = {}
    leaving: list[tuple[int, int]] = []
    free = _FreeSlots()
    for index in sorted(range(len(lifetimes)), key=lambda i: (lifetimes[i].first, -lifetimes[i].size)):
        buffer = lifetimes[index]
        while leaving and leaving[0][0] < buffer.first:
            _, tenant = heapq.heappop(leaving)
            if tenants[slots[tenant]] == tenant:
                free.add(slots[tenant], capacity[slots[tenant]])
        in_place = [slots[i] for i in buffer.replaces if lifetimes[i].last == buffer.first and tenants[slots[i]] == i]
        if (slot := in_place[0] if in_place else free.take(buffer.size)) is None:
            slot = len(capacity)
            capacity.append(0)
        slots[index], tenants[slot], capacity[slot] = slot, index, max(capacity[slot], buffer.size)
        heapq.heappush(leaving, (buffer.last, index))
    return slots


class _FreeSlots:
    def __init__(self) -> None:
        self._capacities: list[int] = []
        self._stacks: dict[int, list[tuple[int, int]]] = {}
        self._clock = itertools.count()

    def add(self, slot: int, capacity: int) -> None:
        if capacity not in self._stacks:
            bisect.insort(self._capacities, capacity)
        self._stacks.setdefault(capacity, []).append((next(self._clock), slot))

    def take(self, size: int) -> int | None:
        """Of those that fit, the one freed last, which is likeliest to be in cache. Else the largest smaller one."""
        start = bisect.bisect_left(self._capacities, size)
        stop = min(bisect.bisect_right(self._capacities, MOST_WASTE * size), start + MOST_COMPARED)
        if not (places := range(start, stop) or range(start)[-1:]):
            return None
        place = max(places, key=lambda at: self._stacks[self._capacities[at]][-1])
        stack = self._stacks[self._capacities[place]]
        _, slot = stack.pop()
        if not stack:
            del self._stacks[self._capacities.pop(place)]
        return slot
