"""Operators that rearrange elements, and the views that make some of them free."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stretto.graph import Dim, Expr, Node, Shape, View, dims
from stretto.ops.registry import Array, operator
from stretto.ops.unifier import (
    Unifier,
    axes_of,
    axis_of,
    content,
    integers,
    is_unknown,
    keeps_rank,
    of_rank,
    rank_of,
    replaced,
)

_ENDLESS = 2**31 - 1  # Exporters write this, or more, for "to the end".
_SHORT_AXIS = 2  # An open axis is assumed to be this long, which keeps the sizes of the commonest slices simple.
VIEWS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand", "Strided"}


def is_view(node: Node) -> bool:
    """Whether the node only selects and reorders the elements of input 0, in a way that strides may express."""
    if node.epilogue is not None:
        return False
    if node.op == "Gather":
        index = content(node.input(1))
        return index is not None and index.size == 1 and integers(node.input(1)) is not None
    return node.op in VIEWS


def view_of(node: Node, source: View, output: int = 0) -> View | None:
    """Where an output's elements lie, given where those of input 0 do."""
    if not is_view(node) or not node.outputs[output].is_sized:
        return None
    shape = node.outputs[output].dims
    view = _view(node, source, shape, output)
    # Sizes that are guarded equal may be spelled differently.
    return view and View(shape, view.strides, view.offset)


def _view(node: Node, source: View, shape: Shape, output: int) -> View | None:
    rank = len(source.shape)
    match node.op:
        case "Identity":
            return source
        case "Reshape" | "Flatten":
            return source.reshape(shape)
        case "Squeeze":
            dropped = _squeezed_axes(node, source.shape)
            return None if dropped is None else source.transpose([a for a in range(rank) if a not in dropped])
        case "Unsqueeze" if (added := integers(node.input(1))) is not None:
            return source.reshape(_unsqueezed(source.shape, added))
        case "Transpose":
            return source.transpose(_permutation(node.attrs.get("perm"), rank))
        case "Expand":
            return source.broadcast(shape)
        case "Slice" if (cuts := cuts_of(node, Unifier(), node.input(0).dims)) is not None:
            for axis, start, _, step in cuts:
                if is_unknown(start):
                    return None
                source = source.slice(axis, start, shape[axis], step)
            return source
        case "Split" if all(value.is_sized for value in node.outputs):
            axis = axis_of(node.attrs.get("axis", 0), rank)
            return source.slice(axis, sum(value.dims[axis] for value in node.outputs[:output]), shape[axis])
        case "Gather" if indices := integers(node.input(1)):
            axis, index = axis_of(node.attrs.get("axis", 0), rank), indices[0]
            picked = source.slice(axis, index + source.shape[axis] if index < 0 else index, 1)
            return picked.reshape(replaced(picked.shape, axis, *node.input(1).dims))
        case "Strided" if source.same_addresses(View(source.shape, View.dense(source.shape).strides, source.offset)):
            return View(shape, node.attrs["view"].strides, node.attrs["view"].offset + source.offset)
    return None


def _reshaped(unifier: Unifier, x: Shape | None, target: Shape, allowzero: int) -> Shape:
    sizes = list(target)
    for axis, size in enumerate(target):
        if size == 0 and not allowzero:
            sizes[axis] = unifier.unknown() if x is None else x[axis]
        elif size != -1 and (x is None or x[axis : axis + 1] != (size,)):
            unifier.at_least(size, 0 if allowzero else 1)  # Lower values have special meanings.
    total = unifier.unknown() if x is None else dims.product(x)
    if sizes.count(-1) > 1:
        raise ValueError("only one size may be -1")
    if -1 in sizes:
        sizes[sizes.index(-1)] = unifier.quotient(total, dims.product(size for size in sizes if size != -1))
    else:
        unifier.same(total, dims.product(sizes))
    return tuple(sizes)


def _reshape_shape(node: Node, unifier: Unifier, x: Shape | None, _: Shape | None) -> Shape | None:
    target = unifier.elements(node.input(1))
    return None if target is None else _reshaped(unifier, x, target, node.attrs["allowzero"])


