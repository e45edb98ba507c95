"""The table of makers, and how a graph grows from them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fuzzing.oracle import Unfit, need
from fuzzing.tensors import is_fixed

FLOAT = ("float32",)
INTEGERS = ("int64", "int64", "int32", "int32", "int16", "int8", "uint8")
NUMBERS = FLOAT * 9 + INTEGERS + ("float64",)
ANY = NUMBERS + FLOAT * 6 + ("bool", "bool", "float16")
LARGEST_VALUE = 300


@dataclass(frozen=True)
class Maker:
    """``make(g, x)`` adds nodes that read ``x``, and returns their result or a list of them."""

    make: Callable
    share: float
    ranks: tuple
    fixed: tuple
    dtypes: tuple
    since: int
    is_smooth: bool

    def takes(self, x):
        shape = x.shape
        return x.dtype.name in self.dtypes and len(shape) in self.ranks and is_fixed(*(shape[i] for i in self.fixed))


MAKERS = []


def maker(share=1.0, ranks=(1, 2, 2, 3, 3, 4, 4, 4, 5), fixed=(), dtypes=FLOAT, since=0, is_smooth=True):
    """Register one for tensors of these ranks and types, whose ``fixed`` axes are not open, ``since`` an opset."""

    def register(make):
        MAKERS.append(Maker(make, share, ranks, fixed, dtypes, since, is_smooth))
        return make

    return register


def fresh_input(g, entry):
    """Its channels are around the widths of vectors and tiles. Sometimes another axis is long."""
    rank = g.choice(entry.ranks)
    shape = [g.size(3 if axis == 0 and rank > 2 else 14 if rank < 5 else 5) for axis in range(rank)]
    while rank and g.chance(0.2):
        shape[g.randrange(rank > 2, rank)] = g.size(g.one_of(40, 150, 400, 20_000 // 7**rank) if rank < 4 else 70)
    channels = entry.fixed or ([1 if rank > 3 else -1] if rank and g.chance(0.75) else [])
    for axis in channels:
        shape[axis] = 1
    for axis in channels:
        shape[axis] = g.width(max(3, 40_000 // max(1, math.prod(map(np.max, shape)))))
    dtype = g.choice(entry.dtypes)
    return g.constant(g.data(shape, dtype), dtype) if is_fixed(*shape) and g.chance(0.04) else g.input(shape, dtype)


def attempt(g, entry, x):
    results = entry.make(g, x)
    results = results if isinstance(results, list) else [results]
    for y in results:
        need(y.rank <= 6 and (y.dtype.kind != "f" or all((abs(a) <= LARGEST_VALUE).all() for a in y.arrays)))
    return results


def grow(g, smooth_only=False):
    """Apply a maker, mostly to a recent tensor. Its results join the pool."""
    entries = [entry for entry in MAKERS if entry.since <= g.opset and (entry.is_smooth or not smooth_only)]
    while True:
        (entry,) = g.choices(entries, [entry.share for entry in entries])
        for _ in range(2 if g.pool else 8):
            with suppress(Unfit):
                if g.pool and g.chance(0.97):
                    x = g.pool[-1] if g.chance(0.7) else g.choice(g.pool)
                else:
                    x = fresh_input(g, entry)
                need(entry.takes(x))
                results = attempt(g, entry, x)
                g.pool += results if x in g.pool else [x, *results]
                return results


def partner(g, shape, dtype=np.float32, broadcasts=0.5):
    """An operand of this shape, or one that broadcasts to it: from the pool, a constant or a new input."""
    if alike := [x for x in g.pool if x.dtype == dtype and x.shape == shape and g.chance(0.4)]:
        return g.choice(alike)
    if g.chance(broadcasts):
        kept = g.randrange(len(shape) + 1)
        is_thin = g.chance(0.6)
        shape = [size if (axis == kept if is_thin else g.chance(0.6)) else 1 for axis, size in enumerate(shape)]
        shape = shape[g.one_of(0, next((axis for axis, size in enumerate(shape) if size != 1), len(shape))) :]
        if g.chance(0.04):  # It broadcasts in one trial only.
            shape = [size if is_fixed(size) else (size[0], 1, size[2]) for size in shape]
    return g.constant(g.data(shape, dtype), dtype) if is_fixed(*shape) and g.chance(0.6) else g.input(shape, dtype)


def replaced(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def indices(g, shape, size, dtype=np.int64):
    """Valid indices into an axis of that size, counted from both ends where the opset allows that."""
    limits, is_signed = np.broadcast_to(size, len(g.trials)), g.opset >= 11 and g.chance(0.5)
    need(limits.min() > 0)
    if is_fixed(*shape) and g.chance(0.5):
        return g.constant(g.rng.integers(-limits.min() * is_signed, limits.min(), shape), dtype)
    return g.fed(shape, lambda sizes, trial: g.rng.integers(-limits[trial] * is_signed, limits[trial], sizes, dtype))


def extent(g, x, axis):
    """The size of an axis as a tensor of one element, in one of the ways that exporters spell it."""
    axis %= x.rank
    return g.one_of(
        lambda: g.Unsqueeze(g.Gather(g.Shape(x), indices=axis), axes=[0]),
        lambda: g.Slice(g.Shape(x), starts=[axis], ends=[axis + 1], axes=[0]),
        lambda: g.Shape(x, start=axis, end=axis + 1) if g.opset >= 15 else g.Gather(g.Shape(x), indices=[axis]),
    )()


def sizes(g, *parts):
    """A shape from numbers and from tensors of one element."""
    if all(isinstance(part, int) for part in parts):
        return g.constant(parts, np.int64)
    return g.Concat(*([part] if isinstance(part, int) else part for part in parts), axis=0)
