"""Softmax and the norms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.reduction import Axes, largest, mean, total
from stretto.ops.registry import Array, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.unifier import Unifier, axis_of, keeps_rank, same_shape


def _along_axis(node: Node, unifier: Unifier, x: Shape, *parameters: Shape | None) -> Shape:
    axis_of(node.attrs["axis"], len(x))
    unifier.same_shapes(x, unifier.broadcast(x, *filter(None, parameters)))
    return x


@operator("Softmax", _along_axis, backward=keeps_rank())
def softmax(x: Array, *, axis: int) -> Array:
    weights = np.exp(x - largest(x, (axis,)))
    return weights / total(weights, (axis,))


@operator("LogSoftmax", _along_axis, backward=keeps_rank())
def log_softmax(x: Array, *, axis: int) -> Array:
    """The peak's own term, 1, stays out of the sum, where it would swamp the others."""
    shifted = x - largest(x, (axis,))
    is_peak = (shifted == 0).astype(x.dtype)
    return shifted - np.log1p(total(np.exp(shifted) - is_peak, (axis,)) + (total(is_peak, (axis,)) - 1))


def _per_channel_shape(node: Node, unifier: Unifier, x: Shape, *parameters: Shape) -> Shape:
    for parameter in parameters:
        unifier.same(x[1] if len(x) > 1 else 1, parameter[0])
    return x


def _per_channel(parameter: Array, x: Array) -> Array:
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim))


def _standardize(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    centre = mean(x, axes)
    centred = x - centre
    inverse_spread = 1 / np.sqrt(mean(centred * centred, axes) + epsilon)
    return centred * inverse_spread, centre, inverse_spread


@operator("BatchNormalization", _per_channel_shape, backward=keeps_rank(1, 1, 1, 1), in_place=(0,))
def batch_normalization(
    x: Array, scale: Array, bias: Array, centre: Array, variance: Array, *, epsilon: float
) -> Array:
    return (x - _per_channel(centre, x)) * _per_channel(scale / np.sqrt(variance + epsilon), x) + _per_channel(bias, x)


@operator("InstanceNormalization", _per_channel_shape, backward=keeps_rank(1, 1, 1, 1))
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return _standardize(x, tuple(range(2, x.ndim)), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


def _group_shape(node: Node, unifier: Unifier, x: Shape, *parameters: Shape) -> Shape:
    unifier.quotient(x[1], node.attrs["num_groups"])
    return _per_channel_shape(node, unifier, x, *parameters)


@operator("GroupNormalization", _group_shape, backward=keeps_rank(1, 1, 1, 1))
def group_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int) -> Array:
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    return _standardize(groups, (2,), epsilon)[0].reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


def _layer_shapes(node: Node, unifier: Unifier, x: Shape, *parameters: Shape | None) -> list[Shape]:
    axis = axis_of(node.attrs["axis"], len(x))
    statistics = (*x[:axis], *[1] * (len(x) - axis))
    return [_along_axis(node, unifier, x, *parameters), statistics, statistics]


def _layer_inputs(node: Node) -> list[Any]:
    """Parameters of unknown rank are taken to span the normalised axes."""
    x = node.input(0).shape or node.output.shape
    return [x, *(x[node.attrs["axis"] :] if x and value.shape is None else None for value in node.reads[1:])]


def _layer_types(node: Node, types: list[Any]) -> list[Any]:
    return [types[0], *[numpy_type(node.attrs.get("stash_type", 1))] * 2]


@operator("LayerNormalization", _layer_shapes, dtype=_layer_types, backward=_layer_inputs)
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float
) -> tuple[Array, Array, Array]:
    y, centre, inverse_spread = _standardize(x, tuple(range(x.ndim)[axis:]), epsilon)
    return y * scale if bias is None else y * scale + bias, centre, inverse_spread


@operator("RMSNormalization", _along_axis, dtype=lambda node, types: types[1], backward=_layer_inputs)
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float) -> Array:
    return x / np.sqrt(mean(x * x, tuple(range(x.ndim)[axis:])) + epsilon) * scale


@operator("LpNormalization", _along_axis, backward=keeps_rank())
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = total(np.abs(x) ** p, (axis,)) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


@operator("LRN", same_shape, backward=keeps_rank())
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    return x / (bias + alpha / size * sum(squares[:, at : at + x.shape[1]] for at in range(size))) ** beta
