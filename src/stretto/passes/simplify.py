"""Nodes that do nothing, and data movement that can be shortened."""

from __future__ import annotations

import numpy as np

from stretto.graph import Node, Value, View
from stretto.ops.movement import view_of
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import RESHAPES, constant_operand, covers, is_elementwise, is_op, is_sized, producer_of

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}


@rewrites("Identity")
def drop_identity(edit: Editor, node: Node) -> Value | None:
    """An Identity stays only to give an input, or another output, a second name."""
    source = node.input(0)
    has_own_name = edit.is_output(source) or source.producer is None
    return None if edit.is_output(node.output) and has_own_name else source


@rewrites("StopGradient")
def drop_stop_gradient(edit: Editor, node: Node) -> Value:
    return node.input(0)


@rewrites("Dropout")
def drop_dropout(edit: Editor, node: Node) -> list[Value] | None:
    mode = node.optional(2)
    if mode is not None and (mode.constant is None or mode.constant.any()):
        return None
    if any(map(edit.is_used, node.outputs[1:])):
        return None
    return [node.input(0), *node.outputs[1:]]


@rewrites("Cast")
def drop_cast(edit: Editor, node: Node) -> Value | None:
    source = node.input(0)
    return source if source.dtype is not None and source.dtype == node.output.dtype else None


@rewrites(*_NEUTRAL)
def drop_neutral_operand(edit: Editor, node: Node) -> Value | None:
    """x + 0, x · 1 and their like at most broadcast x."""
    if not is_sized(node) or (operands := constant_operand(node)) is None:
        return None
    x, constant = operands
    if node.op in ("Sub", "Div") and x is not node.input(0):
        return None
    return edit.expand(x, node.output.dims) if (constant == _NEUTRAL[node.op]).all() else None


@rewrites(*RESHAPES, "Expand", "Tile", "Concat")
def drop_same_shape(edit: Editor, node: Node) -> Value | None:
    return node.input(0) if is_sized(node) and node.input(0).dims == node.output.dims else None


@rewrites("Concat")
def drop_empty_parts(edit: Editor, node: Node) -> Value | None:
    if not is_sized(node):
        return None
    parts = [part for part in node.reads if part.dims[node.attrs["axis"]] != 0]
    return parts[0] if len(parts) == 1 else edit.clone(node, parts) if 1 < len(parts) < len(node.reads) else None


@rewrites("Slice", "Transpose")
def drop_same_view(edit: Editor, node: Node) -> Value | None:
    if not is_sized(node) or node.input(0).dims != node.output.dims:
        return None
    whole = View.dense(node.output.dims)
    view = view_of(node, whole)
    return node.input(0) if view is not None and view.same_addresses(whole) else None


@rewrites("Gather")
def drop_gather_of_everything(edit: Editor, node: Node) -> Value | None:
    """Gathering indices 0, 1, … n - 1 from an axis of size n only reshapes."""
    indices = node.input(1).constant
    if indices is None or not is_sized(node) or node.input(0).dims[node.attrs["axis"]] != indices.size:
        return None
    in_order = np.array_equal(indices.ravel(), np.arange(indices.size))
    return edit.reshape(node.input(0), node.output.dims) if in_order else None


@rewrites(*RESHAPES)
def merge_reshapes(edit: Editor, node: Node) -> Value | None:
    first = producer_of(node.input(0), *RESHAPES)
    return edit.reshape(first.input(0), node.output.dims) if first and is_sized(first) and is_sized(node) else None


@rewrites("Transpose")
def merge_transposes(edit: Editor, node: Node) -> Value | None:
    first = producer_of(node.input(0), "Transpose")
    if first is None or not is_sized(first):
        return None
    return edit.add("Transpose", first.input(0), perm=tuple(first.attrs["perm"][axis] for axis in node.attrs["perm"]))


def postpone_expand(edit: Editor, node: Node) -> Value | None:
    """An elementwise node broadcasts by itself: f(expand(x), y) is f(x, y), expanded if that is smaller."""
    if not is_elementwise(node) or node.op == "PRelu":
        return None
    for value in node.reads:
        if (expand := producer_of(value, "Expand")) is None or not is_sized(expand):
            continue
        inputs = [expand.input(0) if other is value else other for other in node.inputs]
        if edit.is_private(value) or covers([v.dims for v in inputs if v is not None], node.output.dims):
            return edit.expand(edit.clone(node, inputs), node.output.dims)
    return None


@rewrites("Concat")
def extend_concat(edit: Editor, node: Node) -> Value | None:
    """Where another Concat joins all but the last of the same parts, extend that: each part then has one home."""
    *head, last = node.reads
    for other in edit.readers(head[-1]) if len(head) > 1 else ():
        if is_op(other, ("Concat",)) and other.attrs == node.attrs and _joined(other) == head:
            return edit.clone(node, [other.output, last])
    return None


def _joined(concat: Node) -> list[Value]:
    """Its parts, with those of the Concats that it extends."""
    later: list[Value] = []
    while (inner := producer_of(concat.input(0), "Concat")) and inner.attrs == concat.attrs:
        later, concat = concat.reads[1:] + later, inner
    return concat.reads + later
