"""Matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from stretto.graph import Dim, Node, Shape
from stretto.ops.registry import Array, operator
from stretto.ops.unifier import Unifier, of_rank, rank_of

_TERM = r"[A-Za-z]*(\.\.\.[A-Za-z]*)?"


def matmul_shape(node: Node, unifier: Unifier, a: Shape, b: Shape, *_: Shape | None) -> Shape:
    unifier.same(a[-1], b[-2 if len(b) > 1 else 0])
    return (*unifier.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _matmul_ranks(node: Node) -> list[Any]:
    """An operand of unknown rank is taken to be a stack of rows on the left, or a single matrix on the right."""
    a, b, y = (rank_of(value) for value in (*node.inputs, node.output))
    if y is not None and y < 2:
        return []
    return [of_rank(y) if a is None else None, of_rank(y if a and y and a < y else 2) if b is None else None]


@operator("MatMul", matmul_shape, backward=_matmul_ranks)
def matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b)


def _gemm_shape(node: Node, unifier: Unifier, a: Shape, b: Shape, c: Shape | None = None) -> Shape:
    if len(b) != 2:
        raise ValueError("the second factor must be a matrix")
    a = (*a[:-2], *a[-2:][::-1]) if node.attrs["transA"] else a
    y = matmul_shape(node, unifier, a, b[::-1] if node.attrs["transB"] else b)
    unifier.same_shapes(y, unifier.broadcast(y, c or ()))
    return y


def _gemm_ranks(node: Node) -> list[Any]:
    """A bias of unknown rank is taken to be one row."""
    return [of_rank(rank) if rank_of(value) is None else None for value, rank in zip(node.inputs, (2, 2, 1))]


@operator("Gemm", _gemm_shape, backward=_gemm_ranks)
def gemm(a: Array, b: Array, c: Array | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Array:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None or beta == 0 else y + (c if beta == 1 else beta * c)


def labels_of(equation: str, ranks: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """A label for each axis of an Einsum's operands and result. Those under an ellipsis count back from −1."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    if len(texts) != len(ranks) or not all(re.fullmatch(_TERM, text) for text in (*texts, wanted)):
        raise ValueError(f"{equation!r} is not an equation for {len(ranks)} operands")

    def labels(text: str, hidden: int) -> list[int]:
        before, dots, after = text.partition("...")
        return [*map(ord, before), *range(-hidden if dots else 0, 0), *map(ord, after)]

    terms = [labels(text, rank - len(text.replace("...", ""))) for text, rank in zip(texts, ranks)]
    counts = Counter(label for term in terms for label in term)
    implied = sorted(label for label, count in counts.items() if label < 0 or count == 1)
    result = labels(wanted, -min(0, *counts, 0)) if arrow else implied
    if [*map(len, terms)] != [*ranks] or len(counts.keys() & result) != len(result):
        raise ValueError(f"the labels of {equation!r} do not suit its operands")
    return terms, result


def _einsum_shape(node: Node, unifier: Unifier, *shapes: Shape) -> Shape:
    terms, result = labels_of(node.attrs["equation"], [*map(len, shapes)])
    sizes: dict[int, Dim] = {}
    for term, shape in zip(terms, shapes):
        own: dict[int, Dim] = {}
        for label, size in zip(term, shape):
            own[label] = unifier.same(own.get(label, size), size)
        sizes |= {label: unifier.broadcast((sizes.get(label, 1),), (size,))[0] for label, size in own.items()}
    return tuple(sizes[label] for label in result)


@operator("Einsum", _einsum_shape)
def einsum(*operands: Array, equation: str) -> Array:
    terms, result = labels_of(equation, [operand.ndim for operand in operands])
    known = sorted({label for term in terms for label in term})
    arguments: list[Any] = [item for x, term in zip(operands, terms) for item in (x, [*map(known.index, term)])]
    return np.einsum(*arguments, [*map(known.index, result)], optimize=True)
