"""Gradients of convolutions, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stretto.graph import Dim
from stretto.graph.dims import product
from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.resize import scales
from stretto.ops.windows import Window, window
from stretto.passes.gradients.reduction import channel_totals
from stretto.passes.gradients.rules import Backward, Gradients, register_gradient, shape_of

# With these, enlarging by a whole factor repeats each pixel that many times.
_REPEATING = {
    ("asymmetric", "floor"),
    *((mode, f"round_prefer_{tie}") for mode in ("half_pixel", "pytorch_half_pixel") for tie in ("floor", "ceil")),
}


def _overhangs(shape: Window, image: Sequence[Dim], counts: Sequence[Dim]) -> list[Dim]:
    """How far the last of so many windows reaches beyond the image. It is negative where pixels are left over."""
    axes = zip(image, counts, shape.strides, shape.extents, shape.pads_begin)
    return [(count - 1) * stride + extent - begin - size for size, count, stride, extent, begin in axes]


def _attributes(shape: Window, group: int) -> dict[str, Any]:
    return {"strides": shape.strides, "dilations": shape.dilations, "group": group}


def _fits_attributes(shape: Window, overhangs: Sequence[Dim]) -> bool:
    axes = zip(shape.pads_begin, overhangs, shape.strides)
    return all(isinstance(a, int) and isinstance(b, int) and a >= 0 and b > -stride for a, b, stride in axes)


def _spread(b: Backward, dy: Tensor, w: Tensor, image: Sequence[Dim], shape: Window, group: int) -> Tensor:
    """The gradient of the image that was convolved."""
    overhangs: Any = _overhangs(shape, image, shape_of(dy)[2:])
    if not _fits_attributes(shape, overhangs):
        full = b.ConvTranspose(dy, w, **_attributes(shape, group))
        return b.pad(full, [-size for size in shape.pads_begin], [-size for size in overhangs])
    pads, extra = [*shape.pads_begin, *(max(size, 0) for size in overhangs)], [max(-size, 0) for size in overhangs]
    return b.ConvTranspose(dy, w, pads=pads, output_padding=extra, **_attributes(shape, group))


def _correlation(b: Backward, dy: Tensor, x: Tensor, shape: Window, group: int) -> Tensor:
    """The gradient of the weights: ``x`` convolved with ``dy``, where the batch and the channels change places."""
    x = b.pad(x, shape.pads_begin, _overhangs(shape, shape_of(x)[2:], shape_of(dy)[2:]))
    (images, channels, *plane), swap = shape_of(x), (1, 0, *range(2, x.rank))
    grouped = b.reshape(x, (images, group, channels // group, *plane)).transpose(2, 1, 0, *range(3, x.rank + 1))
    x = b.reshape(grouped, (channels // group, group * images, *plane))
    dw = b.Conv(x, dy.transpose(*swap), strides=shape.dilations, dilations=shape.strides, group=group)
    return dw.transpose(*swap)


@register_gradient("Conv")
def conv(b: Backward, dy: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Gradients:
    shape, group = window(b.node), b.attrs["group"]
    dx = _spread(b, dy, w, shape_of(x)[2:], shape, group)
    return dx, _correlation(b, dy, x, shape, group), bias and channel_totals(b, dy, bias)


@register_gradient("ConvTranspose")
def conv_transpose(b: Backward, dy: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Gradients:
    shape, group = window(b.node), b.attrs["group"]
    padded = b.pad(dy, shape.pads_begin, _overhangs(shape, shape_of(dy)[2:], shape_of(x)[2:]))
    dx = b.Conv(padded, w, **_attributes(shape, group))
    return dx, _correlation(b, x, dy, shape, group), bias and channel_totals(b, dy, bias)


@register_gradient("MaxPool")
def max_pool(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    """Of equal elements in a window, the first gets the gradient."""
    _, winners = b.several(2, "MaxPool", x, **b.attrs | {"storage_order": 0})
    places, parts = (b.reshape(tensor, [product(shape_of(b.y))]) for tensor in (winners, dy))
    sums = b.ScatterElements(b.fill([product(shape_of(x))], 0, dy), places, parts, reduction="add")
    return b.reshape(sums, shape_of(x))


@register_gradient("AveragePool")
def average_pool(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    """It is a depthwise convolution with ones, divided by the number of cells that count in each window."""
    shape, (_, channels, *image) = window(b.node), shape_of(x)
    if not isinstance(channels, int):
        raise Unsupported("an open number of channels")
    overhangs = _overhangs(shape, image, shape_of(dy)[2:])
    if b.attrs["count_include_pad"]:
        cells = b.fill((1, 1, *map(sum, zip(image, shape.pads_begin, shape.pads_end))), 1, dy)
        cells = b.pad(cells, [0] * len(image), [over - end for over, end in zip(overhangs, shape.pads_end)])
    else:
        cells = b.pad(b.fill((1, 1, *image), 1, dy), shape.pads_begin, overhangs)
    ones = np.ones((channels, 1, *shape.kernel), dy.dtype)
    shares = dy / b.Conv(cells, ones[:1], **_attributes(shape, 1))
    return _spread(b, shares, b.constant(ones, None), image, shape, channels)


@register_gradient("Resize")
def resize(b: Backward, dy: Tensor, x: Tensor, *_: Tensor | None) -> Gradients:
    """It is linear along each axis, so resizing an identity matrix gives the weights, whatever the mode."""
    attrs = {name: item for name, item in b.attrs.items() if name != "axes"}
    mapping = attrs["coordinate_transformation_mode"]
    if mapping == "tf_crop_and_resize" or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("a crop or a kept aspect ratio")
    for axis, (old, new, scale) in enumerate(zip(shape_of(x), shape_of(b.y), scales(b.node) or ())):
        if new == old and scale in (1, None):
            continue
        before, after, times = shape_of(dy)[:axis], shape_of(dy)[axis + 1 :], new // old
        is_whole = isinstance(times, int) and times * old == new and scale in (times, None)
        if is_whole and attrs["mode"] == "nearest" and (mapping, attrs["nearest_mode"]) in _REPEATING:
            dy = b.total(b.reshape(dy, (*before, old, times, *after)), [axis + 1], keepdims=0)
            continue
        identity = b.Equal(b.reshape(b.positions(old), (1, 1, old, 1)), b.positions(old)).to(dy.dtype)
        target = (None, b.sizes((1, 1, old, new))) if scale is None else (np.array([1, 1, 1, scale], np.float32),)
        weights = b.reshape(b.Resize(identity, None, *target, **attrs), (old, new))
        dy = weights @ b.reshape(dy, (*before, new, product(after))) if after else dy @ weights.transpose(1, 0)
        dy = b.reshape(dy, (*before, old, *after))
    return dy
