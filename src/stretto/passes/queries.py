"""Questions about values and nodes that several passes ask."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from stretto.graph import Node, Shape, Value, View
from stretto.ops import ELEMENTWISE
from stretto.ops.movement import view_of
from stretto.ops.registry import find
from stretto.ops.windows import window

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
NORMS = ("LayerNormalization", "RMSNormalization")
LAYERS = ("Conv", "ConvTranspose", "Linear")


def is_plain(node: Node) -> bool:
    """Whether the node computes just its operator, in the form that Stretto defines."""
    return find(node) is not None and node.epilogue is None


def is_op(node: Node, ops: Container[str]) -> bool:
    return node.op in ops and is_plain(node)


def producer_of(value: Value, *ops: str) -> Node | None:
    """The node that computes a value, if it is one of these operators."""
    return value.producer if value.producer is not None and is_op(value.producer, ops) else None


def view_through(steps: Sequence[Value], view: View) -> View | None:
    """Where a view of their source ends up after some view operators, given by their results, last first."""
    for result in reversed(steps):
        assert result.producer is not None
        if (moved := view_of(result.producer, view, result.producer.outputs.index(result))) is None:
            return None
        view = moved
    return view


def is_sized(node: Node) -> bool:
    return all(value.is_sized for value in (*node.reads, *node.outputs))


def is_float32(value: Value) -> bool:
    return value.is_sized and value.dtype == np.float32


def is_elementwise(node: Node) -> bool:
    return is_op(node, ELEMENTWISE) and node.op != "Identity" and is_sized(node)


def aligned(shape: Shape, rank: int) -> Shape:
    """The shape with the leading ones that broadcasting gives it."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def is_broadcast(shape: Shape, target: Shape) -> bool:
    """Whether broadcasting to ``target`` repeats elements."""
    return not covers([aligned(shape, len(target))], target)


def covers(shapes: Sequence[Shape], target: Shape) -> bool:
    """Whether these shapes, which all broadcast to ``target``, reach it by themselves.

    Open sizes that meet in a broadcast are guarded equal, however they are spelled.
    """
    if max(map(len, shapes), default=0) != len(target):
        return False
    axes = zip(target, *(aligned(shape, len(target)) for shape in shapes))
    return all(size == 1 or set(own) != {1} for size, *own in axes)


def constant_operand(node: Node) -> tuple[Value, np.ndarray] | None:
    """The other input and the constant of a commutative node with one constant."""
    for other, candidate in (node.reads, node.reads[::-1]):
        if candidate.constant is not None and other.constant is None:
            return other, candidate.constant
    return None


def reduced_axes(node: Node) -> list[int] | None:
    """The axes of a reduction in ascending order, if they are spelled out."""
    axes = node.optional(1)
    if axes is None or axes.constant is None or not axes.constant.size or not is_sized(node):
        return None
    return sorted(int(axis) % len(node.input(0).dims) for axis in axes.constant.flat)


def parameters(layer: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights and the bias, zeros if it has none, of a float32 layer in which both are constant."""
    if not is_op(layer, LAYERS) or not is_float32(layer.output) or not is_sized(layer):
        return None
    weights, bias = layer.input(1).constant, layer.optional(2)
    channels = layer.output.dims[channel_axis(layer)]
    if weights is None or not weights.size or not isinstance(channels, int):
        return None
    if bias is None:
        return weights, np.zeros(channels, np.float32)
    return None if bias.constant is None else (weights, bias.constant)


def channel_axis(layer: Node) -> int:
    return len(layer.output.dims) - 1 if layer.op == "Linear" else 1


def pads_of(node: Node) -> Shape:
    """The padding before each spatial axis, and then that after each."""
    geometry = window(node)
    return (*geometry.pads_begin, *geometry.pads_end)


def is_padded(conv: Node) -> bool:
    return any(pad != 0 for pad in pads_of(conv))
