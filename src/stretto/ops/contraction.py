"""The product of two strided views, each of which may have several axes for a matrix's one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stretto.graph import Node, Shape, View
from stretto.graph.dims import product
from stretto.ops.fused import strided
from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.unifier import Unifier


class Factor(NamedTuple):
    """A stack of matrices in a tensor's row-major storage. ``lines`` are a left factor's rows, or a right one's
    columns. The offset is the ``stack``'s."""

    stack: View
    lines: View
    depth: View

    @staticmethod
    def of(view: View, stack: Sequence[int], lines: Sequence[int], depth: Sequence[int]) -> Factor:
        """From the axes of a view that play each part."""
        at_origin = View(view.shape, view.strides)
        return Factor(view.transpose(stack), at_origin.transpose(lines), at_origin.transpose(depth))

    @property
    def view(self) -> View:
        shape, strides = (sum(parts, ()) for parts in zip(*((part.shape, part.strides) for part in self)))
        return View(shape, strides, self.stack.offset)


def matmul_factors(left: View, right: View, result: Shape) -> tuple[Factor, Factor]:
    """For operands of two or more axes. Where there is one matrix on the right, the left stack is all rows."""
    last = len(result) - 1
    if len(right.shape) == 2:
        return Factor.of(left, [], range(last), [last]), Factor.of(right, [], [1], [0])
    left, right = (view.broadcast((*result[:-2], *view.shape[-2:])) for view in (left, right))
    return Factor.of(left, range(last - 1), [last - 1], [last]), Factor.of(right, range(last - 1), [last], [last - 1])


def _contraction_shape(node: Node, unifier: Unifier, *_: Shape) -> Shape:
    left, right = node.attrs["factors"]
    unifier.at_least(product(left.depth.shape), 1)  # A view can be empty where its tensor is not.
    return (*left.stack.shape, *left.lines.shape, product(right.lines.shape))


@operator("Contraction", _contraction_shape, FUSED)
def contraction(a: Array, b: Array, *, factors: tuple[Factor, Factor], symbols: Mapping[str, int]) -> Array:
    """The result has the axes of the stack and of the rows, and one for all the columns."""

    def matrices(x: Array, factor: Factor) -> tuple[Array, tuple[int, ...]]:
        x = strided(x, view=factor.view, symbols=symbols)
        first, stop = len(factor.stack.shape), x.ndim - len(factor.depth.shape)
        return x.reshape(*x.shape[:first], math.prod(x.shape[first:stop]), math.prod(x.shape[stop:])), x.shape[:stop]

    (left, leading), (right, _) = map(matrices, (a, b), factors)
    return (left @ right.mT).reshape(*leading, right.shape[-2])
