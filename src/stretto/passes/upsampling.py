"""Convolutions of upsampled images, computed at the low resolution.

After nearest upsampling by f, a 3×3 window sees the same pixels from all the inner rows of a cell of f×f. Only the
first and the last row reach into a neighbouring cell. So a cell has 3×3 distinct results, however large f is.
"""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from stretto.graph import Node, Value
from stretto.graph.dims import exact_quotient
from stretto.ops.registry import FUSED
from stretto.ops.resize import scales
from stretto.ops.windows import window
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import is_sized, pads_of, parameters, producer_of

_FEW_CHANNELS = 63
_MIN_SAVING = 1.75  # Upsampling by 4 saves 16/9, which just pays for writing and adding a separate result.


@rewrites("Conv")
def convolve_before_upsampling(edit: Editor, node: Node) -> Value | None:
    """Split a 3×3 Conv over concatenated channels into a sum, and shrink each part that was upsampled."""
    if not (own := parameters(node)) or not _is_plain_3x3(node):
        return None
    concat = edit.private_producer(node.input(0), "Concat")
    parts = concat.reads if concat and is_sized(concat) and concat.attrs["axis"] % 4 == 1 else [node.input(0)]
    widths = [width for part in parts if isinstance(width := part.dims[1], int)]
    factors = [_worthwhile_factors(part) for part in parts]
    if len(widths) < len(parts) or not any(factors):
        return None
    weights, bias = np.split(own[0], np.cumsum(widths)[:-1], axis=1), own[1]
    kept = [index for index, factor in enumerate(factors) if factor is None]
    terms: list[Value] = []
    for part, share, factor in zip(parts, weights, factors):
        if factor is not None:
            has_bias = not kept and not terms
            terms.append(_at_low_resolution(edit, node, part, share, bias if has_bias else 0 * bias, factor))
    if kept:
        rest = edit.add("Concat", *(parts[i] for i in kept), axis=1)
        share = np.concatenate([weights[i] for i in kept], axis=1)
        terms.append(edit.clone(node, [rest, edit.constant(share), edit.constant(bias)]))
    return reduce(lambda total, term: edit.add("Add", total, term), terms)


@rewrites("ConvTranspose")
def spread_cells(edit: Editor, node: Node) -> Value | None:
    """A ConvTranspose whose windows do not overlap is a 1×1 Conv with channels for each pixel of a window.

    That fills vectors where the result's own channels are few.
    """
    if not is_sized(node) or not (own := parameters(node)) or node.attrs["group"] != 1 or own[0].ndim != 4:
        return None
    (weights, bias), geometry = own, window(node)
    cells = tuple(size * factor for size, factor in zip(node.input(0).dims[2:], geometry.strides))
    is_tiling = geometry.extents == geometry.kernel == geometry.strides and geometry.pads_begin == (0, 0)
    if not is_tiling or cells != node.output.dims[2:] or weights.shape[1] > _FEW_CHANNELS:
        return None
    stacked = weights.transpose(2, 3, 1, 0).reshape(-1, len(weights), 1, 1)
    constants = (edit.constant(array, np.float32) for array in (stacked, np.tile(bias, math.prod(geometry.kernel))))
    wide = edit.add("Conv", node.input(0), *constants, group=1)
    classes = tuple(tuple(range(factor)) for factor in geometry.strides)
    return edit.add("Spread", wide, domain=FUSED, factor=geometry.strides, classes=classes)


def _is_plain_3x3(conv: Node) -> bool:
    geometry = window(conv)
    shape = geometry.kernel, geometry.strides, geometry.dilations, pads_of(conv)
    return conv.attrs["group"] == 1 and shape == ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))


def _worthwhile_factors(value: Value) -> tuple[int, ...] | None:
    """The factors of a Resize that only repeats rows and columns, if they are large enough."""
    resize = producer_of(value, "Resize")
    if resize is None or not is_sized(resize) or not _repeats_pixels(resize) or not (given := scales(resize)):
        return None
    sizes = zip(given, value.dims, resize.input(0).dims)
    ratios = [exact_quotient(new, old) if scale is None else scale for scale, new, old in sizes]
    factors = tuple(int(ratio) if isinstance(ratio, int | float) else 0 for ratio in ratios[2:])
    if ratios != [1, 1, *factors] or min(factors) < 2:
        return None
    return factors if math.prod(factors) >= _MIN_SAVING * math.prod(min(f, 3) for f in factors) else None


def _repeats_pixels(resize: Node) -> bool:
    """Whether, at a whole factor f, index i of the result is index i // f of the input."""
    coordinates, rounding = resize.attrs["coordinate_transformation_mode"], resize.attrs["nearest_mode"]
    if resize.attrs["mode"] != "nearest":
        return False
    if coordinates in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        return rounding.startswith("round")
    return coordinates == "asymmetric" and rounding == "floor"


def _phases(factor: int) -> tuple[tuple[int, ...], np.ndarray]:
    """The class of each row of a cell, and for each class which low-resolution tap each of the three taps hits."""
    hits = [tuple((phase + tap) // factor + 1 for tap in (-1, 0, 1)) for phase in range(factor)]
    distinct = list(dict.fromkeys(hits))
    return tuple(map(distinct.index, hits)), np.eye(3)[distinct]


def _at_low_resolution(
    edit: Editor, conv: Node, upsampled: Value, weights: np.ndarray, bias: np.ndarray, factors: tuple[int, ...]
) -> Value:
    assert upsampled.producer is not None
    (row_classes, rows), (column_classes, columns) = map(_phases, factors)
    stacked = np.einsum("nkij,aiy,bjx->abnkyx", weights, rows, columns, optimize=True).reshape(-1, *weights.shape[1:])
    constants = (edit.constant(array, np.float32) for array in (stacked, np.tile(bias, len(rows) * len(columns))))
    small = edit.clone(conv, [upsampled.producer.input(0), *constants])
    return edit.add("Spread", small, domain=FUSED, factor=factors, classes=(row_classes, column_classes))