@operator("Reshape", _reshape_shape, moves=True, any_rank=True, in_place=(0,))
def reshape(x: Array, target: Array, *, allowzero: int) -> Array:
    return x.reshape([x.shape[a] if size == 0 and not allowzero else size for a, size in enumerate(target.flat)])


def _flattened(x: Shape, axis: int) -> Any:
    return dims.product(x[:axis]), dims.product(x[axis:])


@operator("Flatten", lambda node, unifier, x: _flattened(x, node.attrs["axis"]), moves=True, in_place=(0,))
def flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(_flattened(x.shape, axis))


def _other_rank(node: Node) -> list[Any]:
    """The backward rule of Squeeze and Unsqueeze."""
    count = len(integers(node.optional(1)) or ())
    return [of_rank(rank_of(node.output, plus=count if node.op == "Squeeze" else -count))] if count else []


def _squeezed_axes(node: Node, x: Shape) -> tuple[int, ...] | None:
    axes = integers(node.optional(1), ())
    return None if axes is None else axes_of(axes, len(x)) or tuple(a for a, size in enumerate(x) if size == 1)


def _squeeze_shape(node: Node, unifier: Unifier, x: Shape, _: Shape | None = None) -> Shape | None:
    if (axes := _squeezed_axes(node, x)) is None:
        return None
    if not integers(node.optional(1)):
        if any(map(is_unknown, x)):
            return None
        for size in x:
            if isinstance(size, Expr):
                unifier.at_least(size, 2)
    for axis in axes:
        unifier.same(x[axis], 1)
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


@operator("Squeeze", _squeeze_shape, moves=True, backward=_other_rank, in_place=(0,))
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None or not axes.size else axes_of(axes, x.ndim))


def _unsqueezed(x: Shape, axes: Sequence[int]) -> Shape:
    sizes = list(x)
    for axis in sorted(axes_of(axes, len(x) + len(axes))):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _unsqueeze_shape(node: Node, unifier: Unifier, x: Shape, _: Shape) -> Shape | None:
    return None if (axes := integers(node.input(1))) is None else _unsqueezed(x, axes)


@operator("Unsqueeze", _unsqueeze_shape, moves=True, backward=_other_rank, in_place=(0,))
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes.flat))


def _permutation(perm: Sequence[int] | None, rank: int) -> Sequence[int]:
    if perm and sorted(axes_of(perm, rank)) != list(range(rank)):
        raise ValueError(f"{list(perm)} is not an order of {rank} axes")
    return perm or range(rank)[::-1]


def _transpose_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    node.attrs["perm"] = axes_of(_permutation(node.attrs.get("perm"), len(x)), len(x))
    return tuple(x[axis] for axis in node.attrs["perm"])


def _transpose_rank(node: Node) -> list[Any]:
    return [of_rank(len(node.attrs.get("perm") or ()) or rank_of(node.output))]


@operator("Transpose", _transpose_shape, moves=True, backward=_transpose_rank)
def transpose(x: Array, *, perm: Sequence[int] | None) -> Array:
    return x.transpose(perm or None)


def _position(unifier: Unifier, bound: Dim, size: Dim, low: Dim, high: Dim, is_pick: bool) -> Dim:
    """A bound of a slice, counted from the start of its axis and clamped."""
    if isinstance(bound, int) and isinstance(size, Expr) and abs(bound) > _SHORT_AXIS:
        if abs(bound) >= _ENDLESS:
            return high if bound > 0 else low
        if not is_pick:
            return dims.minimum(bound, high) if bound > 0 else dims.minimum(dims.maximum(bound + size, low), high)
    if bound != 0 and dims.is_nonnegative(-bound):
        unifier.at_least(-bound, 1)
        bound = bound + size
    else:
        unifier.at_least(bound, 0)
    if dims.is_nonnegative(bound - high):
        return high
    if dims.is_nonnegative(low - bound):
        return dims.minimum(low, high)
    unifier.at_least(bound, low)
    unifier.at_least(high, bound)
    return bound


