"""Constant scales and shifts, folded into the weights of a neighbouring layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stretto.graph import Node, Value
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import (
    LAYERS,
    NORMS,
    aligned,
    channel_axis,
    constant_operand,
    covers,
    is_float32,
    is_padded,
    is_sized,
    parameters,
)

_STEPS = ("Mul", "Add", "Sub")
_LARGEST = 1e12  # Beyond this a constant is a mask or a guard, and might overflow in the weights.
_LARGEST_SHIFT = 32  # A larger one probably cancels a mean, which must happen before sums round it.
_LONGEST_CHAIN = 8


@dataclass(frozen=True)
class Affine:
    """``source · scale + shift``, with constants in float64 that broadcast to the source's shape."""

    source: Value
    scale: np.ndarray
    shift: np.ndarray

    def along(self, axis: int) -> Affine | None:
        """With one entry for each index of an axis, if the constants vary along no other."""
        shape = self.source.dims
        size = shape[axis]
        for array in (self.scale, self.shift):
            if not isinstance(size, int) or aligned(array.shape, len(shape))[axis] != array.size:
                return None
        assert isinstance(size, int)
        return Affine(self.source, np.broadcast_to(self.scale.ravel(), size), np.broadcast_to(self.shift.ravel(), size))


@rewrites(*_STEPS)
def fold_into_producer(edit: Editor, node: Node) -> Value | None:
    step = _affine(node)
    layer = step and edit.private_producer(step.source, *LAYERS)
    if not step or not layer or not (own := parameters(layer)) or not (step := step.along(channel_axis(layer))):
        return None
    weights = _scaled_weights(edit, layer, step.scale, of_inputs=False)
    return edit.clone(layer, [layer.input(0), weights, edit.constant(own[1] * step.scale + step.shift, np.float32)])


@rewrites(*_STEPS)
def fold_into_norm(edit: Editor, node: Node) -> Value | None:
    step = _affine(node)
    norm = step and edit.private_producer(step.source, *NORMS)
    if not step or not norm or len(norm.outputs) != 1 or not all(map(is_float32, norm.reads)):
        return None
    own = [value.constant for value in norm.reads[1:] if value.constant is not None]
    if len(own) != len(norm.reads) - 1 or (norm.op == "RMSNormalization" and step.shift.any()):
        return None
    shape = norm.output.dims[norm.attrs["axis"] :]
    gain, shift = own[0] * step.scale, (own[1] if len(own) > 1 else 0) * step.scale + step.shift
    gain, shift, _ = np.broadcast_arrays(gain, shift, own[0])
    if aligned(gain.shape, len(norm.output.dims)) != aligned(shape, len(norm.output.dims)):
        return None
    arrays = (gain, shift) if norm.op == "LayerNormalization" else (gain,)
    sizes = gain.shape[-len(shape) :]
    return edit.clone(norm, [norm.input(0), *(edit.constant(array.reshape(sizes), np.float32) for array in arrays)])


@rewrites(*_STEPS)
def fold_into_readers(edit: Editor, node: Node) -> Value | None:
    """Where only layers read x·s + t, their weights take s, and their biases take t.

    Padding and the gaps of a transposed convolution hold zeros and not t, so those layers read x + t/s.
    """
    layers = edit.readers(node.output)
    if edit.is_output(node.output) or not all(parameters(layer) for layer in layers):
        return None
    axes = {channel_axis(layer) for layer in layers}
    if len(axes) != 1 or (step := _chain(edit, node, axis := axes.pop())) is None:
        return None
    result, shift = step.source, step.shift
    reads_zeros = any(layer.op == "ConvTranspose" or (layer.op == "Conv" and is_padded(layer)) for layer in layers)
    if (np.abs(shift) > (0 if reads_zeros else _LARGEST_SHIFT)).any():
        if (step.scale == 1).all() or not (np.abs(shift) < _LARGEST * np.abs(step.scale)).all():
            return None
        ratio = _compact(shift / step.scale).reshape(-1, *[1] * (len(result.dims) - 1 - axis))
        result, shift = edit.add("Add", result, edit.constant(ratio, np.float32)), np.zeros_like(shift)
    for layer in layers:
        bias = edit.constant(_shifted_bias(layer, shift), np.float32) if shift.any() else layer.optional(2)
        weights = _scaled_weights(edit, layer, step.scale, of_inputs=True)
        edit.rewire(layer, [result, weights] if bias is None else [result, weights, bias])
    return result


def _affine(node: Node) -> Affine | None:
    if not is_float32(node.output) or not is_sized(node) or (operands := constant_operand(node)) is None:
        return None
    source, constant = operands[0], operands[1].astype(np.float64)
    if not covers([source.dims], node.output.dims) or not (np.abs(constant) < _LARGEST).all():
        return None
    if node.op == "Mul":
        return Affine(source, constant, np.zeros(()))
    if node.op == "Add":
        return Affine(source, np.ones(()), constant)
    sign = 1.0 if source is node.input(0) else -1.0
    return Affine(source, np.array(sign), -sign * constant)


def _chain(edit: Editor, last: Node, axis: int) -> Affine | None:
    """The steps along one axis that end in this node, as one."""
    total: Affine | None = None
    node: Node | None = last
    for _ in range(_LONGEST_CHAIN):
        if node is None or (step := _affine(node)) is None or (step := step.along(axis)) is None:
            break
        total = Affine(step.source, step.scale * total.scale, step.shift * total.scale + total.shift) if total else step
        node = edit.private_producer(step.source, *_STEPS)
    return total


def _compact(entries: np.ndarray) -> np.ndarray:
    return entries[:1] if (entries == entries[:1]).all() else entries


def _scaled_weights(edit: Editor, layer: Node, scale: np.ndarray, *, of_inputs: bool) -> Value:
    """The layer's weights with each input channel, or each output channel, scaled."""
    weights, scale = layer.input(1).constant, scale.astype(np.float32)
    assert weights is not None
    if (scale == 1).all():
        return layer.input(1)
    groups = layer.attrs.get("group", 1)
    grouped = weights.reshape(groups, weights.shape[0] // groups, weights.shape[1], -1)
    on_first_axis = of_inputs != (layer.op == "Conv")
    factors = scale.reshape((groups, -1, 1, 1) if on_first_axis else (groups, 1, -1, 1))
    return edit.constant((grouped * factors).reshape(weights.shape))


def _shifted_bias(layer: Node, shift: np.ndarray) -> np.ndarray:
    """The bias of a Linear or an unpadded Conv that accounts for a shift of its input channels."""
    own = parameters(layer)
    assert own is not None
    weights, bias = own
    if layer.op == "Linear":
        return bias + shift @ weights
    groups = layer.attrs["group"]
    sums = weights.reshape(groups, len(bias) // groups, weights.shape[1], -1).sum(-1, dtype=np.float64)
    return bias + (sums @ shift.reshape(groups, -1, 1)).ravel()
