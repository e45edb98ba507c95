"""MXNet's operators that rearrange, reduce and multiply tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.mxnet.definitions import Attributes, Bounds, Ints, Partial, chosen, define, merged, nothing, same_rank
from stretto.ops.unifier import axes_of, axis_of, of_rank

_ENDLESS = 2**62

define("Flatten", "flatten", expects=nothing, in_place=(0,))(lambda g, data: g.Flatten(data))


@define("Reshape", "reshape", expects=nothing, in_place=(0,))
def reshape(
    g: Builder,
    data: Tensor,
    *,
    shape: Ints = (),
    reverse: bool = False,
    target_shape: Ints = (),
    keep_highest: bool = False,
) -> Tensor:
    """0 copies a size, -1 is inferred, -2 copies the rest, -3 merges two, and -4 splits one into the next two."""
    if not shape:
        return data.reshape(*(0 if keep_highest and not at else size or -1 for at, size in enumerate(target_shape)))
    step = -1 if reverse else 1
    axes, codes = [*range(data.rank)][::step], [*shape][::step]
    sizes: list[Any] = []
    while codes:
        taken: list[Any]
        match codes.pop(0):
            case 0:
                taken = [data.size(axes[0]) if reverse or axes[0] != len(sizes) else 0]
            case -2:
                taken, axes = [*map(data.size, axes)], []
            case -3:
                taken = [data.size(axes.pop(0)) * data.size(axes[0])]
            case -4:
                parts = codes.pop(0), codes.pop(0)
                taken = [data.size(axes[0]) / max(parts) if part == -1 else part for part in parts]
            case size:
                taken = [size]
        sizes, axes = sizes + taken, axes[1:]
    return data.reshape(*sizes[::step])


@define("transpose", expects=same_rank)
def transpose(g: Builder, data: Tensor, *, axes: Ints = ()) -> Tensor:
    return data.transpose(*axes or reversed(range(data.rank)))


@define("SwapAxis", "swapaxes", expects=same_rank)
def swap_axes(g: Builder, data: Tensor, *, dim1: int = 0, dim2: int = 0) -> Tensor:
    order = [*range(data.rank)]
    order[dim1], order[dim2] = order[dim2], order[dim1]
    return data.transpose(*order)


@define("expand_dims", expects=lambda a, y, x: [y and of_rank(len(y) - 1)])
def expand_dims(g: Builder, data: Tensor, *, axis: int) -> Tensor:
    return data.unsqueeze(axis)


def _at_least_a_vector(y: Tensor) -> Tensor:
    """MXNet has no scalars."""
    return y.unsqueeze(0) if y.value.shape == () else y


@define("squeeze", expects=nothing)
def squeeze(g: Builder, data: Tensor, *, axis: Ints = ()) -> Tensor:
    return _at_least_a_vector(g.Squeeze(data, axis or None))


@define("slice", "crop", expects=same_rank)
def slice_(g: Builder, data: Tensor, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Tensor:
    steps = [size or 1 for size in step or (1,) * len(begin)]
    starts = [(0 if size > 0 else -1) if bound is None else bound for bound, size in zip(begin, steps, strict=True)]
    stops = [_ENDLESS * (1 if size > 0 else -1) if bound is None else bound for bound, size in zip(end, steps)]
    return g.Slice(data, starts, stops, range(len(begin)), steps)


@define("slice_axis", expects=same_rank)
def slice_axis(g: Builder, data: Tensor, *, axis: int, begin: int, end: int = _ENDLESS) -> Tensor:
    return data.part(axis, begin, end)


@define("slice_like", expects=lambda a, y, x, like: same_rank(a, y, x))
def slice_like(g: Builder, data: Tensor, shape_like: Tensor, *, axes: Ints = ()) -> Tensor:
    axes = axes_of(axes or range(data.rank), data.rank)
    return g.Slice(data, [0] * len(axes), [*map(shape_like.size, axes)], axes)


def _whole(a: Attributes, y: Partial, x: Partial) -> list[Partial]:
    """The lowering rounds the parts' sizes, so it cannot be solved for the size that is split."""
    if y is None:
        return []
    axis = axis_of(a.axis, len(y) + a.squeeze_axis)
    part = 1 if a.squeeze_axis else y[axis]
    return [(*y[:axis], part and part * a.num_outputs, *y[axis + (not a.squeeze_axis) :])]


