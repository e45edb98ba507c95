"""Gradients of operators that move elements: each goes back to where its element came from."""

from __future__ import annotations

import numpy as np

from stretto.graph import Dim
from stretto.graph.dims import product
from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.movement import cuts_of, margins_of
from stretto.ops.unifier import Unifier, replaced
from stretto.passes.gradients.rules import Backward, Gradients, register_gradient, shape_of
from stretto.passes.queries import RESHAPES


@register_gradient(*RESHAPES)
def reshape(b: Backward, dy: Tensor, x: Tensor, _: Tensor | None = None) -> Gradients:
    return b.reshape(dy, shape_of(x))


@register_gradient("Transpose")
def transpose(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    return dy.transpose(*np.argsort(b.attrs["perm"]).tolist())


@register_gradient("Expand")
def expand(b: Backward, dy: Tensor, x: Tensor, _: Tensor) -> Gradients:
    return b.unbroadcast(dy, x)


@register_gradient("Tile")
def tile(b: Backward, dy: Tensor, x: Tensor, _: Tensor) -> Gradients:
    pairs = [size for own, whole in zip(shape_of(x), shape_of(b.y)) for size in (whole // own, own)]
    return b.total(b.reshape(dy, pairs), range(0, 2 * x.rank, 2), keepdims=0)


@register_gradient("Concat")
def concat(b: Backward, dy: Tensor, *parts: Tensor) -> Gradients:
    axis = b.attrs["axis"]
    return b.several(len(parts), "Split", dy, b.sizes([shape_of(x)[axis] for x in parts]), axis=axis)


@register_gradient("Split", all_outputs=True)
def split(b: Backward, dys: list[Tensor], x: Tensor, _: Tensor | None = None) -> Gradients:
    return b.Concat(*dys, axis=b.attrs["axis"])


@register_gradient("Trilu")
def triangle(b: Backward, dy: Tensor, x: Tensor, diagonal: Tensor | None = None) -> Gradients:
    return b.Trilu(dy, diagonal, upper=b.attrs["upper"])


@register_gradient("SpaceToDepth")
def space_to_depth(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    return b.DepthToSpace(dy, blocksize=b.attrs["blocksize"], mode=b.attrs.get("mode", "DCR"))


@register_gradient("DepthToSpace")
def depth_to_space(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    (images, _, height, width), side = shape_of(x), b.attrs["blocksize"]
    blocks = b.reshape(dy, (images, shape_of(dy)[1], height, side, width, side))
    order = (0, 1, 3, 5, 2, 4) if b.attrs["mode"] == "CRD" else (0, 3, 5, 1, 2, 4)
    return b.reshape(blocks.transpose(*order), shape_of(x))


def _ungathered(b: Backward, dy: Tensor, indices: Tensor, axis: int, size: Dim) -> Tensor:
    """The gradient of a tensor with that size along the axis, from which these indices were gathered."""
    before, after, count = shape_of(dy)[:axis], shape_of(dy)[axis + indices.rank :], product(shape_of(indices))
    rows = b.reshape(dy, (*before, count, *after))
    rows = rows.transpose(axis, *range(axis), *range(axis + 1, rows.rank)) if axis else rows
    places = b.reshape(indices.to(np.int64), (count, 1))
    sums = b.ScatterND(b.fill((size, *before, *after), 0, dy), places, rows, reduction="add")
    return sums.transpose(*range(1, axis + 1), 0, *range(axis + 1, sums.rank)) if axis else sums


@register_gradient("Gather")
def gather(b: Backward, dy: Tensor, x: Tensor, indices: Tensor) -> Gradients:
    axis = b.attrs["axis"] % x.rank
    return _ungathered(b, dy, indices, axis, shape_of(x)[axis])


@register_gradient("Slice")
def slice_(b: Backward, dy: Tensor, x: Tensor, *_: Tensor | None) -> Gradients:
    before: list[Dim] = [0] * x.rank
    for axis, first, count, step in cuts_of(b.node, Unifier(), shape_of(x)) or ():
        if step == 1:
            before[axis] = first
        else:
            dy = _ungathered(b, dy, b.positions(count) * step + b.size(first), axis, shape_of(x)[axis])
    return b.pad(dy, before, [whole - start - part for whole, start, part in zip(shape_of(x), before, shape_of(dy))])


@register_gradient("Pad")
def pad(b: Backward, dy: Tensor, x: Tensor, *_: Tensor | None) -> Gradients:
    margins = margins_of(b.node) or []
    if b.attrs["mode"] == "constant":
        return b.pad(dy, [-before for before, _ in margins], [-after for _, after in margins])
    for axis, (size, margin) in enumerate(zip(shape_of(x), margins)):
        if margin != (0, 0):
            dy = _ungathered(b, dy, b.Pad(b.positions(size), b.sizes(margin), mode=b.attrs["mode"]), axis, size)
    return dy


@register_gradient("GatherElements", "TopK")
def gather_elements(b: Backward, dy: Tensor, x: Tensor, indices: Tensor) -> Gradients:
    if b.node.op == "TopK":
        indices = b.outputs[1] if len(b.outputs) > 1 else b.several(2, "TopK", x, indices, **b.attrs)[1]
    return b.ScatterElements(b.zeros_like(x), indices, dy, axis=b.attrs["axis"], reduction="add")


@register_gradient("GatherND")
def gather_nd(b: Backward, dy: Tensor, x: Tensor, indices: Tensor) -> Gradients:
    """The positions along any batch axes become indices too."""
    shape = replaced(shape_of(indices), -1, 1)
    batches = [
        b.expand(b.reshape(b.positions(shape[axis]), (shape[axis], *[1] * (len(shape) - 1 - axis))), shape)
        for axis in range(b.attrs.get("batch_dims", 0))
    ]
    return b.ScatterND(b.zeros_like(x), b.Concat(*batches, indices, axis=-1), dy, reduction="add")


@register_gradient("ScatterElements", "ScatterND")
def scatter(b: Backward, dy: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Gradients:
    if (reduction := b.attrs["reduction"]) not in ("none", "add"):
        raise Unsupported(f"the reduction {reduction}")
    axis = {"axis": b.attrs["axis"]} if b.node.op == "ScatterElements" else {}
    dx = dy if reduction == "add" else b.apply(b.node.op, dy, indices, b.zeros_like(updates), **axis)
    return dx, None, b.apply(b.node.op.replace("Scatter", "Gather"), dy, indices, **axis)
