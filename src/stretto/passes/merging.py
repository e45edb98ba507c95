"""Linear layers reordered and merged where that takes fewer multiplications."""

from __future__ import annotations

import math

import numpy as np

from stretto.graph import Node, Value
from stretto.ops.windows import window
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import RESHAPES, is_padded, is_sized, parameters, producer_of, reduced_axes


@rewrites(*RESHAPES)
def reshape_before_linear(edit: Editor, node: Node) -> Value | None:
    """A Linear takes rows of any shape. Models flatten them around a Gemm, which would part it from its epilogue."""
    linear = edit.private_producer(node.input(0), "Linear")
    if linear is None or not is_sized(node) or node.output.dims[-1:] != linear.output.dims[-1:]:
        return None
    rows = edit.reshape(linear.input(0), (*node.output.dims[:-1], linear.input(0).dims[-1]))
    return edit.clone(linear, [rows, *linear.inputs[1:]])


@rewrites("Linear")
def merge_linears(edit: Editor, node: Node) -> Value | None:
    first = edit.private_producer(node.input(0), "Linear")
    if first is None or not (inner := parameters(first)) or not (outer := parameters(node)):
        return None
    if inner[0].shape[0] * outer[0].shape[1] >= inner[0].size + outer[0].size:
        return None
    weights = outer[0].astype(np.float64)
    return _layer(edit, node, first.input(0), inner[0] @ weights, inner[1] @ weights + outer[1])


@rewrites("Conv")
def merge_convolutions(edit: Editor, node: Node) -> Value | None:
    """Two ungrouped convolutions, of which one is pointwise."""
    first = edit.private_producer(node.input(0), "Conv")
    if first is None or not (inner := parameters(first)) or not (outer := parameters(node)):
        return None
    if first.attrs["group"] != 1 or node.attrs["group"] != 1:
        return None
    if _is_pointwise(node):
        kept = first
    elif _is_pointwise(first) and not (is_padded(node) and inner[1].any()):  # Padding lacks the first one's bias.
        kept = node
    else:
        return None
    merged_cost = len(outer[0]) * inner[0].shape[1] * math.prod(window(kept).kernel)
    if merged_cost >= inner[0].size * math.prod(window(node).strides) + outer[0].size:
        return None
    weights = outer[0].astype(np.float64)
    bias = weights.reshape(*weights.shape[:2], -1).sum(-1) @ inner[1] + outer[1]
    merged = np.einsum("nm...,mk...->nk...", weights, inner[0], optimize=True)
    return _layer(edit, kept, first.input(0), merged, bias)


@rewrites("ReduceMean")
def average_before_widening(edit: Editor, node: Node) -> Value | None:
    """A spatial mean commutes with a pointwise convolution, and is cheaper on the side with fewer channels."""
    conv, axes = producer_of(node.input(0), "Conv"), reduced_axes(node)
    if conv is None or axes is None or axes[0] < 2 or not (own := parameters(conv)) or not _is_pointwise(conv):
        return None
    if own[0].shape[1] * conv.attrs["group"] >= len(own[0]):
        return None
    mean = edit.clone(node, [conv.input(0), node.input(1)], attrs=node.attrs | {"keepdims": 1})
    return edit.reshape(edit.clone(conv, [mean, *conv.inputs[1:]], name=node.name), node.output.dims)


def _is_pointwise(conv: Node) -> bool:
    geometry = window(conv)
    return all(size == 1 for size in (*geometry.kernel, *geometry.strides)) and not is_padded(conv)


def _layer(edit: Editor, like: Node, x: Value, weights: np.ndarray, bias: np.ndarray) -> Value:
    return edit.clone(like, [x, edit.constant(weights, np.float32), edit.constant(bias, np.float32)])
