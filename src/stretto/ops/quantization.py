"""Operators on quantized integers. Products go through float64, which is exact for them and has a fast matmul."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from stretto.graph import Node, Shape
from stretto.ops.convolution import conv, conv_shape
from stretto.ops.linear import matmul_shape
from stretto.ops.registry import FUSED, Array, declare, fixed_type, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.unifier import Unifier, axis_of, same_shape

INTEGER_PRODUCTS = ("IntegerLinear", "IntegerConv")
_OTHER_FLOATS = {*map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float64))}


def _quantized_type(node: Node, types: list[Any]) -> Any:
    return types[2] if node.optional(2) else numpy_type(node.attrs.get("output_dtype") or TensorProto.UINT8)


def _dequantized_type(node: Node, types: list[Any]) -> Any:
    return numpy_type(code) if (code := node.attrs.get("output_dtype")) else types[1]


declare("DequantizeLinear", same_shape, dtype=_dequantized_type)


def _saturated(x: Array, zero: Array, dtype: np.dtype) -> Array:
    limits = ml_dtypes.iinfo(dtype)
    return np.clip(np.rint(x.astype(np.float64)) + zero.astype(np.float64), limits.min, limits.max).astype(np.int64)


@operator("QuantizeLinear", same_shape, dtype=_quantized_type)
def quantize_linear(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int, block_size: int, precision: int, node: Node
) -> Any:
    """For integer results. The reference wraps quotients beyond 32 bits around, where they must saturate."""
    dtype = _quantized_type(node, [None, None, None if zero is None else zero.dtype])
    if not dtype.name.startswith(("int", "uint")):
        return NotImplemented

    def spread(parameter: Array) -> Array:
        if block_size:
            return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
        return parameter.reshape((-1, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim))) if parameter.size > 1 else ())

    working = numpy_type(precision) if precision else node.input(1).dtype
    working = working if working in _OTHER_FLOATS else np.dtype(np.float32)
    quotient = x.astype(working) / spread(scale).astype(working)
    return _saturated(quotient, np.array(0) if zero is None else spread(zero), dtype)


def _centred(x: Array, zero: Array | None, trailing_axes: int = 0) -> Array:
    if zero is None:
        return x.astype(np.float64)
    return x.astype(np.float64) - (zero.reshape(-1, *[1] * trailing_axes) if zero.ndim == 1 else zero)


@operator("MatMulInteger", matmul_shape, dtype=fixed_type(np.int32))
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return (_centred(a, a_zero, min(1, a.ndim - 1)) @ _centred(b, b_zero)).astype(np.int64)


@operator("ConvInteger", lambda node, unifier, x, w, *_: conv_shape(node, unifier, x, w), dtype=fixed_type(np.int32))
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, *, group: int, node: Node
) -> Array:
    return conv(_centred(x, x_zero), _centred(w, w_zero, w.ndim - 1), group=group, node=node).astype(np.int64)


def _requantized(sums: Array, first: Array, second: Array, scale: Array, zero: Array) -> Array:
    factor = first.astype(np.float32) * second.astype(np.float32) / scale.astype(np.float32)
    return _saturated(sums.astype(np.float32) * factor, zero, zero.dtype)


def _scaled_matmul_shape(node: Node, unifier: Unifier, *shapes: Shape) -> Shape:
    return matmul_shape(node, unifier, shapes[0], shapes[3])


@operator("QLinearMatMul", _scaled_matmul_shape, dtype=lambda node, types: types[7])
def scaled_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Any:
    if {a.dtype.kind, b.dtype.kind, zero.dtype.kind} - {"i", "u"}:
        return NotImplemented
    a_scale, scale, zero = (p[:, None] if p.ndim == 1 < a.ndim else p for p in (a_scale, scale, zero))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale, scale, zero)


def _scaled_conv_shape(node: Node, unifier: Unifier, *shapes: Shape) -> Shape:
    return conv_shape(node, unifier, shapes[0], shapes[3], *shapes[8:])


@operator("QLinearConv", _scaled_conv_shape, dtype=lambda node, types: types[7])
def scaled_conv(*arrays: Array, group: int, node: Node) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = arrays
    per_channel = (-1, *[1] * (x.ndim - 2))
    sums = conv_integer(x, w, x_zero, w_zero, group=group, node=node) + (bias[0].reshape(per_channel) if bias else 0)
    return _requantized(sums, x_scale, w_scale.reshape(per_channel), scale, zero)


@operator(
    "DynamicQuantizeLinear",
    lambda node, unifier, x: [x, (), ()],
    dtype=lambda node, types: [*map(np.dtype, (np.uint8, np.float32, np.uint8))],
)
def dynamic_quantize(x: Array) -> tuple[Any, ...]:
    """The arithmetic is float32's by definition. ONNX leaves the scale of zeros open; this is ONNX Runtime's."""
    x = x.astype(np.float32)
    low, high = np.fmin.reduce(x, None, initial=0), np.fmax.reduce(x, None, initial=0)
    scale = (high - low) / np.float32(255) if high > low else np.float32(1)
    zero = _saturated(-low / scale, np.array(0), np.dtype(np.uint8))
    return _saturated(x / scale, zero, np.dtype(np.uint8)), scale, zero


@operator("IntegerLinear", matmul_shape, FUSED, dtype=fixed_type(np.int32))
def integer_linear(x: Array, w: Array, bias: Array, zero: Array) -> Array:
    """``(x − zero) @ w + bias``, with one zero point and constant weights. No column of them spans more than a byte."""
    return matmul_integer(x, w, zero.reshape(())) + bias


@operator("IntegerConv", lambda node, unifier, *xs: conv_shape(node, unifier, *xs[:3]), FUSED, dtype=fixed_type("i4"))
def integer_conv(x: Array, w: Array, bias: Array, zero: Array, *, group: int, node: Node) -> Array:
    """The same for a convolution, whose padding stands for the zero point."""
    return conv(_centred(x, zero.reshape(())), w.astype(np.float64), bias, group=group, node=node).astype(np.int64)
