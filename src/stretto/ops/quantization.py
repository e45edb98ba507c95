"""Operators on quantized integers. Products go through float64, which is exact for them and has a fast matmul."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from stretto.graph import Node
from stretto.ops.convolution import conv, conv_shape
from stretto.ops.linear import matmul_shape
from stretto.ops.registry import Array, declare, fixed_type, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.unifier import same_shape


def _quantized_type(node: Node, types: list[Any]) -> Any:
    return types[2] if node.optional(2) else numpy_type(node.attrs.get("output_dtype") or TensorProto.UINT8)


def _dequantized_type(node: Node, types: list[Any]) -> Any:
    return numpy_type(code) if (code := node.attrs.get("output_dtype")) else types[1]


declare("QuantizeLinear", same_shape, dtype=_quantized_type)
declare("DequantizeLinear", same_shape, dtype=_dequantized_type)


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
