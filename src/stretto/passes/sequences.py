"""Sequences whose items are known when the model is compiled, as exporters write for unbind, split and stack."""

from __future__ import annotations

from stretto.graph import Node, Value
from stretto.ops.sequences import drops_axis, split_lengths
from stretto.ops.unifier import content, integers
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import producer_of


@rewrites("SequenceAt")
def pick_item(edit: Editor, node: Node) -> Value | None:
    if not (position := integers(node.input(1))):
        return None
    if split := producer_of(node.input(0), "SplitToSequence"):
        return _piece(edit, split, position[0])
    items = _items(node.input(0))
    return items[position[0]] if -len(items) <= position[0] < len(items) else None


@rewrites("ConcatFromSequence")
def concat_items(edit: Editor, node: Node) -> Value | None:
    items, axis = _items(node.input(0)), node.attrs["axis"]
    if node.attrs["new_axis"]:
        items = [edit.add("Unsqueeze", item, edit.sizes([axis])) for item in items]
    return edit.add("Concat", *items, axis=axis) if items else None


def _items(sequence: Value) -> list[Value]:
    """Those of a sequence that is built by appending, and none of any other."""
    appended = []
    while (insert := producer_of(sequence, "SequenceInsert")) and not insert.optional(2):
        sequence = insert.input(0)
        appended.append(insert.input(1))
    start = producer_of(sequence, "SequenceConstruct", "SequenceEmpty")
    return start.reads + appended[::-1] if start else []


def _piece(edit: Editor, split: Node, index: int) -> Value | None:
    x, axis, parts = split.input(0), split.attrs["axis"], content(split.optional(1))
    if not x.is_sized or (split.optional(1) and parts is None):
        return None
    if parts is not None and parts.ndim:
        lengths = parts.tolist()
    elif isinstance(x.dims[axis], int) and min(integers(split.optional(1), [1]) or [0]) > 0:
        lengths = split_lengths(x.dims[axis], parts)
    else:
        return None
    if not -len(lengths) <= index < len(lengths):
        return None
    start = sum(lengths[:index])
    piece = edit.add("Slice", x, edit.sizes([start]), edit.sizes([start + lengths[index]]), edit.sizes([axis]))
    return edit.add("Squeeze", piece, edit.sizes([axis])) if drops_axis(split) else piece
