"""QuantizeLinear and DequantizeLinear as elementwise arithmetic, which fuses with its neighbours."""

from __future__ import annotations

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from stretto.graph import Node, Value
from stretto.ops.quantization import INTEGER_PRODUCTS
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import constant_operand, is_sized, producer_of

_INTEGERS = ("int8", "uint8", "int16", "uint16")
_FLOATS = ("float16", "float32")


@rewrites("QuantizeLinear")
def drop_requantization(edit: Editor, node: Node) -> Value | None:
    """Quantizing what was just dequantized in the same way gives the same integers."""
    source, scale = producer_of(node.input(0), "DequantizeLinear"), node.input(1).constant
    if source is None or scale is None or not _is_inverse(node, source) or not _is_lowerable(node):
        return None
    return source.input(0) if scale.dtype == np.float32 and 1e-30 < abs(scale.item()) < 1e30 else None


@rewrites("QuantizeLinear")
def lower_quantize(edit: Editor, node: Node) -> Value | None:
    if not _is_lowerable(node):
        return None
    steps, limits = _steps(edit, node), np.iinfo(str(node.output.dtype))
    if node.optional(2):
        steps = edit.add("Add", steps, _float(edit, _parameter(edit, node, 2)))
    return cast(edit, _clipped(edit, steps, limits.min, limits.max), node.output.dtype)


@rewrites("DequantizeLinear")
def skip_integers(edit: Editor, node: Node) -> Value | None:
    """Integers that are dequantized at once may stay floats, and need no zero point."""
    source = edit.private_producer(node.input(0), "QuantizeLinear")
    if source is None or not _is_inverse(source, node) or not _is_lowerable(source) or not _is_lowerable(node):
        return None
    limits, zero = np.iinfo(str(source.output.dtype)), _zero(node)
    return _scaled(edit, node, _clipped(edit, _steps(edit, source), limits.min - zero, limits.max - zero))


@rewrites("DequantizeLinear")
def lower_dequantize(edit: Editor, node: Node) -> Value | None:
    if not _is_lowerable(node):
        return None
    steps = _float(edit, node.input(0))
    if node.optional(2):
        steps = edit.add("Sub", steps, _float(edit, _parameter(edit, node, 2)))
    return _scaled(edit, node, steps)


def cast(edit: Editor, value: Value, dtype: np.dtype | str | None) -> Value:
    return value if value.dtype == dtype else edit.add("Cast", value, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _float(edit: Editor, value: Value) -> Value:
    return cast(edit, value, "float32")


def _is_lowerable(node: Node) -> bool:
    if not is_sized(node) or node.attrs["block_size"] or node.attrs.get("precision"):
        return False
    x, scale, y = node.input(0), node.input(1), node.output
    if scale.dtype not in _FLOATS or len(scale.dims) > 1:
        return False
    if node.op == "QuantizeLinear":
        return x.dtype == scale.dtype and y.dtype in _INTEGERS
    return x.dtype in (*_INTEGERS, "int32") and y.dtype in _FLOATS


def _is_inverse(quantize: Node, dequantize: Node) -> bool:
    """Whether both have the same integers, and one constant scale and zero point."""
    numbers = [value.constant for node in (quantize, dequantize) for value in node.reads[1:]]
    if any(array is None or array.size != 1 for array in numbers) or quantize.output.dtype not in _INTEGERS:
        return False
    scales = {np.asarray(node.input(1).constant).item() for node in (quantize, dequantize)}
    is_same_type = quantize.output.dtype == dequantize.input(0).dtype
    return is_same_type and len(scales) == 1 and _zero(quantize) == _zero(dequantize)


def _zero(node: Node) -> int:
    return np.asarray(zero.constant).item() if (zero := node.optional(2)) else 0


def _parameter(edit: Editor, node: Node, index: int) -> Value:
    """The scale or the zero point, shaped to broadcast."""
    value, rank = node.input(index), len(node.output.dims)
    if set(value.dims) <= {1}:
        return edit.reshape(value, ())
    return edit.reshape(value, (*value.dims, *[1] * (rank - 1 - node.attrs["axis"] % rank)))


def _steps(edit: Editor, node: Node) -> Value:
    """x / scale, rounded. Only a true division puts ties where ONNX has them."""
    x, scale = node.input(0), _parameter(edit, node, 1)
    return edit.add("Round", _float(edit, _divided_sums(edit, x, scale) or edit.add("Div", x, scale)))


def _divided_sums(edit: Editor, x: Value, scale: Value) -> Value | None:
    """The scaled sums of an integer product take the division into their constants, as in QLinearConv."""
    node = edit.private_producer(x, "Mul", "Add")
    if node is None or scale.constant is None or not (operands := constant_operand(node)):
        return None
    source: Value | None = operands[0]
    if node.op == "Add":
        source = _divided_sums(edit, operands[0], scale)
    elif not (step := producer_of(operands[0], "Cast")) or not producer_of(step.input(0), *INTEGER_PRODUCTS):
        return None
    return source and edit.add(node.op, source, edit.add("Div", edit.constant(operands[1]), scale))


def _clipped(edit: Editor, x: Value, low: int, high: int) -> Value:
    return edit.add("Clip", x, edit.constant(low, np.float32), edit.constant(high, np.float32))


def _scaled(edit: Editor, node: Node, steps: Value) -> Value:
    return cast(edit, edit.add("Mul", steps, _float(edit, _parameter(edit, node, 1))), node.output.dtype)