@define("SliceChannel", "split", expects=_whole)
def split(g: Builder, data: Tensor, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> list[Tensor]:
    if (data.fixed(axis) or 0) % num_outputs:
        raise ValueError(f"{data.fixed(axis)} is not a multiple of {num_outputs}")
    parts = g.several(num_outputs, "Split", data, axis=axis, num_outputs=num_outputs)
    return [g.Squeeze(part, [axis]) for part in parts] if squeeze_axis else parts


@define("Concat", "concat", expects=same_rank)
def concat(g: Builder, first: Tensor, *others: Tensor, dim: int = 1) -> Tensor:
    return g.Concat(first, *others, axis=dim)


@define("stack", expects=lambda a, y, *parts: [merged(parts)] * len(parts))
def stack(g: Builder, first: Tensor, *others: Tensor, axis: int = 0) -> Tensor:
    return g.Concat(*(part.unsqueeze(axis) for part in (first, *others)), axis=axis)


@define("tile", expects=nothing)
def tile(g: Builder, data: Tensor, *, reps: Ints) -> Tensor:
    data = data.unsqueeze(*range(len(reps) - data.rank)) if len(reps) > data.rank else data
    return g.Tile(data, [*[1] * (data.rank - len(reps)), *reps])


@define("Pad", "pad", expects=lambda a, y, x: [of_rank(len(a.pad_width) // 2)])
def pad(g: Builder, data: Tensor, *, mode: str, pad_width: Ints, constant_value: float = 0.0) -> Tensor:
    fill = constant_value if chosen("mode", mode, ("constant", "edge", "reflect")) == "constant" else None
    return g.Pad(data, pad_width[::2] + pad_width[1::2], fill, mode=mode)


def _reduction(op: str) -> Callable[..., Tensor]:
    def lower(g: Builder, data: Tensor, *, axis: Ints = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
        axes = [at for at in range(data.rank) if not axis or (at in axes_of(axis, data.rank)) != exclude]
        return _at_least_a_vector(g.apply(op, data, axes, keepdims=int(keepdims))) if axes else data

    return lower


def _position(op: str) -> Callable[..., Tensor]:
    def lower(g: Builder, data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
        if axis is None:
            found = g.apply(op, data.reshape(-1)).reshape(*[1] * (data.rank if keepdims else 1))
        else:
            found = _at_least_a_vector(g.apply(op, data, axis=axis, keepdims=int(keepdims)))
        return found.to(data.dtype)

    return lower


for _name in ("sum", "mean", "max", "min", "prod"):
    define(_name, f"{_name}_axis", expects=nothing)(_reduction(f"Reduce{_name.title()}"))
define("argmax", expects=nothing)(_position("ArgMax"))
define("argmin", expects=nothing)(_position("ArgMin"))


def _product(rank: int) -> Callable[..., Tensor]:
    def lower(g: Builder, lhs: Tensor, rhs: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        if lhs.rank != rank or rhs.rank != rank:
            raise Unsupported(f"inputs of {lhs.rank} and {rhs.rank} axes")
        order = *range(rank - 2), rank - 1, rank - 2
        return (lhs.transpose(*order) if transpose_a else lhs) @ (rhs.transpose(*order) if transpose_b else rhs)

    return lower


define("dot", expects=nothing)(_product(2))
define("batch_dot", expects=lambda *_: [of_rank(3)] * 2)(_product(3))
