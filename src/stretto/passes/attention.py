"""Scaled dot-product attention as one node, which reads its operands where they were produced."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stretto.graph import Dim, Node, Shape, Value, View
from stretto.graph.dims import exact_quotient, is_nonnegative
from stretto.ops.movement import is_view, view_of
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, rewrites
from stretto.passes.patterns import Pattern, call, match, scalar
from stretto.passes.queries import RESHAPES, aligned, covers, is_float32, is_plain, is_sized, parameters, producer_of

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
    """softmax(scale · q·kᵀ + mask) · v, with up to two leading axes, and with the scale on any of q, k and q·kᵀ."""
    found = match(edit, node, call("MatMul", softmax, values), call("MatMul", nan_guard, values))
    if found is None or not is_float32(node.output) or not 2 <= (rank := len(found[logits].dims)) <= 4:
        return None
    normalizer, shape = found[softmax].producer, found[logits].dims
    if normalizer is None or normalizer.attrs["axis"] % rank != rank - 1 or node.output.dims[:-1] != shape[:-1]:
        return None
    for scores, mask in _with_and_without_mask(found[logits]):
        scale = 1.0
        while scaled := _unscaled(scores):
            scores, scale = scaled[0], scale * scaled[1]
        dot = producer_of(scores, "MatMul")
        if dot is None or not is_sized(dot) or scores.dims != shape:
            continue
        if any(len(value.dims) < 2 for value in (*dot.reads, found[values])):
            continue
        leading = aligned(shape, 4)[:2]
        q = _trace(edit, dot.input(0), leading, takes_scale=True)
        k = _trace(edit, dot.input(1), leading, takes_scale=True, transposed=True)
        v = _trace(edit, found[values], leading)
        result = edit.add(
            "FusedAttention",
            *(q.source, k.source, v.source, *mask),
            domain=FUSED,
            views=(q.view, k.view, v.view),
            scale=scale * q.scale * k.scale,
            heads_last=False,
            zero_masked_rows=nan_guard in found,
        )
        return edit.reshape(result, node.output.dims)
    return None


@rewrites("Transpose")
def absorb_head_transpose(edit: Editor, node: Node) -> Value | None:
    """Attention writes its heads last where that makes the following Transpose a mere Reshape."""
    reshape = edit.private_producer(node.input(0), *RESHAPES)
    attention = edit.private_producer((reshape or node).input(0), "FusedAttention")
    if attention is None or attention.attrs["heads_last"] or not is_sized(node):
        return None
    steps = [node.output, node.input(0)] if reshape else [node.output]
    view = _through(steps, View.dense(attention.output.dims, _HEADS_LAST))
    if view is None or not view.same_addresses(View.dense(view.shape)):
        return None
    result = edit.clone(attention, attention.inputs, attrs=attention.attrs | {"heads_last": True})
    return edit.reshape(result, node.output.dims)


@rewrites("FusedAttention")
def merge_projections(edit: Editor, node: Node) -> Value | None:
    """Linears that read one input and feed only this attention become one Linear."""
    siblings: dict[Value, dict[Node, None]] = {}
    for value in node.reads[:3]:
        if (linear := edit.private_producer(value, "Linear")) and value not in node.reads[3:]:
            siblings.setdefault(linear.input(0), {})[linear] = None
    linears = next((list(group) for group in siblings.values() if len(group) > 1), [])
    owns = [own for linear in linears if (own := parameters(linear))]
    if not linears or len(owns) < len(linears):
        return None
    widths = [len(bias) for _, bias in owns]
    views = list(node.attrs["views"])
    places = {i: linears.index(value.producer) for i, value in enumerate(node.reads[:3]) if value.producer in linears}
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


def _with_and_without_mask(total: Value) -> Iterator[tuple[Value, list[Value]]]:
    yield total, []
    if (add := producer_of(total, "Add")) and is_sized(add):
        for scores, mask in (add.reads, add.reads[::-1]):
            if covers([scores.dims], total.dims):
                yield scores, [mask]


def _unscaled(value: Value) -> tuple[Value, float] | None:
    """The operand and the factor of a multiplication by a finite number."""
    if node := producer_of(value, "Mul"):
        for operand, factor in (node.reads, node.reads[::-1]):
            if (number := scalar(factor)) and math.isfinite(number) and operand.shape == value.shape:
                return operand, number
    return None


def _through(steps: Sequence[Value], view: View) -> View | None:
    """Where a view of their source ends up after some view operators, given by their results, last first."""
    for result in reversed(steps):
        assert result.producer is not None
        if (moved := view_of(result.producer, view, result.producer.outputs.index(result))) is None:
            return None
        view = moved
    return view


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
        view = _through(steps, View.dense(source.dims))
        if view and (view := matrices(view)).strides[3] == 1 and all(map(is_nonnegative, view.strides)):
            best = _Operand(source, view, scale)
        if takes_scale and (scaled := _unscaled(source)):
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
