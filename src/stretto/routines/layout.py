"""The two layouts of a tensor: channels first (``chf``, as in ONNX) and channels last (``chl``)."""

from __future__ import annotations

import numpy as np

from stretto.graph import Dim, Value, View
from stretto.graph.dims import product

FIRST, LAST = "chf", "chl"


def nesting(rank: int, layout: str) -> list[int]:
    """Axes in the order of memory, outermost first."""
    return [0, *range(2, rank), 1] if layout == LAST and rank > 2 else list(range(rank))


def dense_view(value: Value, layout: str) -> View:
    return View.dense(value.dims, nesting(len(value.dims), layout))


def is_plain(value: Value) -> bool:
    """Whether the value can lie in the arena: numbers, in a shape that is known before the run."""
    return value.is_sized and np.dtype(value.dtype).kind in "fiub"


def canonical(value: Value, layout: str) -> str:
    """``chf`` wherever the two layouts are the same."""
    if layout == FIRST or not is_plain(value) or len(value.dims) < 3:
        return FIRST
    return FIRST if value.dims[1] == 1 or all(size == 1 for size in value.dims[2:]) else LAST


def layouts_of(*values: Value) -> list[str]:
    """The layouts that make a difference for any of these values."""
    return [LAST, FIRST] if any(canonical(value, LAST) == LAST for value in values) else [FIRST]


def byte_count(value: Value) -> Dim:
    return product(value.dims) * np.dtype(value.dtype).itemsize
