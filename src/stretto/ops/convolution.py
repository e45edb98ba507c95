"""Convolutions, in any number of dimensions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.movement import pad
from stretto.ops.registry import Array, operator
from stretto.ops.unifier import Unifier, of_rank, rank_of
from stretto.ops.windows import gather_taps, resolve, spread_sizes, window_counts


def conv_shape(node: Node, unifier: Unifier, x: Shape, w: Shape, bias: Shape | None = None) -> Shape:
    window = resolve(node, x, w)
    unifier.same_shapes(window.kernel, w[2:])
    unifier.same(x[1], w[1] * node.attrs["group"])
    unifier.quotient(w[0], node.attrs["group"])
    unifier.same_shapes(w[:1], w[:1] if bias is None else bias)
    return (x[0], w[0], *window_counts(node, unifier, window, x[2:]))


def _conv_ranks(node: Node) -> list[Any]:
    kernel = node.attrs.get("kernel_shape")
    image = of_rank(len(kernel) + 2 if kernel else rank_of(*node.inputs[:2], node.output))
    return [image, image, of_rank(1)]


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@operator("Conv", conv_shape, backward=_conv_ranks)
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int, node: Node) -> Array:
    taps = gather_taps(node, resolve(node, x.shape, w.shape), x)
    counts, depth = taps[0].shape[2:], math.prod(w.shape[1:])
    patches = (np.stack(taps, axis=2) if len(taps) > 1 else taps[0]).reshape(len(x), group, depth, math.prod(counts))
    y = w.reshape(group, len(w) // group, depth) @ patches
    return _with_bias(y.reshape(len(x), len(w), *counts), bias)


def _conv_transpose_shape(node: Node, unifier: Unifier, x: Shape, w: Shape, bias: Shape | None = None) -> Shape:
    window, channels = resolve(node, x, w), w[1] * node.attrs["group"]
    unifier.same_shapes(window.kernel, w[2:])
    unifier.quotient(unifier.same(x[1], w[0]), node.attrs["group"])
    unifier.same_shapes((channels,), (channels,) if bias is None else bias)
    axes = zip(spread_sizes(node, window, x[2:]), window.pads_begin, window.pads_end)
    sizes = [size - begin - end for size, begin, end in axes]
    for size in sizes:
        unifier.at_least(size, 1, "the pads leave nothing")
    return (x[0], channels, *sizes)


@operator("ConvTranspose", _conv_transpose_shape, backward=_conv_ranks)
def conv_transpose(x: Array, w: Array, bias: Array | None = None, *, group: int, node: Node) -> Array:
    window, sizes, channels = resolve(node, x.shape, w.shape), x.shape[2:], w.shape[1] * group
    columns = x.reshape(len(x), group, len(w) // group, math.prod(sizes))
    patches = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2) @ columns
    patches = patches.reshape(len(x), channels, math.prod(window.kernel), *sizes)
    spread = np.zeros((len(x), channels, *spread_sizes(node, window, sizes)), patches.dtype)
    for index, tap in enumerate(window.taps(sizes)):
        spread[tap] += patches[:, :, index]
    return _with_bias(pad(spread, -np.array([0, 0, *window.pads_begin, 0, 0, *window.pads_end])), bias)
