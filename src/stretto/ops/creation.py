"""Operators that turn shapes into tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stretto.graph import Expr, Node, Shape, dims
from stretto.ops.fractions import whole_numbers
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier, content


def _shape_shape(node: Node, unifier: Unifier, x: Shape | None) -> Shape:
    return unifier.unknowns(1) if x is None else (len(x[node.attrs["start"] : node.attrs.get("end")]),)


@operator("Shape", _shape_shape, dtype=fixed_type(np.int64), moves=True, any_rank=True)
def shape(x: Array, *, start: int, end: int | None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", lambda node, unifier, x: (), dtype=fixed_type(np.int64), moves=True, any_rank=True)
def size(x: Array) -> int:
    return x.size


def _filled_shape(node: Node, unifier: Unifier, _: Shape) -> Shape | None:
    sizes = unifier.elements(node.input(0))
    for size in sizes or ():
        unifier.at_least(size, 0)
    return sizes


def _fill_type(node: Node, types: list[Any]) -> np.dtype:
    return np.asarray(node.attrs.get("value", np.float32(0))).dtype


@operator("ConstantOfShape", _filled_shape, dtype=_fill_type)
def constant_of_shape(sizes: Array, *, value: Array | None) -> Array:
    return np.full(sizes.ravel().tolist(), np.float32(0) if value is None else np.reshape(value, ()))


def _count(start: Any, limit: Any, step: Any) -> int:
    if step == 0:
        raise ValueError("the step is 0")
    return max(0, -((start - limit) // step) if isinstance(step, int) else math.ceil((limit - start) / step))


def _range_shape(node: Node, unifier: Unifier, *_: Shape) -> Shape:
    known = [elements.item() for value in node.inputs if (elements := content(value)) is not None]
    if len(known) == 3 and not any(isinstance(number, Expr) for number in known):
        return (_count(*known),)
    if node.input(0).dtype in (np.float32, np.float64):
        known = [numbers.item() for value in node.reads if (numbers := whole_numbers(value, unifier)) is not None]
    if len(known) < 3 or isinstance(known[2], Expr) or known[2] == 0:
        return unifier.unknowns(1)
    start, limit, step = known
    count = dims.ceil_div(limit - start if step > 0 else start - limit, abs(step))
    if not isinstance(count, Expr):
        return (max(count, 0),)
    unifier.at_least(count, 0)
    return (count,)


@operator("Range", _range_shape)
def range_(start: Array, limit: Array, step: Array) -> Array:
    return start.item() + np.arange(_count(start.item(), limit.item(), step.item())) * step.item()
