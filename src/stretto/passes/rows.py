"""Only the rows that are needed: a Gather or a Slice moves up through layers that treat rows separately."""

from __future__ import annotations

from dataclasses import dataclass

from stretto.graph import Dim, Node, Shape, Value, View
from stretto.graph.dims import product
from stretto.ops.unifier import integers
from stretto.passes.attention import with_pitch
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import NORMS, RESHAPES, is_elementwise, is_plain, is_sized


@dataclass(frozen=True)
class _Rows:
    """The ``count`` of ``size`` indices that a node keeps along one axis."""

    node: Node
    axis: int
    size: Dim
    count: Dim

    def shape(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], self.count, *shape[axis + 1 :])

    def of(self, edit: Editor, value: Value, axis: int) -> Value:
        """The same rows along an axis of another value. Branches that meet share one selection."""
        for reader in edit.readers(value):
            if reader.op == self.node.op and (rows := _rows(reader)) and rows.axis == axis and rows._equals(self):
                return edit.reshape(reader.output, self.shape(value.dims, axis))
        if self.node.op == "Slice":
            return edit.clone(self.node, [value, *self.node.inputs[1:3], edit.sizes([axis]), *self.node.inputs[4:]])
        return edit.clone(self.node, [value, edit.sizes(integers(self.node.input(1)) or ())], attrs={"axis": axis})

    def _equals(self, other: _Rows) -> bool:
        if self.node.op == "Slice":
            return all(self.node.optional(index) is other.node.optional(index) for index in (1, 2, 4))
        return integers(self.node.input(1)) == integers(other.node.input(1))


@rewrites("Gather", "Slice")
def select_rows_earlier(edit: Editor, node: Node) -> Value | None:
    layer, rows = node.input(0).producer, _rows(node)
    if rows is None or layer is None or not edit.is_private(node.input(0)):
        return None
    if len(layer.outputs) != 1 or not is_plain(layer) or not is_sized(layer):
        return None
    result: Value | None
    if is_elementwise(layer) or (layer.op in NORMS and rows.axis < layer.attrs["axis"] % len(layer.output.dims)):
        result = _through_broadcast(edit, layer, rows)
    elif layer.op == "Linear" and rows.axis < len(layer.output.dims) - 1:
        result = edit.clone(layer, [rows.of(edit, layer.input(0), rows.axis), *layer.inputs[1:]])
    elif layer.op == "Transpose":
        result = edit.clone(layer, [rows.of(edit, layer.input(0), layer.attrs["perm"][rows.axis])])
    elif layer.op in RESHAPES:
        result = _through_reshape(edit, layer, rows)
    elif layer.op == "FusedAttention" and rows.axis == (1 if layer.attrs["heads_last"] else 2):
        result = _through_attention(edit, layer, rows)
    else:
        return None
    return result and edit.reshape(result, node.output.dims)


def _rows(node: Node) -> _Rows | None:
    """What a Gather of constant indices, or a Slice along one axis, keeps, if that is less than everything."""
    if not is_sized(node):
        return None
    shape = node.input(0).dims
    count: Dim
    if node.op == "Gather":
        if (indices := node.input(1).constant) is None:
            return None
        axis, count = node.attrs["axis"] % len(shape), indices.size
    else:
        axes = node.optional(3)
        if node.input(1).shape != (1,) or (axes is not None and axes.constant is None):
            return None
        axis = 0 if axes is None or axes.constant is None else int(axes.constant.item()) % len(shape)
        count = node.output.dims[axis]
    size = shape[axis]
    is_fewer = count < size if isinstance(count, int) and isinstance(size, int) else node.op == "Slice" or count == 1
    return _Rows(node, axis, size, count) if is_fewer and size not in (1, count) else None


def _broadcast_axis(value: Value, rank: int, axis: int) -> int | None:
    """The value's axis that lines up with one of a result of this rank, unless the value is repeated along it."""
    own = axis - (rank - len(value.dims))
    return own if own >= 0 and value.dims[own] != 1 else None


def _through_broadcast(edit: Editor, layer: Node, rows: _Rows) -> Value:
    axes = {v: own for v in layer.reads if (own := _broadcast_axis(v, len(layer.output.dims), rows.axis)) is not None}
    selected: dict[Value | None, Value] = {value: rows.of(edit, value, axis) for value, axis in axes.items()}
    return edit.clone(layer, [selected.get(value, value) for value in layer.inputs])


def _through_reshape(edit: Editor, layer: Node, rows: _Rows) -> Value | None:
    source, shape = layer.input(0), layer.output.dims
    axis = _axis_with(source.dims, rows.size, product(shape[rows.axis + 1 :]))
    return None if axis is None else edit.reshape(rows.of(edit, source, axis), rows.shape(shape, rows.axis))


def _through_attention(edit: Editor, layer: Node, rows: _Rows) -> Value | None:
    """Each query has its own row of the result and of the masks, but needs all keys and values."""
    view, *others = layer.attrs["views"]
    queries, pitch = layer.input(0), view.strides[2]
    axis = _axis_with(queries.dims, rows.size, pitch)
    first = with_pitch(view.slice(2, 0, 1), rows.size * pitch, rows.count * pitch, pitch)
    if axis is None or first is None:
        return None
    inputs = [rows.of(edit, queries, axis), *layer.inputs[1:]]
    for index, mask in enumerate(layer.inputs[3:], 3):
        if mask is not None and (mask_axis := _broadcast_axis(mask, 4, 2)) is not None:
            inputs[index] = rows.of(edit, mask, mask_axis)
    views = (first.slice(2, 0, rows.count), *others)
    return edit.clone(layer, inputs, attrs=layer.attrs | {"views": views})


def _axis_with(shape: Shape, size: Dim, stride: Dim) -> int | None:
    """The axis that has this size and, in row-major order, this stride."""
    axes = list(zip(shape, View.dense(shape).strides))
    return axes.index((size, stride)) if (size, stride) in axes else None
