"""MXNet's convolutions, pools and resampling."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.mxnet.definitions import Attributes, Ints, Partial, chosen, define, same_rank
from stretto.ops.unifier import of_rank

_CHANNELS_FIRST = None, "NCW", "NCHW", "NCDHW"


def _each(sizes: Ints, kernel: Ints, default: int) -> Ints:
    return sizes or (default,) * len(kernel)


def _window(kernel: Ints, stride: Ints, pad: Ints, dilate: Ints = ()) -> dict[str, Any]:
    if min(kernel, default=0) < 1 or min(pad, default=0) < 0:
        raise ValueError("the kernel is empty, or a pad is negative")
    window = {"kernel_shape": kernel, "strides": _each(stride, kernel, 1), "pads": _each(pad, kernel, 0) * 2}
    return window | ({"dilations": dilate} if dilate else {})


def bias_unless(no_bias: bool, bias: Tensor | None) -> Tensor | None:
    if no_bias != (bias is None):
        raise ValueError(f"no_bias is {no_bias}, but it has {'no' if bias is None else 'a'} bias")
    return bias


def _image_of(kernel: Ints) -> Partial:
    return of_rank(len(kernel) + 2)


def _convolution_shapes(a: Attributes, *_: Partial) -> list[Partial]:
    return [_image_of(a.kernel), (a.num_filter, None, *a.kernel), (a.num_filter,)]


@define("Convolution", "Convolution_v1", expects=_convolution_shapes)
def convolution(
    g: Builder,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Tensor:
    chosen("layout", layout, _CHANNELS_FIRST)
    return g.Conv(data, weight, bias_unless(no_bias, bias), group=num_group, **_window(kernel, stride, pad, dilate))


def _deconvolution_shapes(a: Attributes, *_: Partial) -> list[Partial]:
    return [_image_of(a.kernel), (None, a.num_filter // max(a.num_group, 1), *a.kernel), (a.num_filter,)]


@define("Deconvolution", expects=_deconvolution_shapes)
def deconvolution(
    g: Builder,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Tensor:
    chosen("layout", layout, _CHANNELS_FIRST)
    attrs = _window(kernel, stride, pad, dilate)
    if any(target_shape):
        del attrs["pads"]
    attrs |= {"output_shape": target_shape} if any(target_shape) else {"output_padding": _each(adj, kernel, 0)}
    return g.ConvTranspose(data, weight, bias_unless(no_bias, bias), group=num_group, **attrs)


def _pooled_shapes(a: Attributes, y: Partial, x: Partial) -> list[Partial]:
    return same_rank(a, y, x) if a.global_pool else [_image_of(a.kernel)]


@define("Pooling", "Pooling_v1", expects=_pooled_shapes)
def pooling(
    g: Builder,
    data: Tensor,
    *,
    kernel: Ints = (),
    stride: Ints = (),
    pad: Ints = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    count_include_pad: bool = True,
    p_value: int = 2,
    layout: str | None = None,
) -> Tensor:
    chosen("layout", layout, _CHANNELS_FIRST)
    if chosen("pool_type", pool_type, ("max", "avg", "sum", "lp")) == "lp":
        chosen("p_value", str(p_value), "2")
    if global_pool:
        if pool_type in ("max", "avg"):
            return g.GlobalMaxPool(data) if pool_type == "max" else g.GlobalAveragePool(data)
        return g.apply("ReduceSum" if pool_type == "sum" else "ReduceL2", data, [*range(2, data.rank)])
    attrs = _window(kernel, stride, pad)
    is_full = chosen("pooling_convention", pooling_convention, ("valid", "full")) == "full"
    begins, strides = attrs["pads"][: len(kernel)], attrs["strides"]
    may_be_empty = is_full and any(begin + step > size for begin, step, size in zip(begins, strides, kernel))
    if pool_type == "avg":
        if may_be_empty:
            raise Unsupported("an average over windows that may lie wholly in the padding")
        return g.AveragePool(data, ceil_mode=int(is_full), count_include_pad=int(count_include_pad), **attrs)
    # ONNX's ceil_mode drops a last window that meets no element, and does not count what a window overhangs.
    if may_be_empty or (is_full and pool_type != "max"):
        pads = [0, 0, *begins, 0, 0, *(begin + step - 1 for begin, step in zip(begins, strides))]
        data = g.Pad(data, pads, g.constant(np.finfo(data.dtype).min if pool_type == "max" else 0, data.dtype))
        attrs, is_full = _window(kernel, stride, ()), False
    if pool_type == "sum":
        return g.AveragePool(data, count_include_pad=1, **attrs) * math.prod(kernel)
    return g.MaxPool(data, ceil_mode=int(is_full), **attrs) if pool_type == "max" else g.LpPool(data, p=2, **attrs)


def _images(*_: Any) -> list[Partial]:
    return [of_rank(4)] * 2


@define("_contrib_AdaptiveAvgPooling2D", expects=_images)
def adaptive_average(g: Builder, data: Tensor, *, output_size: Ints = ()) -> Tensor:
    if set(output_size) - {1}:
        raise Unsupported(f"output_size={output_size}")
    return g.GlobalAveragePool(data)


@define("_contrib_BilinearResize2D", expects=_images)
def bilinear_resize(
    g: Builder,
    data: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Tensor:
    chosen("mode", mode, ["size" if like is None else "like"])

    def size(axis: int, fixed: int, scale: float | None) -> Any:
        if like is not None:
            return like.size(axis)
        return fixed if scale is None else (data.size(axis).to(np.float32) * scale).to(np.int64)

    sizes = [size(2, height, scale_height), size(3, width, scale_width)]
    corners = "align_corners" if align_corners else "half_pixel"
    return g.Resize(data, None, None, sizes, axes=(2, 3), mode="linear", coordinate_transformation_mode=corners)


def _upsampled_shapes(a: Attributes, *_: Partial) -> list[Partial]:
    return [of_rank(4), (a.num_filter, 1, *_bilinear_kernel(a.scale)) if a.sample_type == "bilinear" else of_rank(4)]


def _bilinear_kernel(scale: int) -> Ints:
    return (2 * scale - scale % 2,) * 2


@define("UpSampling", expects=_upsampled_shapes)
def upsampling(
    g: Builder, data: Tensor, weight: Tensor | None = None, *, scale: int, sample_type: str, num_filter: int = 0
) -> Tensor:
    if sample_type != ("nearest" if weight is None else "bilinear"):
        raise Unsupported(f"sample_type={sample_type} with {'one input' if weight is None else 'two inputs'}")
    if weight is not None:
        window = _window(_bilinear_kernel(scale), (scale,) * 2, (scale // 2,) * 2)
        return g.ConvTranspose(data, weight, group=num_filter, **window)
    scales = np.array([1, 1, scale, scale], np.float32)
    return g.Resize(data, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@define("Crop", expects=_images)
def crop(
    g: Builder,
    data: Tensor,
    crop_like: Tensor | None = None,
    *,
    offset: Ints = (0, 0),
    h_w: Ints = (0, 0),
    center_crop: bool = False,
) -> Tensor:
    for axis in (2, 3):
        size: Any = h_w[axis - 2] if crop_like is None else crop_like.size(axis)
        start: Any = (data.size(axis) - size) / 2 if center_crop else offset[axis - 2]
        data = data.part(axis, start, start + size)
    return data
