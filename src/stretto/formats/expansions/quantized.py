"""The operators that ONNX Runtime's quantizer writes, as standard ones between quantizers."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.formats.expansions.builder import expansion
from stretto.ops.builder import Builder, Tensor, Unsupported


@expansion("DequantizeLinear")
def dequantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int = 1) -> Tensor:
    return b.DequantizeLinear(x, scale, zero, axis=axis)


@expansion("QuantizeLinear")
def quantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int = 1) -> Tensor:
    return b.QuantizeLinear(x, scale, zero, axis=axis)


def _quantized_like(x: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return x.builder.QuantizeLinear(y, scale, zero or x.builder.constant(0, x.dtype))


def _register_binary(op: str) -> None:
    @expansion(f"QLinear{op}")
    def binary(
        b: Builder,
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        y: Tensor,
        y_scale: Tensor,
        y_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None,
    ) -> Tensor:
        result = b.apply(op, dequantize(b, x, x_scale, x_zero), dequantize(b, y, y_scale, y_zero))
        return _quantized_like(x, result, scale, zero)


def _register_unary(op: str) -> None:
    @expansion(f"QLinear{op}")
    def unary(
        b: Builder, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None, **attrs: Any
    ) -> Tensor:
        real = dequantize(b, x, x_scale, x_zero)
        if attrs.pop("channels_last", 0):
            first = real.transpose(0, x.rank - 1, *range(1, x.rank - 1))
            result = b.apply(op, first, **attrs).transpose(0, *range(2, x.rank), 1)
        elif attrs.pop("opset", 13) < 13:  # Softmax used to take all axes from this one on.
            result = b.Reshape(b.Softmax(b.Flatten(real, axis=attrs.get("axis", -1))), b.Shape(x))
        else:
            result = b.apply(op, real, **attrs)
        return _quantized_like(x, result, scale, zero)


for _op in ("Add", "Mul"):
    _register_binary(_op)
for _op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    _register_unary(_op)


@expansion("QLinearConcat")
def concat(b: Builder, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3 or not all(triples):
        raise Unsupported("a part without a scale and a zero point")
    parts = (b.DequantizeLinear(*triples[first : first + 3]) for first in range(0, len(triples), 3))
    return b.Concat(*(b.QuantizeLinear(part, scale, zero) for part in parts), axis=axis)


@expansion("QLinearWhere")
def select(b: Builder, condition: Tensor, *rest: Tensor) -> Tensor:
    if len(rest) != 8 or not all(rest):
        raise Unsupported("an operand without a scale and a zero point")
    return b.QuantizeLinear(
        b.Where(condition, b.DequantizeLinear(*rest[:3]), b.DequantizeLinear(*rest[3:6])), *rest[6:]
    )


@expansion("QGemm")
def gemm(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    zero: Tensor | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, w = x.transpose(1, 0) if transA else x, w.transpose(1, 0) if transB else w
    y = b.MatMulInteger(x, w, x_zero, w_zero).plus(bias).to(np.float32) * (x_scale * alpha * w_scale)
    return y if scale is None else _quantized_like(x, y, scale, zero)


@expansion("MatMulIntegerToFloat")
def matmul_to_float(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    scale = x_scale.to(np.float32) * w_scale.to(np.float32)
    return (b.MatMulInteger(x, w, x_zero, w_zero).to(np.float32) * scale).to(x_scale.dtype).plus(bias)


@expansion("DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder, x: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    integers, scale, zero = b.several(3, "DynamicQuantizeLinear", x)
    return matmul_to_float(b, integers, w, scale, w_scale, zero, w_zero, bias)
