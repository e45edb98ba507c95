"""Bringing nodes of older operator sets into the newest form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from stretto.errors import ModelError
from stretto.graph import Node, Value
from stretto.ops.registry import OPERATORS, describe
from stretto.ops.schemas import defaults, schema_of

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# Before operator set 7, these could align their second input with any axis of the first.
_ALIGNING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", "PRelu")

# The operator set from which these attributes are inputs, in this order from input 1.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{op: (13 if op == "ReduceSum" else 18, ("axes",)) for _, op in OPERATORS if op.startswith("Reduce")},
}


def needs_inference(op: str, opset: int) -> bool:
    """Whether the best upgrade depends on the type or rank of an input."""
    if opset < 7 and op in (*_ALIGNING, "Tile"):
        return True
    return op == "CastLike" or (op in _SOFTMAXES and opset < 13) or (op in ("Clip", "Pad") and opset < 11)


class Upgrader:
    """Rewrites the nodes of one model. ``fresh`` makes a value name unique; ``read`` holds the names in use."""

    def __init__(self, opset: int, fresh: Callable[[str], str], read: set[str]) -> None:
        self._opset, self._fresh, self._read = opset, fresh, read

    def upgrade(self, node: Node) -> list[Node]:
        """The nodes that replace a standard one. Those that Stretto does not define keep their operator set."""
        since, names = _BECAME_INPUTS.get(node.op, (0, ()))
        self._modernize_attributes(node)
        if self._opset < since and len(node.inputs) == 1:
            node.inputs[1:] = [self._parameter(node, name) for name in names]
        nodes = self._rewrite(node)
        for new in nodes:
            while new.inputs and new.inputs[-1] is None:
                new.inputs.pop()
            is_training = new.op == "BatchNormalization" and (len(new.outputs) > 1 or new.attrs.get("training_mode"))
            if ("", new.op) in OPERATORS and not is_training and (schema := schema_of(new.op)):
                new.attrs = {**defaults(new.op), **{k: v for k, v in new.attrs.items() if k in schema.attributes}}
            else:
                new.opset = self._opset
        return nodes

    def _modernize_attributes(self, node: Node) -> None:
        attrs = node.attrs
        match node.op:
            case "Cast" if isinstance(attrs["to"], str):
                if attrs["to"].upper() not in TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
                    raise ModelError(f"{describe(node)} casts to the unknown type {attrs['to']!r}")
                attrs["to"] = TensorProto.DataType.Value(attrs["to"].upper())
            case "Concat":
                attrs.setdefault("axis", 1)
            case "GridSample" if "mode" in attrs:
                attrs["mode"] = attrs["mode"].removeprefix("bi")
            case "Pad" if "paddings" in attrs:
                attrs["pads"] = attrs.pop("paddings")
            case "RoiAlign" if self._opset < 16:
                attrs["coordinate_transformation_mode"] = "output_half_pixel"
            case "Selu":
                node.attrs = {**defaults("Selu", "", self._opset), **attrs}
            case "Upsample" if self._opset < 7:
                attrs["scales"] = (1, 1, attrs["height_scale"], attrs["width_scale"])

    def _rewrite(self, node: Node) -> list[Node]:
        match node.op:
            case op if op in _ALIGNING and self._opset < 7:
                return self._aligned(node)
            case "Tile" if self._opset < 6:
                return self._tile_along_axis(node)
            case "Split" if self._opset < 2 and node.optional(1):
                cast = self._step(node, "Cast", [node.input(1)], to=TensorProto.INT64)
                node.inputs[1] = cast.output
                return [cast, node]
            case op if op in _SOFTMAXES and self._opset < 13:
                return self._flattening_softmax(node)
            case "Upsample" | "Resize" if node.op == "Upsample" or self._opset < 11:
                return self._early_resize(node)
            case "Resize":
                has_sizes = not _is_empty(node.optional(3))
                node.inputs[1:] = [None if _is_empty(value) else value for value in node.inputs[1:]]
                if has_sizes:
                    node.inputs[2] = None
            case "Dropout" if (mode := node.optional(2)) is None or (mode.constant is not None and not mode.constant):
                return self._idle_dropout(node)
            case "GroupNormalization" if self._opset < 21:
                return self._scaled_by_group(node)
            case "CastLike" if (dtype := node.input(1).dtype) is not None:
                node.op, node.inputs = "Cast", node.inputs[:1]
                node.attrs["to"] = helper.np_dtype_to_tensor_dtype(dtype)
            case "Scatter":
                node.op = "ScatterElements"
            case "Split" if _is_empty(node.optional(1)):
                node.inputs[1:], node.attrs["num_outputs"] = [], len(node.outputs)
        return [node]

    def _parameter(self, node: Node, name: str) -> Value | None:
        if (value := node.attrs.pop(name, None)) is None:
            return None
        if name in ("min", "max", "value"):
            with np.errstate(over="ignore"):
                return self._constant(node, name, np.array(value, node.input(0).dtype or np.float32))
        return self._constant(node, name, np.array(value, np.float32 if name == "scales" else np.int64, ndmin=1))

    def _constant(self, node: Node, role: str, array: np.ndarray) -> Value:
        return Value(self._fresh(f"{node.name}/{role}"), array.dtype, array.shape, array)

    def _step(self, node: Node, op: str, inputs: list[Value | None], output: Value | None = None, **attrs: Any) -> Node:
        name = self._fresh(f"{node.name}/{op}")
        return Node(op, inputs, [output or Value(name)], attrs, name, origins=node.origins)

    def _reshaped(self, node: Node, reshape: Node) -> list[Node]:
        """Apply a node to its reshaped input, and restore the shape."""
        result, shape = node.output, self._step(node, "Shape", [node.input(0)])
        node.inputs[0], node.outputs = reshape.output, [Value(self._fresh(f"{node.name}/flat"), producer=node)]
        return [shape, reshape, node, self._step(node, "Reshape", [node.output, shape.output], result, allowzero=1)]

    def _aligned(self, node: Node) -> list[Node]:
        """Trailing axes of size 1 bring the second input to its place. PRelu had a slope for each channel."""
        if (
            axis := 1 if node.op == "PRelu" else node.attrs.get("axis") if node.attrs.get("broadcast") else None
        ) is None:
            return [node]
        rank, own = self._rank(node, 0), self._rank(node, 1)
        if (trailing := rank - axis % max(rank, 1) - own) <= 0 or (node.op == "PRelu" and own != 1):
            return [node]
        axes = self._constant(node, "axes", np.arange(own, own + trailing))
        widened = self._step(node, "Unsqueeze", [node.input(1), axes])
        node.inputs[1] = widened.output
        return [widened, node]

    def _tile_along_axis(self, node: Node) -> list[Node]:
        rank = self._rank(node, 0)
        count, axis = (self._step(node, "Cast", [value], to=TensorProto.INT64) for value in node.inputs[1:])
        rows = self._constant(node, "rows", np.eye(rank, dtype=bool))
        chosen = self._step(node, "Gather", [rows, axis.output])
        spread = self._step(node, "Where", [chosen.output, count.output, self._constant(node, "once", np.array(1))])
        repeats = self._step(node, "Reshape", [spread.output, self._constant(node, "rank", np.array([rank]))])
        node.inputs[1:] = [repeats.output]
        return [count, axis, chosen, spread, repeats, node]

    def _rank(self, node: Node, index: int) -> int:
        if (shape := node.input(index).shape) is None:
            raise ModelError(
                f"in opset {self._opset}, {describe(node)} needs inputs of known rank; declare their shapes"
            )
        return len(shape)

    def _flattening_softmax(self, node: Node) -> list[Node]:
        axis, shape = node.attrs.get("axis", 1), node.input(0).shape
        node.attrs["axis"] = -1
        if axis == -1 or (shape is not None and axis == len(shape) - 1):
            return [node]
        return self._reshaped(node, self._step(node, "Flatten", [node.input(0)], axis=axis))

    def _scaled_by_group(self, node: Node) -> list[Node]:
        groups = self._constant(node, "groups", np.array([0, node.attrs["num_groups"], -1], np.int64))
        node.op = "InstanceNormalization"
        return self._reshaped(node, self._step(node, "Reshape", [node.input(0), groups]))

    def _early_resize(self, node: Node) -> list[Node]:
        """Nearest neighbours were rounded down along axes that grow, and up along those that shrink."""
        x, scales = node.inputs
        mode = "nearest" if node.attrs.get("mode", "nearest") == "nearest" else "linear"
        node.op, node.inputs = "Resize", [x, None, scales]
        node.attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        if mode != "nearest" or (factors := node.input(2).constant) is None or factors.min() >= 1:
            return [node]
        if factors.max() <= 1:
            node.attrs["nearest_mode"] = "ceil"
            return [node]
        down, up = (self._constant(node, "scales", bound(factors, 1)) for bound in (np.minimum, np.maximum))
        shrink = self._step(node, "Resize", [x, None, down], None, **node.attrs | {"nearest_mode": "ceil"})
        node.inputs = [shrink.output, None, up]
        return [shrink, node]

    def _idle_dropout(self, node: Node) -> list[Node]:
        x, masks = node.input(0), [mask for mask in node.outputs[1:] if mask.name in self._read]
        node.op, node.inputs, node.outputs = "Identity", [x], node.outputs[:1]
        if not masks:
            return [node]
        shape = self._step(node, "Shape", [x])
        ones = np.ones(1, bool if self._opset >= 10 else x.dtype or np.float32)
        return [node, shape, self._step(node, "ConstantOfShape", [shape.output], masks[0], value=ones)]


def _is_empty(value: Value | None) -> bool:
    return value is None or (value.shape is not None and 0 in value.shape)
