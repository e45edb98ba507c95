"""The operator that a preprocess net becomes, and the filters that it shares with antialiased Resize."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stretto.graph import Dim, Node, Shape, dims
from stretto.ops.registry import FUSED, Array, fixed_type, operator
from stretto.ops.resize import coordinate, cubic
from stretto.ops.unifier import Unifier

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


class Axis(NamedTuple):
    """``old`` pixels are resized to ``new``, of which ``length`` are kept after the first ``skipped``.

    Those beyond either end are padding. The scale is ``factor`` if there is one, else the ratio of the sizes.
    """

    old: Dim
    new: Dim
    skipped: Dim
    length: Dim
    factor: float | None = None


class Filter(NamedTuple):
    """To antialias, it is widened as much as the image shrinks. The defaults are Pillow's.

    Its arithmetic is in float64, of NumPy or of a kernel.
    """

    mode: str
    antialias: bool
    coordinates: str = "half_pixel"
    cubic_coefficient: float = -0.5
    excludes_outside: bool = True

    def tap_count(self, axis: Axis) -> Dim:
        taps = _TAPS[self.mode]
        if not self.antialias:
            return taps
        if axis.factor:
            return math.ceil(taps / min(axis.factor, 1))
        return dims.maximum(dims.ceil_div(taps * axis.old, axis.new), taps)

    def around(
        self, index: Any, scale: Any, old: Any, new: Any, where: Callable = np.where, floor: Callable = np.floor
    ) -> tuple[Any, Callable[[Any], Any]]:
        """The first input pixel that an output pixel reads, and the weight of each, before they are scaled to 1."""
        centre = coordinate(self.coordinates, index, scale, old, new, where)
        step = where(scale < 1.0, scale, 1.0) if self.antialias else 1.0

        def weight(place: Any) -> Any:
            distance = abs(place - centre) * step
            if self.mode == "cubic":
                share = where(distance < 2.0, cubic(distance, self.cubic_coefficient, where), 0.0)
            else:
                share = where(distance < 1.0, 1.0 - distance, 0.0)
            return where((place >= 0.0) & (place < old), share, 0.0) if self.excludes_outside else share

        return floor(centre - _TAPS[self.mode] / 2 / step) + 1.0, weight


def photo_axes(attrs: Mapping[str, Any], height: Dim, width: Dim) -> list[Axis]:
    """Sizes and margins are rounded as torchvision rounds them."""
    sizes = [height, width]
    if size := attrs["size"]:
        in_proportion = [(height * size[1], width), (width * size[0], height)]
        if attrs["fit"] == "cover":
            sizes = [dims.maximum(side, a // b) for side, (a, b) in zip(size, in_proportion)]
        elif attrs["fit"] == "contain":
            nearest = ((2 * a + b) // (2 * b) for a, b in in_proportion)
            sizes = [dims.maximum(1, dims.minimum(side, other)) for side, other in zip(size, nearest)]
        else:
            sizes = list(size)
    kept = attrs["crop"] or sizes
    return [Axis(old, new, _margin(new, length), length) for old, new, length in zip((height, width), sizes, kept)]


def _margin(size: Dim, kept: Dim) -> Dim:
    """Half a pixel of excess is rounded to even."""
    excess, lack = dims.maximum(size - kept, 0), dims.maximum(kept - size, 0)
    return (excess + excess // 2 % 2) // 2 - lack // 2


def _photo_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    for size in x[1:3]:
        unifier.at_least(size, 1, "a photo must have pixels")
    return x[0], len(node.attrs["shift"]), *(axis.length for axis in photo_axes(node.attrs, x[1], x[2]))


@operator("Photo", _photo_shape, FUSED, dtype=fixed_type(np.float32))
def photo(
    x: Array,
    *,
    mode: str,
    antialias: bool,
    padding: Sequence[float],
    mix: Sequence[Sequence[float]],
    shift: Sequence[float],
    node: Node,
) -> Array:
    """RGB bytes as [batch, height, width, 3] are resized, and cropped or padded about their centre. Each channel of
    the result, which has channels first, is a row of ``mix`` times those colours, plus its ``shift``."""
    sampling, is_inside = Filter(mode, antialias), []
    for number, axis in enumerate(photo_axes(node.attrs, *x.shape[1:3]), 1):
        old, new, skipped, length, count = (dims.evaluate(n, {}) for n in (*axis[:4], sampling.tap_count(axis)))
        index = np.arange(length) + skipped
        is_inside.append((index >= 0) & (index < new))
        first, weight = sampling.around(index.clip(0, new - 1), new / old, old, new)
        places = first + np.arange(count)[:, None]
        weights = (weight(places) / weight(places).sum(0)).reshape(count, length, *[1] * (3 - number))
        x = np.add.reduce([x.take(at.astype(int), number, mode="clip") * w for at, w in zip(places, weights)])
    colors = np.where(np.outer(*is_inside)[..., None], x.clip(0, 255), padding)
    return np.moveaxis(colors @ np.transpose(mix) + shift, 3, 1)
