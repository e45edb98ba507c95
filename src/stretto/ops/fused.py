"""The operators that passes make out of ONNX's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from stretto.graph import Formula, Node, Shape, View, dims
from stretto.ops.evaluation import evaluate_formula
from stretto.ops.linear import matmul_shape
from stretto.ops.normalization import softmax
from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.unifier import Unifier, broadcast_shape


@operator("Map", broadcast_shape, FUSED, dtype=lambda node, types: np.dtype(node.attrs["formula"].terms[-1].dtype))
def map_(*operands: Array, formula: Formula, wide: bool, node: Node) -> Array:
    """A formula over broadcast operands."""
    types = {term.attr("index"): np.dtype(term.dtype) for term in formula.terms if term.op == "Operand"}
    # Half precision arrives as float32, but each term must round as its own operator would.
    typed = [x.astype(types[i]) if i in types and types[i].itemsize == 2 else x for i, x in enumerate(operands)]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    result = evaluate_formula(formula, typed, wide)
    return result if result.shape == shape else np.broadcast_to(result, shape)


@operator("Linear", matmul_shape, FUSED)
def linear(x: Array, w: Array, bias: Array | None = None) -> Array:
    """``x[..., K] @ w[K, N] + bias[N]``, with constant weights."""
    return x @ w if bias is None else x @ w + bias


def _own_type(node: Node, types: list[np.dtype]) -> np.dtype:
    return np.dtype(np.int64) if node.output.dtype is None else node.output.dtype


@operator("Sizes", lambda node, unifier: node.attrs["sizes"].shape, FUSED, dtype=_own_type)
def sizes_(*, sizes: Array, symbols: Mapping[str, int]) -> Array:
    """A tensor whose elements are sizes."""
    return np.array([dims.evaluate(size, symbols) for size in sizes.flat], object).reshape(sizes.shape)


@operator("Strided", lambda node, unifier, x: node.attrs["view"].shape, FUSED, moves=True)
def strided(x: Array, *, view: View, symbols: Mapping[str, int]) -> Array:
    """A view of the input's row-major storage."""
    shape, strides = ([dims.evaluate(size, symbols) for size in sizes] for sizes in (view.shape, view.strides))
    if 0 in shape:
        return np.empty(shape, x.dtype)
    offset, storage = dims.evaluate(view.offset, symbols), x.ravel()
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    if offset + sum(min(r, 0) for r in reaches) < 0 or offset + sum(max(r, 0) for r in reaches) >= x.size:
        raise IndexError("the view reaches beyond its input")
    steps = [stride * x.itemsize if size > 1 else 0 for size, stride in zip(shape, strides)]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, steps, writeable=False)


def _attention_shape(node: Node, unifier: Unifier, *_: Shape | None) -> Shape:
    q, k, *v = (view.shape for view in node.attrs["views"])
    (batch, heads, queries, _depth), width = q, v[0][3] if v else k[2]
    return (batch, queries, heads, width) if node.attrs["heads_last"] else (batch, heads, queries, width)


@operator("FusedAttention", _attention_shape, FUSED)
def fused_attention(
    q: Array,
    k: Array,
    v: Array | None,
    *masks: Array,
    views: Sequence[View],
    scale: float,
    scoring: Formula | None,
    heads_last: bool,
    zero_masked_rows: bool,
    symbols: Mapping[str, int],
    wide: bool,
) -> Array:
    """``softmax(scoring(scale · q·kᵀ, *masks)) · v``, or without ``v`` just the weights.

    Each of the three is viewed as [batch, head, position, depth]. Neighbouring heads may share keys and values.
    """
    q, *shared = (strided(x, view=view, symbols=symbols) for x, view in zip((q, k, v), views) if x is not None)
    k, *values = (x if x.shape[1] == q.shape[1] else x.repeat(q.shape[1] // x.shape[1], 1) for x in shared)
    scores = q @ k.swapaxes(2, 3) * float(scale)
    weights = softmax(evaluate_formula(scoring, [scores, *masks], wide) if scoring else scores, axis=3)
    y = np.where(np.isnan(weights), 0, weights) if zero_masked_rows else weights
    y = y @ values[0] if values else y
    return y.swapaxes(1, 2) if heads_last else y
