"""Operators restated in the fewer forms that later passes and the routines know."""

from __future__ import annotations

from functools import reduce

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from stretto.graph import Node, Value
from stretto.ops import ELEMENTWISE
from stretto.ops.registry import FUSED, find
from stretto.ops.windows import window
from stretto.passes.editor import Editor, rewrites
from stretto.passes.patterns import scalar
from stretto.passes.queries import is_float32, is_sized, pads_of, producer_of

_ROUNDINGS = ("Floor", "Ceil", "Round", "Mod", "Range")
_THRESHOLD_REACH = 5  # How many elementwise operators and views a quotient is followed through.


@rewrites("MatMul")
def lower_matmul(edit: Editor, node: Node) -> Value | None:
    x, weights = node.reads
    if weights.constant is None or weights.constant.ndim != 2 or not is_float32(weights) or not x.is_sized:
        return None
    return edit.add("Linear", x, weights, domain=FUSED)


@rewrites("Gemm")
def lower_gemm(edit: Editor, node: Node) -> Value | None:
    """alpha · A·B + beta · C, spelled out. With constant weights, later rewrites make that one Linear."""
    if not is_sized(node) or not is_float32(node.output) or any(len(value.dims) != 2 for value in node.reads[:2]):
        return None

    def operand(value: Value, transposed: int) -> Value:
        if not transposed:
            return value
        return edit.add("Transpose", value, perm=(1, 0)) if value.constant is None else edit.constant(value.constant.T)

    def scaled(value: Value, factor: float) -> Value:
        return value if factor == 1 else edit.add("Mul", value, edit.constant(factor, value.dtype))

    a, b = operand(node.input(0), node.attrs["transA"]), operand(node.input(1), node.attrs["transB"])
    result, offset = scaled(edit.add("MatMul", a, b), node.attrs["alpha"]), node.optional(2)
    if offset is None or node.attrs["beta"] == 0:
        return result
    return edit.add("Add", result, scaled(offset, node.attrs["beta"]))


@rewrites("GlobalAveragePool", "GlobalMaxPool")
def lower_global_pool(edit: Editor, node: Node) -> Value | None:
    x = node.input(0)
    if x.shape is None or len(x.shape) < 3:
        return None
    op = "ReduceMean" if node.op == "GlobalAveragePool" else "ReduceMax"
    return edit.add(op, x, edit.sizes(range(2, len(x.shape))), keepdims=1, noop_with_empty_axes=0)


@rewrites("ReduceMean", "ReduceMax", "ReduceMin")
def drop_reduction_of_one(edit: Editor, node: Node) -> Value | None:
    return node.input(0) if is_sized(node) and node.input(0).dims == node.output.dims else None


@rewrites("BatchNormalization")
def lower_batch_norm(edit: Editor, node: Node) -> Value | None:
    if len(node.outputs) != 1 or node.attrs.get("training_mode") or not all(map(is_float32, node.reads)):
        return None
    x, *statistics = node.reads
    if any(len(value.dims) != 1 for value in statistics):
        return None
    gain, shift, mean, variance = (edit.reshape(v, (*v.dims, *[1] * (len(x.dims) - 2))) for v in statistics)
    deviation = edit.add("Sqrt", edit.add("Add", variance, edit.constant(node.attrs["epsilon"], x.dtype)))
    scale = edit.add("Div", gain, deviation)
    shift = edit.add("Sub", shift, edit.add("Mul", mean, scale))
    return edit.add("Add", edit.add("Mul", x, scale), shift)


@rewrites("Div")
def lower_division(edit: Editor, node: Node) -> Value | None:
    """x / c is x · (1/c), to one more rounding, where 1/c is a normal number.

    That rounding would show in ⌊x / c⌋ whenever c divides x, so a quotient that is soon rounded or compared stays.
    """
    x, divisor = node.reads
    if divisor.constant is None or not is_float32(divisor):
        return None
    with np.errstate(all="ignore"):
        reciprocal = 1 / divisor.constant
    is_normal = np.isfinite(reciprocal) & (np.abs(reciprocal) >= np.finfo(np.float32).tiny)
    is_exact = (np.abs(np.frexp(reciprocal)[0]) == 0.5).all()
    if not is_normal.all() or (not is_exact and _meets_threshold(edit, node.output, _THRESHOLD_REACH)):
        return None
    return edit.add("Mul", x, edit.constant(reciprocal))


