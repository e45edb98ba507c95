"""Where a program's slots lie in the arena."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stretto.codegen.cpu import LINE
from stretto.runtime.program import Program

MOST_BYTES = 1 << 56  # No machine addresses more, and offsets below this cannot overflow.


def arena_offsets(program: Program, numbers: Sequence[int], threads: int) -> np.ndarray:
    """Where each slot starts, then each thread's scratch, and where the arena ends."""
    # An extra line each keeps buffers of equal size out of each other's cache sets.
    regions = [*program.slots, *[program.scratch] * threads]
    lines = [max(0, 0, *(numbers[i] for i in region)) // LINE + 2 for region in regions]
    if (size := LINE * sum(lines)) > MOST_BYTES:
        raise MemoryError(f"the run would need {size:,} bytes")
    return LINE * np.cumsum([0, *lines])
