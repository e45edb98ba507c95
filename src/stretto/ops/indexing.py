"""Operators that pick elements by index."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.registry import Array, declare, operator
from stretto.ops.unifier import Unifier, axis_of, integers, of_rank, rank_of, replaced, same_shape


def _check(indices: Array, size: int) -> None:
    if (wild := indices[(indices < -size) | (indices >= size)]).size:
        raise IndexError(f"index {wild.flat[0]} is out of range for an axis of size {size}")


def _gather_shape(node: Node, unifier: Unifier, x: Shape, indices: Shape) -> Shape:
    axis = axis_of(node.attrs["axis"], len(x))
    # A single known index may become an offset, which nothing checks later.
    if all(size == 1 for size in indices):
        for index in integers(node.input(1)) or ():
            unifier.at_least(x[axis], max(index + 1, -index), f"index {index} is out of range")
    return replaced(x, axis, *indices)


def _gather_ranks(node: Node) -> list[Any]:
    others = (rank_of(value) for value in node.inputs[::-1])
    return [None if other is None else of_rank(rank_of(node.output, plus=1 - other)) for other in others]


@operator("Gather", _gather_shape, backward=_gather_ranks, moves=True)
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    _check(indices, x.shape[axis])
    return np.take(x, indices, axis)


def _gather_elements_shape(node: Node, unifier: Unifier, x: Shape, indices: Shape) -> Shape:
    unifier.same(len(x), len(indices))
    for size, count in zip(replaced(x, node.attrs["axis"]), replaced(indices, node.attrs["axis"])):
        unifier.at_least(size, count, "the indices reach beyond the data")
    return indices


@operator("GatherElements", _gather_elements_shape, moves=True)
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    _check(indices, x.shape[axis])
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return x[tuple(places)]


def _gather_nd_shape(node: Node, unifier: Unifier, x: Shape, indices: Shape) -> Shape | None:
    depth, batch = indices[-1], node.attrs.get("batch_dims", 0)
    if not isinstance(depth, int):
        return None
    unifier.at_least(len(x), batch + depth, "the indices name too many axes")
    unifier.at_least(len(indices) - 1, batch, "the indices have too few axes")
    for size, count in zip(x[:batch], indices):
        unifier.at_least(size, count, "the indices reach beyond the data")
    return (*indices[:-1], *x[batch + depth :])


@operator("GatherND", _gather_nd_shape, moves=True)
def gather_nd(x: Array, indices: Array, *, batch_dims: int) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


_SCATTERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(x: Array, places: Any, updates: Array, reduction: str) -> Any:
    if reduction == "mean":
        return NotImplemented
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _SCATTERS[reduction].at(result, places, updates)
    return result


def _scatter_shape(node: Node, unifier: Unifier, x: Shape, indices: Shape, updates: Shape) -> Shape:
    """The updates have the shape of what the same indices would gather."""
    rule = _gather_nd_shape if node.op == "ScatterND" else _gather_elements_shape
    if (picked := rule(node, unifier, x, indices)) is not None:
        unifier.same_shapes(picked, updates)
    return x


@operator("ScatterElements", _scatter_shape)
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str) -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return _scatter(x, tuple(places), updates, reduction)


@operator("ScatterND", _scatter_shape)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@operator("Trilu", same_shape)
def trilu(x: Array, diagonal: Array | None = None, *, upper: int) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if diagonal is None else diagonal.item())


def _one_hot_shape(node: Node, unifier: Unifier, indices: Shape, *_: Shape) -> Shape:
    (depth,) = unifier.elements(node.input(1)) or unifier.unknowns(1)
    unifier.at_least(depth, 0)
    axis = axis_of(node.attrs["axis"], len(indices) + 1)
    return (*indices[:axis], depth, *indices[axis:])


@operator("OneHot", _one_hot_shape, dtype=lambda node, types: types[2], moves=True)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    """An index that is out of range turns nothing on."""
    count, places = int(depth.item()), indices.astype(np.int64)[..., None]
    is_on = np.where(places < 0, places + count, places) == np.arange(count)
    return np.moveaxis(values.reshape(2)[is_on.astype(int)], -1, axis)


def _top_k_shape(node: Node, unifier: Unifier, x: Shape, _: Shape) -> Shape:
    (k,) = unifier.elements(node.input(1)) or unifier.unknowns(1)
    unifier.at_least(x[node.attrs["axis"]], k, "there are too few elements")
    return replaced(x, node.attrs["axis"], k)


@operator("TopK", _top_k_shape, dtype=lambda node, types: [types[0], np.dtype(np.int64)])
def top_k(x: Array, k: Array, *, axis: int, largest: int) -> tuple[Array, Array]:
    """Of equal elements, the earlier comes first."""
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, np.arange(k.item()), axis)
    return np.take_along_axis(x, indices, axis), indices


declare("Hardmax", same_shape)
