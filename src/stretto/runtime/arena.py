"""Shares storage among buffers whose lifetimes do not overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stretto.codegen.cpu import LINE
from stretto.runtime.program import Program

MOST_WASTE = 16  # A small buffer does not occupy a slot that is more times its size than this.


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
    """A slot for each buffer. The slot freed last is preferred, since it is likeliest to be in cache."""
    slots = [-1] * len(lifetimes)
    capacity: list[int] = []
    tenants: dict[int, int] = {}
    free: list[int] = []
    for index in sorted(range(len(lifetimes)), key=lambda i: (lifetimes[i].first, -lifetimes[i].size)):
        buffer = lifetimes[index]
        for slot in [slot for slot, tenant in tenants.items() if lifetimes[tenant].last < buffer.first]:
            del tenants[slot]
            free.append(slot)
        in_place = [slots[i] for i in buffer.replaces if lifetimes[i].last == buffer.first and tenants[slots[i]] == i]
        fitting = [slot for slot in reversed(free) if buffer.size <= capacity[slot] <= MOST_WASTE * buffer.size]
        smaller = sorted((slot for slot in free if capacity[slot] < buffer.size), key=lambda slot: -capacity[slot])
        slot = next(iter(in_place + fitting + smaller), len(capacity))
        if slot == len(capacity):
            capacity.append(0)
        elif not in_place:
            free.remove(slot)
        slots[index], tenants[slot], capacity[slot] = slot, index, max(capacity[slot], buffer.size)
    return slots


def arena_offsets(program: Program, numbers: Sequence[int], threads: int) -> np.ndarray:
    """Where each slot starts, then each thread's scratch, and where the arena ends."""
    # An extra line each keeps buffers of equal size out of each other's cache sets.
    regions = [*program.slots, *[program.scratch] * threads]
    return LINE * np.cumsum([0, *(max(0, 0, *(numbers[i] for i in region)) // LINE + 2 for region in regions)])
