"""Storage for outputs that comes back once the caller has let go of it."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from stretto.codegen.cpu import LINE

LEAST_BYTES = 32 << 10  # The C library reuses smaller blocks by itself.
BLOCKS = 3  # A result that is fed back is alive beside the next, and the caller may hold one more.


class Recycler:
    """Makes the arrays of one output. The C library returns large blocks to the system, and touching fresh pages
    takes ten times as long as filling them. A block is at most twice the size of the array that keeps it alive."""

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, int]] = []

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        for entry in self._blocks:
            # Every view of an array refers to its block. Here the entry does, and the argument.
            if size + LINE <= len(entry[0]) <= 2 * size and sys.getrefcount(entry[0]) == 2:
                break
        else:
            block = np.empty(size + size // 4, np.uint8)  # Leaves room for a cache of keys to grow.
            entry = block, -block.ctypes.data % LINE
            self._blocks = [entry, *self._blocks[: BLOCKS - 1]]
        return np.ndarray(shape, dtype, *entry)