def _cuts(
    unifier: Unifier, x: Shape, starts: Shape, ends: Shape, axes: Sequence[int], steps: Sequence[int]
) -> Iterator[tuple[int, Dim, Dim, int]]:
    """The axis, first index, count and step of each cut."""
    for start, end, axis, step in zip(starts, ends, axes_of(axes, len(x)), steps, strict=True):
        size, back = x[axis], int(step < 0)
        if step == 0:
            raise ValueError("a step is 0")
        if any(map(is_unknown, (size, start, end))):
            yield axis, unifier.unknown(), unifier.unknown(), step
            continue
        is_pick = isinstance(span := end - start, int) and 0 < span <= _SHORT_AXIS  # Assumed to lie within the axis.
        first = _position(unifier, start, size, 0, size - back, is_pick)
        last = _position(unifier, end, size, -back, size - back, is_pick)
        count = dims.ceil_div(first - last if back else last - first, abs(step))
        if not is_pick and any(isinstance(n, int) and _SHORT_AXIS < abs(n) < _ENDLESS for n in (start, end)):
            count = dims.maximum(count, 0)
        if isinstance(count, Expr):
            unifier.at_least(count, 0)
        if back and isinstance(size, Expr):
            unifier.at_least(size, 1)
        yield axis, first, count if isinstance(count, Expr) else max(count, 0), step


def cuts_of(node: Node, unifier: Unifier, x: Shape) -> list[tuple[int, Dim, Dim, int]] | None:
    starts, ends = unifier.elements(node.input(1)), unifier.elements(node.input(2))
    if starts is None or ends is None:
        return None
    axes, steps = integers(node.optional(3), range(len(starts))), integers(node.optional(4), [1] * len(starts))
    return None if axes is None or steps is None else list(_cuts(unifier, x, starts, ends, axes, steps))


def _slice_shape(node: Node, unifier: Unifier, x: Shape, *_: Shape | None) -> Shape:
    if (cuts := cuts_of(node, unifier, x)) is None:
        return unifier.unknowns(len(x))
    for axis, _start, count, _step in cuts:
        x = replaced(x, axis, count)
    return x


@operator("Slice", _slice_shape, moves=True, backward=keeps_rank())
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index: Any = [slice(None)] * x.ndim
    along = range(starts.size) if axes is None else axes.tolist()
    by = [1] * starts.size if steps is None else steps.tolist()
    for axis, first, count, step in _cuts(Unifier(), x.shape, starts.tolist(), ends.tolist(), along, by):
        assert isinstance(first, int) and isinstance(count, int)
        stop = first + count * step
        index[axis] = slice(first, stop if stop >= 0 else None, step) if count else slice(0)
    return x[tuple(index)]


def _even_parts(size: Any, count: int) -> list[Any]:
    part = dims.ceil_div(size, count)
    return [part] * (count - 1) + [size - part * (count - 1)]


def _split_shape(node: Node, unifier: Unifier, x: Shape, given: Shape | None = None) -> list[Shape]:
    axis, count = axis_of(node.attrs["axis"], len(x)), len(node.outputs)
    if given is None:
        parts: Sequence[Dim] = _even_parts(x[axis], count)
    else:
        parts = unifier.elements(node.input(1)) or unifier.unknowns(count)
        unifier.same(len(parts), count)
        unifier.same(sum(parts), x[axis])
    for part in parts:
        unifier.at_least(part, 0)
    return [replaced(x, axis, part) for part in parts]


@operator("Split", _split_shape, moves=True, backward=keeps_rank())
def split(x: Array, parts: Array | None = None, *, axis: int, node: Node) -> tuple[Array, ...]:
    sizes = _even_parts(x.shape[axis], len(node.outputs)) if parts is None else parts.tolist()
    Unifier().same(sum(sizes), x.shape[axis])
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


def _concat_shape(node: Node, unifier: Unifier, *shapes: Shape) -> Shape:
    axis = node.attrs["axis"]
    rest = replaced(shapes[0], axis, 0)
    for shape in shapes[1:]:
        rest = unifier.same_shapes(rest, replaced(shape, axis, 0))
    return replaced(rest, axis, sum(shape[axis] for shape in shapes))


def _concat_ranks(node: Node) -> list[Any]:
    return [of_rank(rank_of(node.output, *node.inputs))] * len(node.inputs)


@operator("Concat", _concat_shape, backward=_concat_ranks, moves=True)
def concat(*arrays: Array, axis: int) -> Array:
    return np.concatenate(arrays, axis)


