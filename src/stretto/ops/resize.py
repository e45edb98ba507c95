"""Resampling. Coordinates are float32 whatever the data is, because rounding them decides which pixel is read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stretto.graph import Dim, Expr, Node, Shape
from stretto.ops.elementwise import REFERENCES, Functions
from stretto.ops.registry import Array, operator
from stretto.ops.unifier import Unifier, axes_of, integers

_FINEST_EXACT_SCALE = 256  # With a larger denominator, float32 rounds the product with a size.

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def coordinate(mode: str, index: Any, scale: Any, size_in: Any, size_out: Any, where: Callable = np.where) -> Any:
    """Where output ``index`` lies in the input. All numbers are floats, of NumPy or of a kernel."""
    match mode:
        case "half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size_in * 0.5 * (1.0 - size_out / (scale * size_in)) + (index + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return where(size_out > 1.0, (index + 0.5) / scale - 0.5, index)
        case "align_corners":
            return index * (size_in - 1.0) / where(size_out > 1.0, size_out - 1.0, size_out)
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
    raise ValueError(f"the coordinate transformation {mode!r} is not a function of the sizes")


def scales(node: Node) -> tuple[float | None, ...] | None:
    """The scale of each axis, or ``None`` where it is the output's size over the input's; ``None`` if not constant."""
    x, factors = node.input(0).shape, node.optional(2)
    if x is None:
        return None
    if factors is not None:
        if factors.constant is None:
            return None
        given: Sequence[float | None] = factors.constant.tolist()
    elif _stretches(node):
        given = [None] * len(_axes(node, len(x)))
    elif (sizes := integers(node.input(3))) is None or not all(isinstance(x[a], int) for a in _axes(node, len(x))):
        return None
    else:
        given = [_common_scale(node, x, sizes)] * len(sizes)
    return tuple(_by_axis(node, given, [1.0] * len(x)))


def is_spatial(node: Node) -> bool:
    """Whether a Resize changes only the height and width of images, by constant scales or to given sizes."""
    x, y, factors = node.input(0).dims, node.output.dims, scales(node)
    if factors is None or node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return False
    return len(x) == 4 and {*factors[:2]} <= {1, None} and x[:2] == y[:2]


def _axes(node: Node, rank: int) -> tuple[int, ...]:
    return axes_of(node.attrs.get("axes") or range(rank), rank)


def _by_axis(node: Node, given: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    found = dict(zip(_axes(node, len(others)), given, strict=True))
    return [found.get(axis, other) for axis, other in enumerate(others)]


def _stretches(node: Node) -> bool:
    return node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"


def _common_scale(node: Node, x: Sequence[Any], sizes: Sequence[int]) -> float:
    choose = min if node.attrs["keep_aspect_ratio_policy"] == "not_larger" else max
    return choose(size / x[axis] for size, axis in zip(sizes, _axes(node, len(x))))


def _scaled(size: Dim, scale: float) -> Dim | None:
    numerator, denominator = float(scale).as_integer_ratio()
    if scale <= 0:
        raise ValueError("scales must be positive")
    if denominator <= _FINEST_EXACT_SCALE:
        return size * numerator // denominator
    return None if isinstance(size, Expr) else int(np.float32(size) * np.float32(scale))


def _fitted(x: Sequence[Any], factors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size if factor == 1 else int(size * factor + 0.5) for size, factor in zip(x, factors))


def _resize_shape(node: Node, unifier: Unifier, x: Shape, *_: Shape | None) -> Shape:
    if not node.optional(2) and not node.optional(3):
        raise ValueError("it needs scales or sizes")
    if node.optional(3) and _stretches(node) and (sizes := unifier.elements(node.input(3))):
        return tuple(_by_axis(node, sizes, x))
    factors: Any = scales(node)
    if factors is None or None in factors:
        return unifier.unknowns(len(x))
    if node.optional(3):
        return _fitted(x, factors)
    return tuple(unifier.unknown() if size is None else size for size in map(_scaled, x, factors))


@operator("Resize", _resize_shape)
def resize(
    x: Array,
    roi: Array | None = None,
    factors: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int,
    coordinate_transformation_mode: str,
    mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    node: Node,
) -> Any:
    if antialias or coordinate_transformation_mode == "tf_crop_and_resize":
        return NotImplemented
    if sizes is None or not sizes.size:
        ratios = _by_axis(node, np.ravel(() if factors is None else factors).tolist(), [1.0] * x.ndim)
        shape: Sequence[Any] = [*map(_scaled, x.shape, ratios)]
    elif _stretches(node):
        shape = _by_axis(node, sizes.tolist(), x.shape)
        ratios = [new / old if old else 1.0 for new, old in zip(shape, x.shape)]
    else:
        ratios = _by_axis(node, [_common_scale(node, x.shape, sizes.tolist())] * sizes.size, [1.0] * x.ndim)
        shape = _fitted(x.shape, ratios)
    for axis, (old, new, ratio) in enumerate(zip(x.shape, shape, ratios)):
        if ratio == 1:
            continue
        numbers = map(np.float32, (ratio, old, new))
        at = coordinate(coordinate_transformation_mode, np.arange(new, dtype=np.float32), *numbers)  # type: ignore[arg-type]
        if mode == "nearest":
            x = x.take(_ROUNDINGS[nearest_mode](at).astype(int), axis, mode="clip")
            continue
        places = np.floor(at).astype(int) + np.array([-1, 0, 1, 2] if mode == "cubic" else [0, 1])[:, None]
        weights = cubic(np.abs(places - at), cubic_coeff_a) if mode == "cubic" else 1 - np.abs(places - at)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < old))
            weights = weights / weights.sum(0)
        weights = weights.astype(np.result_type(x, np.float32)).reshape(*places.shape, *[1] * (x.ndim - axis - 1))
        x = np.sum([x.take(place, axis, mode="clip") * weight for place, weight in zip(places, weights)], axis=0)
    return x


def cubic(distance: Any, a: float, where: Callable = np.where) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def grid_taps(at: Any, size: Any, attrs: Mapping[str, Any], table: Functions) -> list[tuple[Any, Any]]:
    """The pixels that a GridSample reads along one axis, as floats, and their weights. Those outside count as zero."""
    is_aligned, padding, last = attrs["align_corners"], attrs["padding_mode"], size - 1.0
    at = (at + 1.0) * 0.5 * last if is_aligned else ((at + 1.0) * size - 1.0) * 0.5
    if padding != "reflection":  # Further out nothing changes, and an infinity would spoil the weights.
        at = table["Clip"](at, -3.0, size + 2.0)
    if attrs["mode"] == "nearest":
        taps = [(table["Round"](at), at * 0.0 + 1.0)]
    else:
        first = table["Floor"](at)
        share = at - first
        taps = [(first, 1.0 - share), (first + 1.0, share)]
        if attrs["mode"] == "cubic":
            taps = [(first + step, cubic(abs(share - step), -0.75, table["Where"])) for step in (-1.0, 0.0, 1.0, 2.0)]

    def padded(place: Any) -> Any:
        if padding == "reflection":
            edge, span = (0.0, table["Where"](last > 0.0, last, size)) if is_aligned else (-0.5, size)
            beyond = place - edge
            place = abs(beyond - table["Round"](beyond / (2.0 * span)) * (2.0 * span)) + edge
        return place if padding == "zeros" else table["Clip"](place, 0.0, last)

    return [(padded(place), weight) for place, weight in taps]


def _grid_shape(node: Node, unifier: Unifier, x: Shape, grid: Shape) -> Shape:
    if node.attrs["mode"] not in ("nearest", "linear", "cubic"):
        raise ValueError(f"there is no mode {node.attrs['mode']!r}")
    if node.attrs["padding_mode"] not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no padding mode {node.attrs['padding_mode']!r}")
    unifier.same_shapes((len(grid), grid[-1]), (len(x), len(x) - 2))
    return (unifier.same(x[0], grid[0]), x[1], *grid[1:-1])


@operator("GridSample", _grid_shape)
def grid_sample(x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int, node: Node) -> Any:
    if x.dtype.kind != "f":
        return NotImplemented
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    is_single = node.input(1).dtype == np.float32
    coordinates = np.moveaxis(grid.astype(np.float32) if is_single else grid, -1, 0)[::-1]
    axes = [grid_taps(at, at.dtype.type(size), attrs, REFERENCES) for at, size in zip(coordinates, x.shape[2:])]
    image = np.arange(len(x)).reshape(-1, *[1] * len(axes))
    total = np.zeros((*grid.shape[:-1], x.shape[1]), x.dtype)
    for corner in itertools.product(*axes):
        is_inside = np.all([(place >= 0) & (place < size) for (place, _), size in zip(corner, x.shape[2:])], axis=0)
        pixels = np.moveaxis(x, 1, -1)[image, *(np.where(is_inside, place, 0).astype(int) for place, _ in corner)]
        total += np.where(is_inside[..., None], pixels, 0) * np.prod([w for _, w in corner], axis=0)[..., None]
    return np.moveaxis(total, -1, 1)