def _meets_threshold(edit: Editor, value: Value, reach: int) -> bool:
    for reader in edit.readers(value) if reach else ():
        operator, is_whole = find(reader), reader.output.dtype is not None and reader.output.dtype.kind in "biu"
        if reader.op in _ROUNDINGS or (is_whole and reader.op in ELEMENTWISE | {"CastLike"}):
            return True
        passes_on = reader.op in ELEMENTWISE or (operator is not None and operator.moves)
        if passes_on and any(_meets_threshold(edit, result, reach - 1) for result in reader.outputs):
            return True
    return False


@rewrites("Pow")
def lower_power(edit: Editor, node: Node) -> Value | None:
    x, exponent = node.input(0), node.input(1).constant
    if exponent is None or exponent.size != 1 or exponent.item() not in (2, 3):
        return None
    if not is_float32(x) or x.shape != node.output.shape:
        return None
    square = edit.add("Mul", x, x)
    return square if exponent.item() == 2 else edit.add("Mul", square, x)


@rewrites("Sum", "Mean", "Min", "Max")
def lower_variadic(edit: Editor, node: Node) -> Value | None:
    """Operators with any number of operands become chains of those with two."""
    is_sum = node.op in ("Sum", "Mean")
    if not is_sized(node) or (is_sum and not is_float32(node.output)) or (not is_sum and len(node.inputs) == 2):
        return None
    result = reduce(lambda a, b: edit.add("Add" if is_sum else node.op, a, b), node.reads)
    return edit.add("Div", result, edit.constant(len(node.inputs), np.float32)) if node.op == "Mean" else result


@rewrites("CastLike")
def lower_cast_like(edit: Editor, node: Node) -> Value | None:
    x, like = node.reads
    if like.dtype is None:
        return None
    return edit.clone(node, [x], op="Cast", attrs=node.attrs | {"to": np_dtype_to_tensor_dtype(like.dtype)})


@rewrites("Conv", "AveragePool")
def absorb_zero_padding(edit: Editor, node: Node) -> Value | None:
    """A Conv pads with zeros itself. So does an average, if it counts all padding and has no overhanging window.

    A MaxPool's own padding never wins, whereas zeros can, so there the Pad stays.
    """
    pad = producer_of(node.input(0), "Pad")
    if pad is None or not is_sized(pad) or not is_sized(node) or (added := _spatial_zeros(pad)) is None:
        return None
    own, attrs = pads_of(node), dict(node.attrs)
    if not all(isinstance(size, int) for size in own):
        return None
    if node.op == "AveragePool":
        too_wide = any(a + b >= size for a, b, size in zip(own, added, attrs["kernel_shape"] * 2))
        if attrs["ceil_mode"] or too_wide or (any(own) and not attrs["count_include_pad"]):
            return None
        attrs["count_include_pad"] = 1
    attrs |= {"auto_pad": "NOTSET", "pads": tuple(a + b for a, b in zip(own, added))}
    return edit.clone(node, [pad.input(0), *node.inputs[1:]], attrs=attrs)


def _spatial_zeros(pad: Node) -> list[int] | None:
    """The zeros before each spatial axis and then those after each, if the node adds nothing else."""
    widths, fill, axes = pad.input(1).constant, pad.optional(2), pad.optional(3)
    if widths is None or pad.attrs["mode"] != "constant" or (fill is not None and scalar(fill) != 0):
        return None
    if axes is not None and axes.constant is None:
        return None
    full = np.zeros((2, len(pad.output.dims)), np.int64)
    full[:, slice(None) if axes is None else axes.constant] = widths.reshape(2, -1)
    return None if full[:, :2].any() or (full < 0).any() else full[:, 2:].ravel().tolist()


@rewrites("Conv", "MaxPool", "AveragePool")
def lift_to_two_dimensions(edit: Editor, node: Node) -> Value | None:
    """A window that slides along each channel of a sequence slides down an image that is one pixel wide."""
    if not is_sized(node) or len(node.outputs) > 1 or len(shape := node.input(0).dims) != 3:
        return None
    if node.op == "Conv" and not (node.attrs["group"] == shape[1] != 1 and node.input(1).constant is not None):
        return None
    if node.attrs.get("ceil_mode") and node.attrs["auto_pad"] != "NOTSET":  # Explicit pads would round differently.
        return None
    if not all(isinstance(pad, int) for pad in pads_of(node)):
        return None
    geometry, (before, after) = window(node), pads_of(node)
    attrs = node.attrs | {
        "auto_pad": "NOTSET",
        "kernel_shape": (*geometry.kernel, 1),
        "strides": (*geometry.strides, 1),
        "dilations": (*geometry.dilations, 1),
        "pads": (before, 0, after, 0),
    }
    tall = [edit.reshape(value, (*value.dims, 1)) for value in node.reads[:2]]
    return edit.reshape(edit.clone(node, [*tall, *node.inputs[2:]], attrs=attrs), node.output.dims)