def _expand_shape(node: Node, unifier: Unifier, x: Shape, _: Shape) -> Shape | None:
    return None if (target := unifier.elements(node.input(1))) is None else unifier.broadcast(x, target)


@operator("Expand", _expand_shape, moves=True)
def expand(x: Array, target: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(target.flat)))


def _tile_shape(node: Node, unifier: Unifier, x: Shape, _: Shape) -> Shape:
    repeats = unifier.elements(node.input(1)) or unifier.unknowns(len(x))
    for count in repeats:
        unifier.at_least(count, 0)
    return tuple(size * count for size, count in zip(x, repeats, strict=True))


@operator("Tile", _tile_shape, moves=True, backward=keeps_rank())
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, repeats.tolist())


def _margins(pads: Sequence[Any], axes: Sequence[int], rank: int) -> list[tuple[Any, Any]]:
    given = dict(zip(axes_of(axes, rank), zip(pads[: len(axes)], pads[len(axes) :], strict=True)))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def margins_of(node: Node) -> list[tuple[Dim, Dim]] | None:
    """What a Pad adds before and after each axis, if that follows from the sizes of the graph's inputs."""
    rank = len(node.input(0).dims)
    pads, axes = content(node.input(1)), integers(node.optional(3), range(rank))
    return None if pads is None or axes is None else _margins(pads.ravel().tolist(), axes, rank)


def _pad_shape(node: Node, unifier: Unifier, x: Shape, *_: Shape | None) -> Shape:
    pads, axes = unifier.elements(node.input(1)), integers(node.optional(3), range(len(x)))
    if pads is None or axes is None:
        return unifier.unknowns(len(x))
    padded = tuple(size + before + after for size, (before, after) in zip(x, _margins(pads, axes, len(x))))
    for size in padded:
        unifier.at_least(size, 0)
    return padded


@operator("Pad", _pad_shape, moves=True, backward=keeps_rank())
def pad(
    x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None, *, mode: Any = "constant"
) -> Array:
    """Negative pads crop."""
    margins = _margins(pads.tolist(), range(x.ndim) if axes is None else axes.tolist(), x.ndim)
    if not margins:
        return x
    crop = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in margins)
    if mode != "constant":
        return np.pad(x[crop], np.maximum(margins, 0), mode)
    is_text = x.dtype.hasobject and not any(isinstance(item, Expr) for item in x.flat)  # Open sizes are objects too.
    filler = fill.reshape(()) if fill is not None and fill.size else "" if is_text else 0
    return np.pad(x, np.maximum(margins, 0), constant_values=filler)[crop]


def _depth_to_space_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    (n, c, h, w), block = x, node.attrs["blocksize"]
    return n, unifier.quotient(c, block * block), h * block, w * block


@operator("DepthToSpace", _depth_to_space_shape, moves=True, backward=keeps_rank())
def depth_to_space(x: Array, *, blocksize: int, mode: str) -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    (n, c, h, w), block = x, node.attrs["blocksize"]
    return n, c * block * block, unifier.quotient(h, block), unifier.quotient(w, block)


@operator("SpaceToDepth", _space_to_depth_shape, moves=True, backward=keeps_rank())
def space_to_depth(x: Array, *, blocksize: int, mode: str | None) -> Array:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)


def block_views(node: Node, source: View, result: View) -> tuple[View, View]:
    """Views of one shape in which the input and the result of DepthToSpace or SpaceToDepth correspond."""
    b, to_space = node.attrs["blocksize"], node.op == "DepthToSpace"
    deep, wide = (source, result) if to_space else (result, source)
    channels, (image, channel, y, x) = wide.shape[1], deep.strides
    shape = (deep.shape[0], channels, deep.shape[2], b, deep.shape[3], b)
    c, across = (channel * b * b, channel) if node.attrs.get("mode") == "CRD" else (channel, channel * channels)
    deep = View(shape, (image, c, y, across * b, x, across), deep.offset)
    image, channel, y, x = wide.strides
    wide = View(shape, (image, channel, y * b, y, x * b, x), wide.offset)
    return (deep, wide) if to_space else (wide, deep)
