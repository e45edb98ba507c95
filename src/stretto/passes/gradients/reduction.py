"""Gradients of reductions, Softmax and the norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stretto.graph.dims import product
from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.reduction import reduced_axes
from stretto.passes.gradients.rules import Backward, Gradients, register_gradient, shape_of

Axes = Sequence[int]


def _mean(b: Backward, dy: Tensor, x: Tensor, y: Tensor, axes: Axes) -> Tensor:
    return dy / b.number(product(shape_of(x)[axis] for axis in axes), dy)


def _extreme(b: Backward, dy: Tensor, x: Tensor, y: Tensor, axes: Axes) -> Tensor:
    """Elements that tie share the gradient."""
    wins = b.Equal(x, y).to(dy.dtype)
    return wins * (dy / b.total(wins, axes))


def _product(b: Backward, dy: Tensor, x: Tensor, y: Tensor, axes: Axes) -> Tensor:
    """The product of the others, without dividing by zero."""
    is_zero = b.Equal(x, 0)
    nonzero, zeros = b.Where(is_zero, 1, x), is_zero.to(dy.dtype)
    others = b.ReduceProd(nonzero, list(axes), noop_with_empty_axes=1) / nonzero
    return b.Where(b.total(zeros, axes) > zeros, 0, dy * others)


# These get the result and its gradient with all axes kept.
_REDUCTIONS: dict[str, Callable[[Backward, Tensor, Tensor, Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda b, dy, x, y, axes: dy,
    "ReduceL1": lambda b, dy, x, y, axes: dy * b.Sign(x),
    "ReduceL2": lambda b, dy, x, y, axes: x * b.Where(y > 0, dy / y, 0),
    "ReduceSumSquare": lambda b, dy, x, y, axes: x * (dy * 2),
    "ReduceLogSum": lambda b, dy, x, y, axes: dy / b.total(x, axes),
    "ReduceLogSumExp": lambda b, dy, x, y, axes: dy * b.Exp(x - y),
    "ReduceProd": _product,
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), _mean),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "GlobalMaxPool"), _extreme),
}


@register_gradient(*_REDUCTIONS)
def reduction(b: Backward, dy: Tensor, x: Tensor, _: Tensor | None = None) -> Gradients:
    axes = range(2, x.rank) if b.node.op.startswith("Global") else reduced_axes(b.node, x.rank)
    assert axes is not None, "the result has a shape"
    kept = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    return b.expand(_REDUCTIONS[b.node.op](b, b.reshape(dy, kept), x, b.reshape(b.y, kept), axes), shape_of(x))


@register_gradient("CumSum")
def running_sum(b: Backward, dy: Tensor, x: Tensor, axis: Tensor) -> Gradients:
    return b.CumSum(dy, axis, exclusive=b.attrs["exclusive"], reverse=1 - b.attrs["reverse"])


@register_gradient("Softmax")
def softmax(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    return b.y * (dy - b.total(dy * b.y, [b.attrs["axis"]]))


@register_gradient("LogSoftmax")
def log_softmax(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    return dy - b.Exp(b.y) * b.total(dy, [b.attrs["axis"]])


@register_gradient("LpNormalization")
def lp_normalization(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    axes = [b.attrs["axis"]]
    norm, slope = (b.ReduceL1(x, axes), b.Sign(x)) if b.attrs["p"] == 1 else (b.ReduceL2(x, axes), b.y)
    return b.Where(norm > 0, (dy - slope * b.total(dy * b.y, axes)) / norm, 0)


def _standardized(b: Backward, dy: Tensor, x: Tensor, axes: Axes, centres: bool = True) -> tuple[Tensor, Tensor]:
    """The input with unit spread along the axes, and the input's gradient, given the gradient of that."""

    def mean(tensor: Tensor) -> Tensor:
        return b.ReduceMean(tensor, list(axes))

    centred = x - mean(x) if centres else x
    inverse_spread = b.Reciprocal(b.Sqrt(mean(centred * centred) + b.attrs["epsilon"]))
    standard = centred * inverse_spread
    return standard, ((dy - mean(dy) if centres else dy) - standard * mean(dy * standard)) * inverse_spread


@register_gradient("LayerNormalization", "RMSNormalization")
def layer_normalization(b: Backward, dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Gradients:
    axes = range(x.rank)[b.attrs["axis"] :]
    standard, dx = _standardized(b, dy * scale, x, axes, centres=b.node.op == "LayerNormalization")
    return dx, b.unbroadcast(dy * standard, scale), bias and b.unbroadcast(dy, bias)


def _by_channel(b: Backward, parameter: Tensor, x: Tensor) -> Tensor:
    return b.reshape(parameter, (*shape_of(parameter), *[1] * (x.rank - 1 - parameter.rank)))


def channel_totals(b: Backward, dy: Tensor, parameter: Tensor) -> Tensor:
    """The gradient of a parameter that has an entry for each channel."""
    return b.reshape(b.unbroadcast(dy, _by_channel(b, parameter, dy)), shape_of(parameter))


@register_gradient("InstanceNormalization", "GroupNormalization")
def group_normalization(b: Backward, dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor) -> Gradients:
    images, channels, *plane = shape_of(x)
    groups = b.attrs.get("num_groups", channels)
    shape, scaled = (images, groups, channels // groups, *plane), dy * _by_channel(b, scale, x)
    grouped = _standardized(b, b.reshape(scaled, shape), b.reshape(x, shape), range(2, len(shape)))
    standard, dx = (b.reshape(tensor, shape_of(x)) for tensor in grouped)
    return dx, channel_totals(b, dy * standard, scale), channel_totals(b, dy, bias)


@register_gradient("BatchNormalization")
def batch_normalization(
    b: Backward, dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Gradients:
    if b.attrs.get("training_mode"):
        raise Unsupported("a training mode")
    inverse_spread = b.Reciprocal(b.Sqrt(variance + b.attrs["epsilon"]))
    gain, by_bias = scale * inverse_spread, channel_totals(b, dy, bias)
    by_scale = channel_totals(b, dy * (x - _by_channel(b, mean, x)), scale) * inverse_spread
    return dy * _by_channel(b, gain, x), by_scale, by_bias, -by_bias * gain, by_scale * gain * inverse_spread * -0.5
