"""Products of quantized tensors with constant weights, as exact sums of integers that are scaled afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stretto.graph import Node, Value
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, rewrites
from stretto.passes.folding import fold_constants
from stretto.passes.lowering import lower_gemm
from stretto.passes.queries import is_float32, is_sized, producer_of

SOURCES = ("DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")
_BYTES = ("int8", "uint8")


class _Weights(NamedTuple):
    """Integers without their zero point, and a scale for each output channel or one for all."""

    centred: np.ndarray
    scales: np.ndarray


def fold_integers(edit: Editor, node: Node) -> Sequence[Value] | None:
    """Fold constants, but leave quantized weights as they are."""
    return None if node.op == "DequantizeLinear" else fold_constants(edit, node)


@rewrites("MatMulInteger", "ConvInteger")
def lower_integer_product(edit: Editor, node: Node) -> Value | None:
    x, zero, is_conv = node.input(0), node.optional(2), node.op == "ConvInteger"
    if not is_sized(node) or not _is_per_tensor(x, zero):
        return None
    centred = _centred(node.input(1), node.optional(3), 0 if is_conv else 1)
    if centred is None or not (is_conv or centred.ndim == 2):
        return None
    return _sums(edit, x, zero, centred, None, node.attrs)


@rewrites("QLinearMatMul", "QLinearConv")
def spell_out_scaled_product(edit: Editor, node: Node) -> Value | None:
    """As the float operator between quantizers, which the next rule takes up if the weights are constant."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = node.reads
    if not is_sized(node) or not all(map(is_float32, (x_scale, w_scale, scale))) or len(w_scale.dims) > 1:
        return None
    are_single = _is_per_tensor(x, x_scale) and _is_per_tensor(x, x_zero) and _is_per_tensor(zero, scale)
    if not (are_single and _is_per_tensor(zero, zero) and w.dtype in _BYTES and len(w_zero.dims) <= 1):
        return None
    is_conv = node.op == "QLinearConv"
    operands = [
        edit.add("DequantizeLinear", x, x_scale, x_zero),
        edit.add("DequantizeLinear", w, w_scale, w_zero, axis=0 if is_conv else -1),
        *(edit.add("DequantizeLinear", b, edit.add("Mul", x_scale, w_scale), axis=0) for b in bias),
    ]
    return edit.add("QuantizeLinear", edit.add(node.op.removeprefix("QLinear"), *operands, **node.attrs), scale, zero)


@rewrites("Conv", "MatMul")
def multiply_before_dequantizing(edit: Editor, node: Node) -> Value | None:
    source, is_conv = producer_of(node.input(0), "DequantizeLinear"), node.op == "Conv"
    if source is None or not is_sized(node) or not is_sized(source) or not is_float32(node.output):
        return None
    x, scale, zero, rank = source.input(0), source.input(1), source.optional(2), len(node.output.dims)
    if not _is_per_tensor(x, scale) or not is_float32(scale) or not (w := _weights(node.input(1), 0 if is_conv else 1)):
        return None
    if (node.attrs["group"] > 1 and rank != 4) if is_conv else w.centred.ndim != 2:
        return None
    bias, by_channel = node.optional(2), (-1, *[1] * (rank - 2 if is_conv else 0))
    if (room := 2**31 - 255 * 255 * (w.centred[0].size if is_conv else len(w.centred))) <= 0:
        return None
    whole = None if bias is None or scale.constant is None else _in_steps(bias, scale.constant.ravel() * w.scales, room)
    sums = edit.add("Cast", _sums(edit, x, zero, w.centred, whole, node.attrs), to=1)
    steps = edit.constant(w.scales.reshape(by_channel if w.scales.size > 1 else ()))
    result = edit.add("Mul", sums, edit.add("Mul", edit.reshape(scale, ()), steps))
    if bias is None or whole is not None:
        return result
    return edit.add("Add", result, edit.reshape(bias, (*bias.dims, *by_channel[1:])))


RULES = (fold_integers, lower_gemm, lower_integer_product, spell_out_scaled_product, multiply_before_dequantizing)


def _is_per_tensor(x: Value, parameter: Value | None) -> bool:
    return x.dtype in _BYTES and (parameter is None or set(parameter.dims) <= {1})


def _sums(
    edit: Editor, x: Value, zero: Value | None, centred: np.ndarray, bias: np.ndarray | None, attrs: dict[str, Any]
) -> Value:
    op, channels = ("IntegerLinear", centred.shape[1]) if centred.ndim == 2 else ("IntegerConv", len(centred))
    offsets = edit.constant(np.zeros(channels) if bias is None else bias, np.int32)
    return edit.add(op, x, edit.constant(centred), offsets, zero or edit.constant(0, x.dtype), domain=FUSED, **attrs)


def _centred(w: Value, zero: Value | None, axis: int) -> np.ndarray | None:
    """Constant weights less their zero point, which may vary along one axis. They take two bytes only if they must."""
    if w.constant is None or w.constant.dtype.name not in (*_BYTES, "int4", "uint4") or w.constant.ndim < 2:
        return None
    offsets = np.array(0) if zero is None else zero.constant
    if offsets is None or offsets.ndim > 1 or offsets.size not in (1, w.constant.shape[axis]) or not w.constant.size:
        return None
    if w.constant.dtype == np.int8 and not offsets.any():
        return w.constant
    centred = w.constant.astype(np.int16) - offsets.astype(np.int16).reshape(-1, *[1] * (w.constant.ndim - 1 - axis))
    return centred.astype(np.int8) if centred.min() >= -128 and centred.max() <= 127 else centred


def _weights(value: Value, axis: int) -> _Weights | None:
    """What a value was dequantized from, if its scales vary at most along that axis."""
    if (turn := producer_of(value, "Transpose")) and tuple(turn.attrs.get("perm") or (1, 0)) == (1, 0):
        w = _weights(turn.input(0), 1 - axis)
        return _Weights(w.centred.T, w.scales) if w and w.centred.ndim == 2 else None
    node = producer_of(value, "DequantizeLinear")
    if node is None or node.attrs["block_size"] or not is_float32(node.input(1)):
        return None
    scales, centred = node.input(1).constant, _centred(node.input(0), node.optional(2), axis)
    if scales is None or centred is None:
        return None
    is_by_channel = node.attrs["axis"] % centred.ndim == axis and scales.shape == (centred.shape[axis],)
    return _Weights(centred, scales.ravel()) if scales.size == 1 or is_by_channel else None


def _in_steps(bias: Value, steps: np.ndarray, limit: int) -> np.ndarray | None:
    """The integers of a bias that was quantized in the same steps as the sums, as quantizers do, if they are
    within the limit. A dead channel's may be as large as an int32."""
    node = producer_of(bias, "DequantizeLinear")
    if node is None or any(value.constant is None for value in node.reads):
        return None
    whole, scales, *zero = (np.asarray(value.constant) for value in node.reads)
    is_same = scales.size in (1, whole.size) and np.allclose(scales.ravel(), steps, rtol=2e-7, atol=0)
    fits = whole.dtype == np.int32 and np.abs(whole, dtype=np.int64).max() < limit
    return whole if fits and is_same and not np.any(zero) else None
