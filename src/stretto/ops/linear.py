"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.registry import Array, operator
from stretto.ops.unifier import Unifier


def matmul_shape(node: Node, unifier: Unifier, a: Shape, b: Shape, *_: Shape | None) -> Shape:
    unifier.same(a[-1], b[-2 if len(b) > 1 else 0])
    return (*unifier.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _matmul_inputs(node: Node) -> list[Any]:
    """The unknown operand is taken to be a stack of rows on the left, or a single matrix on the right."""
    a, b, y = node.input(0).shape, node.input(1).shape, node.output.shape
    if y is None or len(y) < 2:
        return []
    return [(*y[:-1], b[-2]) if b and len(b) > 1 else None, (a[-1], y[-1]) if a and len(a) == len(y) else None]


@operator("MatMul", matmul_shape, backward=_matmul_inputs)
def matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b)


def _gemm_shape(node: Node, unifier: Unifier, a: Shape, b: Shape, c: Shape | None = None) -> Shape:
    if len(b) != 2:
        raise ValueError("the second factor must be a matrix")
    a = (*a[:-2], *a[-2:][::-1]) if node.attrs["transA"] else a
    y = matmul_shape(node, unifier, a, b[::-1] if node.attrs["transB"] else b)
    unifier.same_shapes(y, unifier.broadcast(y, c or ()))
    return y


@operator("Gemm", _gemm_shape)
def gemm(a: Array, b: Array, c: Array | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Array:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None or beta == 0 else y + (c if beta == 1 else beta * c)
