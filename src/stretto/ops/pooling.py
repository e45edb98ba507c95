"""Pools."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.reduction import lowest, mean
from stretto.ops.registry import Array, declare, operator
from stretto.ops.unifier import Unifier, keeps_rank
from stretto.ops.windows import gather_taps, resolve, spread_sizes, window_counts


def _pool_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    return (*x[:2], *window_counts(node, unifier, resolve(node, x), x[2:]))


@operator("MaxPool", _pool_shape, dtype=lambda node, types: [types[0], np.dtype(np.int64)], backward=keeps_rank())
def max_pool(x: Array, *, storage_order: int, node: Node) -> tuple[Array, ...]:
    window = resolve(node, x.shape)
    taps = gather_taps(node, window, x, lowest(x.dtype))
    y = reduce(np.maximum, taps)
    if len(node.outputs) == 1:
        return (y,)
    plane = math.prod(x.shape[2:])
    within = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
    places = np.add.outer(np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2]) * plane, within)
    indices = np.full(y.shape, -1)
    for tap, place in zip(taps, gather_taps(node, window, places, -1)):
        indices = np.where((indices < 0) & ((tap == y) | (tap != tap)), place, indices)
    return y, indices


@operator("AveragePool", _pool_shape, backward=keeps_rank())
def average_pool(x: Array, *, count_include_pad: int, node: Node) -> Array:
    window = resolve(node, x.shape)
    total = reduce(np.add, gather_taps(node, window, x))
    margins: Any = [*zip(window.pads_begin, window.pads_end)]
    counted = np.pad(np.ones(x.shape[2:], x.dtype), margins, constant_values=bool(count_include_pad))
    counted = np.pad(counted, [(0, stride) for stride in window.strides])  # An overhang never counts.
    return total / reduce(np.add, (counted[tap] for tap in window.taps(total.shape[2:])))


@operator("LpPool", _pool_shape, backward=keeps_rank())
def lp_pool(x: Array, *, p: int, node: Node) -> Array:
    return reduce(np.add, gather_taps(node, resolve(node, x.shape), np.abs(x) ** p)) ** (1 / p)


def _unpooled_shape(node: Node, unifier: Unifier, x: Shape, _: Shape, wanted: Shape | None = None) -> Shape:
    if wanted is not None:
        return unifier.elements(node.input(2)) or unifier.unknowns(len(x))
    window = resolve(node, x)
    axes = zip(spread_sizes(node, window, x[2:]), window.pads_begin, window.pads_end)
    return (*x[:2], *(size - begin - end for size, begin, end in axes))


declare("MaxUnpool", _unpooled_shape)


def _global_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    return (*x[:2], *[1] * (len(x) - 2))


@operator("GlobalAveragePool", _global_shape, backward=keeps_rank())
def global_average_pool(x: Array) -> Array:
    return mean(x, tuple(range(2, x.ndim)))


@operator("GlobalMaxPool", _global_shape, backward=keeps_rank())
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True, initial=lowest(x.dtype))


@operator("GlobalLpPool", _global_shape, backward=keeps_rank())
def global_lp_pool(x: Array, *, p: int) -> Array:
    return (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)
