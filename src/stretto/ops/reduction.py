"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stretto.graph import Node, Shape
from stretto.graph.dims import product
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier, axes_of, integers, keeps_rank, of_rank, rank_of, replaced

Axes: TypeAlias = tuple[int, ...]


def lowest(dtype: np.dtype) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: np.dtype) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def total(x: Array, axes: Axes) -> Array:
    """NumPy adds pairwise only along contiguous axes, so float32 would drift along the others."""
    return x.sum(axes, np.float64, keepdims=True).astype(x.dtype) if x.dtype.kind == "f" else x.sum(axes, keepdims=True)


def mean(x: Array, axes: Axes) -> Array:
    return (x.sum(axes, np.float64, keepdims=True) / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def largest(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=lowest(x.dtype))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = np.nan_to_num(largest(x, axes), posinf=0, neginf=0)
    return peak + np.log(total(np.exp(x - peak), axes))


def reduced_axes(node: Node, rank: int) -> Axes | None:
    """The axes that a Reduce node removes, in order, if they are known."""
    given = integers(node.optional(1), ())
    return None if given is None else _axes(given, rank, node.attrs.get("noop_with_empty_axes", 0))


def _axes(given: Sequence[int] | Array, rank: int, noop_with_empty_axes: int) -> Axes:
    return tuple(sorted(set(axes_of(given, rank)))) or (() if noop_with_empty_axes else tuple(range(rank)))


def _reduce_shape(node: Node, unifier: Unifier, x: Shape, _: Shape | None = None) -> Shape | None:
    keepdims = node.attrs["keepdims"]
    if (axes := reduced_axes(node, len(x))) is None:
        return unifier.unknowns(len(x)) if keepdims else None
    return tuple(1 if axis in axes else size for axis, size in enumerate(x) if keepdims or axis not in axes)


def _reduce_rank(node: Node) -> list[Any]:
    count = len(integers(node.optional(1)) or ())
    return [of_rank(rank_of(node.output, plus=0 if node.attrs["keepdims"] else count))] if count else []


def _reduction(op: str, function: Callable[[Array, Axes], Array]) -> None:
    @operator(op, _reduce_shape, backward=_reduce_rank)
    def reduce(x: Array, given: Array | None = None, *, keepdims: int, noop_with_empty_axes: int) -> Array:
        axes = _axes(() if given is None else given, x.ndim, noop_with_empty_axes)
        return function(x, axes) if keepdims else np.squeeze(function(x, axes), axes)


_reduction("ReduceSum", total)
_reduction("ReduceMean", mean)
_reduction("ReduceMax", largest)
_reduction("ReduceMin", lambda x, axes: x.min(axes, keepdims=True, initial=highest(x.dtype)))
_reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True))
_reduction("ReduceL1", lambda x, axes: total(np.abs(x), axes))
_reduction("ReduceL2", lambda x, axes: np.sqrt(total(x * x, axes)))
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes))
_reduction("ReduceLogSum", lambda x, axes: np.log(total(x, axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _position_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    return replaced(x, node.attrs["axis"], *[1] * bool(node.attrs["keepdims"]))


def _position(op: str, function: Callable[..., Array]) -> None:
    @operator(op, _position_shape, dtype=fixed_type(np.int64))
    def position(x: Array, *, axis: int, keepdims: int, select_last_index: int) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))


_position("ArgMax", np.argmax)
_position("ArgMin", np.argmin)


def _cumulative_shape(node: Node, unifier: Unifier, x: Shape, axis: Shape) -> Shape:
    axes_of(integers(node.input(1)) or (), len(x))
    unifier.same(product(axis), 1)
    return x


def _cumulative(op: str, function: np.ufunc) -> None:
    @operator(op, _cumulative_shape, backward=keeps_rank())
    def cumulative(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        order = slice(None, None, -1 if reverse else 1)
        totals = function.accumulate(np.moveaxis(x, axis.item(), 0)[order])
        if exclusive:
            totals = np.concatenate([np.full_like(totals[:1], function.identity), totals[:-1]])
        return np.moveaxis(totals[order], 0, axis.item())


_cumulative("CumSum", np.add)
_cumulative("CumProd", np.multiply)
