"""Scaled dot-product attention as one node, which reads its operands where they were produced."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stretto.graph import Dim, Node, Shape, Value, View
from stretto.graph.dims import exact_quotient, is_nonnegative
from stretto.ops.movement import is_view
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, rewrites
from stretto.passes.patterns import Pattern, call, match
from stretto.passes.queries import RESHAPES, is_plain, is_sized, parameters, producer_of, view_through
from stretto.passes.scores import scores_of, unscaled

_LONGEST_TRACE = 12
_HEADS_LAST = (0, 2, 1, 3)

logits, values = Pattern(), Pattern()
softmax = call("Softmax", logits)
nan_guard = call("Where", call("IsNaN", softmax), 0, softmax)


@dataclass(frozen=True)
class _Operand:
    """A tensor that equals ``scale`` times a view of ``source``."""

    source: Value
    view: View
    scale: float = 1.0


@rewrites("MatMul")
def fuse_attention(edit: Editor, node: Node) -> Value | None:
    """softmax(scoring(scale · q·kᵀ, masks)) · v, with up to two leading axes, and the scale on any of q, k and q·kᵀ."""
    found = match(edit, node, call("MatMul", softmax, values), call("MatMul", nan_guard, values))
    if found is None or len(found[values].dims) < 2 or node.output.dims[:-1] != found[softmax].dims[:-1]:
        return None
    result = _fuse(edit, found[softmax], found[values], zero_masked_rows=nan_guard in found)
    return result and edit.reshape(result, node.output.dims)


@rewrites("Softmax")
def fuse_attention_weights(edit: Editor, node: Node) -> Value | None:
    """Where the weights themselves are needed, attention ends with them."""
    result = _fuse(edit, node.output, None, zero_masked_rows=False)
    return result and edit.reshape(result, node.output.dims)


def _fuse(edit: Editor, weights: Value, v: Value | None, zero_masked_rows: bool) -> Value | None:
    normalizer = weights.producer
    assert normalizer is not None
    if (scores := scores_of(normalizer.input(0))) is None or normalizer.attrs["axis"] not in (
        -1,
        len(weights.dims) - 1,
    ):
        return None
    if not all(isinstance(value.dims[-1], int) for value in (scores.dot.input(0), v) if value):
        return None  # The routine has the depths compiled in.

    def operand(value: Value, rank: int, **options: bool) -> _Operand:
        return _trace(edit, scores.by_head(edit, value) if rank == 3 else value, scores.leading, **options)

    scale, scoring, masks = scores.scale_and_formula()
    q = operand(scores.dot.input(0), len(scores.dot.output.dims), takes_scale=True)
    k = operand(scores.dot.input(1), len(scores.dot.output.dims), takes_scale=True, transposed=True)
    operands = [q, k] if v is None else [q, k, operand(v, len(weights.dims))]
    is_merged = 3 in (len(scores.dot.output.dims), *(len(step.output.dims) for step in scores.steps))
    return edit.add(
        "FusedAttention",
        *(q.source, k.source, v and operands[2].source),
        *(scores.by_head(edit, mask) if is_merged else mask for mask in masks),
        domain=FUSED,
        views=tuple(operand.view for operand in operands),
        scale=scale * q.scale * k.scale,
        scoring=scoring,
        heads_last=False,
        zero_masked_rows=zero_masked_rows,
    )


@rewrites("FusedAttention")
def share_repeated_heads(edit: Editor, node: Node) -> Value | None:
    """Where each head of keys and values is repeated for a group of queries, the group reads the original."""
    q, *views = node.attrs["views"]
    originals = [_unrepeated(node.input(1 + index), view) for index, view in enumerate(views)]
    sources = [source for source in originals if source]
    if len(sources) < len(views) or len({source.dims[1] for source in sources}) > 1:
        return None
    inputs = list(node.inputs)
    for index, source in enumerate(sources):
        leading = source.dims[:2]
        operand = _trace(edit, edit.reshape(source, (*leading, *source.dims[3:])), leading)
        inputs[1 + index], views[index] = operand.source, operand.view
    return edit.clone(node, inputs, attrs=node.attrs | {"views": (q, *views)})


def _unrepeated(value: Value, view: View) -> Value | None:
    """The tensor [batch, head, 1, position, depth] whose repetition along axis 2 the view shows."""
    node = producer_of(value, "Expand", "Tile")
    if node is None or not is_sized(node) or len(shape := value.dims) != 5 or not isinstance(shape[2], int):
        return None
    merged = View.dense((shape[0], shape[1] * shape[2], *shape[3:]))
    is_repeat = node.input(0).dims == (*shape[:2], 1, *shape[3:])
    return node.input(0) if is_repeat and view.shape == merged.shape and view.same_addresses(merged) else None


@rewrites("Transpose")
def absorb_head_transpose(edit: Editor, node: Node) -> Value | None:
    """Attention writes its heads last where that makes the following Transpose a mere Reshape."""
    reshape = edit.private_producer(node.input(0), *RESHAPES)
    attention = edit.private_producer((reshape or node).input(0), "FusedAttention")
    if attention is None or attention.attrs["heads_last"] or not is_sized(node):
        return None
    steps = [node.output, node.input(0)] if reshape else [node.output]
    view = view_through(steps, View.dense(attention.output.dims, _HEADS_LAST))
    if view is None or not view.same_addresses(View.dense(view.shape)):
        return None
    result = edit.clone(attention, attention.inputs, attrs=attention.attrs | {"heads_last": True})
    return edit.reshape(result, node.output.dims)


@rewrites("FusedAttention")
def merge_projections(edit: Editor, node: Node) -> Value | None:
    """Linears that read one input and feed only this attention become one Linear."""
    siblings: dict[Value, dict[Node, None]] = {}
    operands = node.reads[: len(node.attrs["views"])]
    for value in operands:
        if (linear := edit.private_producer(value, "Linear")) and value not in node.inputs[3:]:
            siblings.setdefault(linear.input(0), {})[linear] = None
    linears = next((list(group) for group in siblings.values() if len(group) > 1), [])
    owns = [own for linear in linears if (own := parameters(linear))]
    if not linears or len(owns) < len(linears):
        return None
    widths = [len(bias) for _, bias in owns]
    views = list(node.attrs["views"])
    places = {i: linears.index(value.producer) for i, value in enumerate(operands) if value.producer in linears}
    for operand, part in places.items():
        views[operand] = with_pitch(views[operand], widths[part], sum(widths), widths[part], sum(widths[:part]))
        if views[operand] is None or views[operand].strides[-1] != 1:
            return None
    weights, bias = (edit.constant(np.concatenate(arrays, axis=-1)) for arrays in zip(*owns))
    merged = edit.clone(linears[0], [linears[0].input(0), weights, bias])
    assert merged.producer is not None
    merged.producer.origins = tuple(origin for linear in linears for origin in linear.origins)
    for linear in linears:
        linear.origins = ()
    inputs = [merged if index in places else value for index, value in enumerate(node.inputs)]
    return edit.clone(node, inputs, attrs=node.attrs | {"views": tuple(views)})


def with_pitch(view: View, old: Dim, new: Dim, width: Dim, shift: Dim = 0) -> View | None:
    """The view once the rows of its storage lie ``new`` apart instead of ``old``, and start ``shift`` later.

    Each axis must step over whole rows or stay within the first ``width`` elements of one.
    """
    strides, reach = [], view.offset
    for size, stride in zip(view.shape, view.strides):
        rows = exact_quotient(stride, old)
        strides.append(stride if rows is None or size == 1 else rows * new)
        reach = reach + (size - 1) * stride if rows is None else reach
    return View(view.shape, tuple(strides), view.offset + shift) if is_nonnegative(width - 1 - reach) else None


def _trace(edit: Editor, value: Value, leading: Shape, takes_scale: bool = False, transposed: bool = False) -> _Operand:
    """A matrix operand as a 4-D view with dense rows, over the earliest value that allows one."""

    def matrices(view: View) -> View:
        view = view.broadcast((*leading, *view.shape[-2:]))
        view = view.transpose((0, 1, 3, 2)) if transposed else view
        return View(view.shape, (*view.strides[:3], 1), view.offset) if view.shape[3] == 1 else view

    best: _Operand | None = None
    steps: list[Value] = []
    source, scale = value, 1.0
    for _ in range(_LONGEST_TRACE):
        view = view_through(steps, View.dense(source.dims))
        if view and (view := matrices(view)).strides[3] == 1 and all(map(is_nonnegative, view.strides)):
            best = _Operand(source, view, scale)
        if takes_scale and (scaled := unscaled(source)):
            source, scale = scaled[0], scale * scaled[1]
        elif (node := source.producer) and is_plain(node) and is_view(node) and is_sized(node):
            steps.append(source)
            source = node.input(0)
        else:
            break
    if best is None:
        view = matrices(View.dense(value.dims))
        best = _Operand(edit.add("Strided", value, domain=FUSED, view=view), View.dense(view.shape))
    return best
