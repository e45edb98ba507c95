"""Gradients of matrix products."""

from __future__ import annotations

from string import ascii_letters

from stretto.graph.dims import product
from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.linear import labels_of
from stretto.passes.gradients.rules import Backward, Gradients, register_gradient, shape_of


def _turned(x: Tensor) -> Tensor:
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


@register_gradient("MatMul")
def matmul(b: Backward, dy: Tensor, left: Tensor, right: Tensor) -> Gradients:
    x = left if left.rank > 1 else left.unsqueeze(0)
    w = right if right.rank > 1 else right.unsqueeze(1)
    (*stack, rows, depth), columns = shape_of(x), shape_of(w)[-1]
    dy = b.reshape(dy, (*shape_of(b.y)[: max(x.rank, w.rank) - 2], rows, columns))
    if w.rank == 2:  # All rows meet the same matrix, so one product sums over the stack too.
        rows *= product(stack)
        dw = _turned(b.reshape(x, (rows, depth))) @ b.reshape(dy, (rows, columns))
    else:
        dw = b.unbroadcast(_turned(x) @ dy, w)
    return b.reshape(b.unbroadcast(dy @ _turned(w), x), shape_of(left)), b.reshape(dw, shape_of(right))


@register_gradient("Gemm")
def gemm(b: Backward, dy: Tensor, x: Tensor, w: Tensor, offset: Tensor | None = None) -> Gradients:
    if x.rank != 2:
        raise Unsupported("a first factor that is not a matrix")
    turns_x, turns_w, alpha = b.attrs["transA"], b.attrs["transB"], b.attrs["alpha"]

    def times(left: Tensor, turns_left: int, right: Tensor, turns_right: int) -> Tensor:
        return b.Gemm(left, right, alpha=alpha, transA=turns_left, transB=turns_right)

    dx = times(w, turns_w, dy, 1) if turns_x else times(dy, 0, w, 1 - turns_w)
    dw = times(dy, 1, x, turns_x) if turns_w else times(x, 1 - turns_x, dy, 0)
    return dx, dw, offset and b.unbroadcast(dy, offset) * b.attrs["beta"]


@register_gradient("Einsum")
def einsum(b: Backward, dy: Tensor, *operands: Tensor) -> Gradients:
    """Each operand changes places with the result."""
    terms, result = labels_of(b.attrs["equation"], [x.rank for x in operands])
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("a diagonal")
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term), ascii_letters))

    def text(labels: list[int]) -> str:
        return "".join(letters[label] for label in labels)

    def gradient_of(index: int) -> Tensor:
        x, given = operands[index], [result, *terms[:index], *terms[index + 1 :]]
        shared = [label for label in terms[index] if any(label in term for term in given)]
        equation = f"{','.join(map(text, given))}->{text(shared)}"
        part = b.Einsum(dy, *operands[:index], *operands[index + 1 :], equation=equation)
        sizes = dict(zip(shared, shape_of(part)))
        part = b.reshape(part, [sizes.get(label, 1) for label in terms[index]])
        return b.unbroadcast(b.expand(part, shape_of(x)), x)

    return [*map(gradient_of, range(len(operands)))]
