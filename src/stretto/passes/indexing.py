"""Operators about positions, restated as views and elementwise formulas, or turned to suit their routines."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from stretto.graph import Dim, Node, Value, View
from stretto.ops.reduction import reduced_axes
from stretto.ops.registry import FUSED
from stretto.ops.unifier import content
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import RESHAPES, is_sized, producer_of

# What finishes a reduction that has been applied to some of its axes.
_REST_OF = {
    **{f"Reduce{name}": f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L2", "LogSumExp")},
    **dict.fromkeys(("ReduceL1", "ReduceSumSquare"), "ReduceSum"),
}


def _is_numeric(node: Node) -> bool:
    return is_sized(node) and np.dtype(node.output.dtype).kind in "fiub"


def _positions(edit: Editor, size: Dim, trailing: int = 0) -> Value:
    """The numbers up to ``size``, along an axis that so many others follow."""
    numbers = edit.add("Range", *(edit.sizes(np.array(bound, object)) for bound in (0, size, 1)))
    return edit.reshape(numbers, (size, *[1] * trailing))


@rewrites("ConstantOfShape")
def lower_fill(edit: Editor, node: Node) -> Value | None:
    if not _is_numeric(node):
        return None
    return edit.expand(edit.constant(np.reshape(node.attrs.get("value", 0), ()), node.output.dtype), node.output.dims)


@rewrites(*RESHAPES, "Transpose", "Slice", "Resize")
def refill(edit: Editor, node: Node) -> Value | None:
    """Where all elements are one number, as in a default mask, moving them about changes only the shape."""
    fill, attrs = producer_of(node.input(0), "Expand"), node.attrs
    if not fill or (number := fill.input(0).constant) is None or number.size != 1 or not _is_numeric(node):
        return None
    if node.op == "Resize" and (attrs["mode"] != "nearest" or "crop" in attrs["coordinate_transformation_mode"]):
        return None
    return edit.expand(edit.constant(number.reshape(())), node.output.dims)


@rewrites("Tile")
def lower_tile(edit: Editor, node: Node) -> Value | None:
    """Each axis gets one before it, along which nothing moves."""
    if not _is_numeric(node) or (repeats := content(node.input(1))) is None:
        return None
    x = node.input(0)
    shape = tuple(size for pair in zip(repeats.ravel().tolist(), x.dims) for size in pair)
    strides = tuple(step for stride in View.dense(x.dims).strides for step in (0, stride))
    return edit.reshape(edit.add("Strided", x, domain=FUSED, view=View(shape, strides)), node.output.dims)


@rewrites("Trilu")
def lower_triangle(edit: Editor, node: Node) -> Value | None:
    if not _is_numeric(node) or len(node.output.dims) < 2:
        return None
    x, given, (rows, columns) = node.input(0), node.optional(1), node.output.dims[-2:]
    diagonal = edit.reshape(given, ()) if given else edit.constant(0, np.int64)
    offsets = edit.add("Sub", _positions(edit, columns), _positions(edit, rows, trailing=1))
    is_kept = edit.add("GreaterOrEqual" if node.attrs["upper"] else "LessOrEqual", offsets, diagonal)
    return edit.add("Where", is_kept, x, edit.constant(0, x.dtype))


@rewrites("OneHot")
def lower_one_hot(edit: Editor, node: Node) -> Value | None:
    if not _is_numeric(node):
        return None
    (indices, _, values), shape = node.reads, node.output.dims
    axis = node.attrs["axis"] % len(shape)
    places = edit.reshape(edit.add("Cast", indices, to=TensorProto.INT64), (*shape[:axis], 1, *shape[axis + 1 :]))
    from_end = edit.add("Add", places, edit.sizes([shape[axis]]))
    places = edit.add("Where", edit.add("Less", places, edit.constant(0, np.int64)), from_end, places)
    is_on = edit.add("Equal", places, _positions(edit, shape[axis], len(shape) - 1 - axis))
    off, on = (edit.add("Gather", edit.reshape(values, (2,)), edit.constant(n, np.int64)) for n in (0, 1))
    return edit.add("Where", is_on, on, off)


@rewrites("TopK")
def turn_top_k(edit: Editor, node: Node) -> list[Value] | None:
    """Its routines want the last axis."""
    if not _is_numeric(node) or (axis := node.attrs["axis"] % (rank := len(node.output.dims))) == rank - 1:
        return None
    order = tuple({axis: rank - 1, rank - 1: axis}.get(a, a) for a in range(rank))
    turned = edit.add("Transpose", node.input(0), perm=order)
    results = edit.add_several(len(node.outputs), "TopK", turned, node.input(1), largest=node.attrs["largest"])
    return [edit.add("Transpose", result, perm=order) for result in results]


@rewrites(*_REST_OF)
def split_reduction(edit: Editor, node: Node) -> Value | None:
    """Axes that are not neighbours are reduced one run at a time, from the last."""
    x = node.input(0)
    if not _is_numeric(node) or not (axes := reduced_axes(node, len(x.dims))):
        return None
    kept = [axis for axis, size in enumerate(x.dims[: axes[-1]]) if axis not in axes and size != 1]
    first = [axis for axis in axes if kept and axis < kept[-1] and x.dims[axis] != 1]
    is_exact = x.dtype in (np.float32, np.float64) or node.op in ("ReduceMax", "ReduceMin")
    if not first or not (is_exact or (np.dtype(x.dtype).kind in "iu" and _REST_OF[node.op] == "ReduceSum")):
        return None
    partly = edit.add(node.op, x, edit.sizes([axis for axis in axes if axis not in first]), keepdims=1)
    return edit.reshape(edit.add(_REST_OF[node.op], partly, edit.sizes(first), keepdims=1), node.output.dims)


LOWERINGS = (lower_fill, refill, lower_tile, lower_triangle, lower_one_hot, turn_top_k)
