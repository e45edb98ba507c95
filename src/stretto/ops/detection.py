"""Operators on boxes, and others that read an image between its pixels."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.convolution import conv_shape
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier
from stretto.ops.windows import resolve

_BOXES_AT_ONCE = 128  # Their overlaps with each other take one NumPy call.


def _suppression_shape(node: Node, unifier: Unifier, *_: Shape | None) -> Shape:
    return unifier.unknown(), 3


@operator("NonMaxSuppression", _suppression_shape, dtype=fixed_type(np.int64), any_rank=True)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    most_overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not suit scores of shape {list(scores.shape)}")
    first, second = np.split(boxes.transpose(0, 2, 1), 2, axis=1)
    if center_point_box:
        corners = np.concatenate([first - second / 2, first + second / 2], axis=1)
    else:
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=1)
    is_wanted = np.ones(scores.shape, bool) if (bar := _number(least_score, None)) is None else scores > bar
    selected = []
    for image, kind in np.argwhere(is_wanted.any(axis=2)).tolist():
        wanted = np.flatnonzero(is_wanted[image, kind])
        ranked = wanted[np.argsort(-scores[image, kind, wanted], kind="stable")]
        kept = _survivors(corners[image][:, ranked], _number(most, 0), _number(most_overlap, 0))
        selected += [(image, kind, box) for box in ranked[kept].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _number(parameter: Array | None, default: int | None) -> Any:
    return parameter.flat[0] if parameter is not None and parameter.size else default


def _survivors(boxes: Array, most: int, most_overlap: float) -> list[int]:
    """The first ``most`` columns that no earlier survivor overlaps."""
    kept: list[int] = []
    for start in range(0, boxes.shape[1], _BOXES_AT_ONCE):
        if len(kept) >= most:
            break
        rivals = boxes[:, start : start + _BOXES_AT_ONCE]
        alive = np.flatnonzero(~(_overlaps(boxes[:, kept], rivals) > most_overlap).any(axis=0))
        beats, is_beaten = _overlaps(rivals[:, alive], rivals[:, alive]) > most_overlap, np.zeros(len(alive), bool)
        for index, box in enumerate(alive.tolist()):
            if not is_beaten[index]:
                kept.append(start + box)
                is_beaten |= beats[index]
    return kept[: max(most, 0)]


def _overlaps(a: Array, b: Array) -> Array:
    """Intersection over union of each column of ``a`` with each of ``b``. It is NaN between empty boxes."""
    a, b = a[:, :, None], b[:, None, :]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def _image_of(x: Array, index: Any) -> Array:
    if not 0 <= index < len(x):
        raise IndexError(f"a region lies in image {index}, but there are {len(x)}")
    return x[int(index)]


def _aligned_shape(node: Node, unifier: Unifier, x: Shape, boxes: Shape, images: Shape) -> Shape:
    count = unifier.same_shapes(boxes, (*images, 4))[0]
    unifier.same(len(x), 4)
    return count, x[1], node.attrs["output_height"], node.attrs["output_width"]


@operator("RoiAlign", _aligned_shape)
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    is_centred = coordinate_transformation_mode == "half_pixel"
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    y = np.zeros((len(boxes), output_height, output_width, x.shape[3]), x.dtype)
    if not np.isfinite(boxes).all():
        raise ValueError("a region's corner is not finite")

    def samples(start: Any, stop: Any, cells: int, size: int) -> tuple[Array, Array]:
        """For each cell, the two pixels around each of its samples, and their weights."""
        step = (stop - start if is_centred else max(stop - start, 1)) / x.dtype.type(cells)
        count = sampling_ratio if sampling_ratio > 0 else max(math.ceil(step), 0)
        within = (np.arange(count, dtype=x.dtype) + 0.5) * step / max(count, 1)
        at = start + np.arange(cells, dtype=x.dtype)[:, None] * step + within
        is_inside, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
        low = np.floor(at)
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(int)
        return pixels, np.hstack([(1 - (at - low)) * is_inside, (at - low) * is_inside])

    for region, (left, top, right, bottom), image in zip(y, boxes * spatial_scale - 0.5 * is_centred, images):
        rows, down = samples(top, bottom, output_height, x.shape[1])
        columns, across = samples(left, right, output_width, x.shape[2])
        if not rows.size or not columns.size:
            continue
        patches = _image_of(x, image)[rows[:, None, :, None], columns[None, :, None, :]]
        patches = patches.reshape(output_height, output_width, -1, x.shape[3])
        weights = (down[:, None, :, None] * across[None, :, None, :]).reshape(output_height, output_width, 1, -1)
        if mode == "max":
            region[...] = (patches * weights.mT).max(axis=2)
        else:
            region[...] = (weights @ patches)[:, :, 0] * (4 / weights.shape[3])
    return y.transpose(0, 3, 1, 2)


def _pooled_shape(node: Node, unifier: Unifier, x: Shape, regions: Shape) -> Shape:
    unifier.same_shapes((len(x), *regions[1:]), (4, 5))
    return regions[0], x[1], *node.attrs["pooled_shape"]


@operator("MaxRoiPool", _pooled_shape)
def max_roi_pool(x: Array, regions: Array, *, pooled_shape: tuple[int, int], spatial_scale: float) -> Array:
    def cells(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
        return [slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0)) for a, b in pairwise(edges)]

    y = np.zeros((len(regions), x.shape[1], *pooled_shape), x.dtype)
    scaled = regions[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    for region, index, (left, top, right, bottom) in zip(y, regions[:, 0], corners):
        for row, rows in enumerate(cells(top, bottom, pooled_shape[0])):
            for column, columns in enumerate(cells(left, right, pooled_shape[1])):
                if (cell := _image_of(x, index)[:, rows, columns]).size:
                    region[:, row, column] = cell.max(axis=(1, 2))
    return y


def _deformed_shape(node: Node, unifier: Unifier, x: Shape, w: Shape, _: Shape, *rest: Shape | None) -> Shape:
    return conv_shape(node, unifier, x, w, *rest[:1])


@operator("DeformConv", _deformed_shape)
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    node: Node,
) -> Array:
    window, counts, rank = resolve(node, x.shape, w.shape), offsets.shape[2:], x.ndim - 2
    taps, places = np.indices(window.kernel).reshape(rank, -1, 1), np.indices(counts).reshape(rank, 1, -1)
    steps, gaps, pads = np.array([window.strides, window.dilations, window.pads_begin]).reshape(3, rank, 1, 1)
    shifts = np.moveaxis(offsets.reshape(len(x), offset_group, taps.shape[1], rank, -1), 3, 2)
    at = shifts + (places * steps + taps * gaps - pads).astype(x.dtype)  # Image, group, axis, tap, place.
    sizes, low = np.reshape(x.shape[2:], (rank, 1, 1)), np.floor(at)
    pixels = x.reshape(len(x), offset_group, -1, math.prod(x.shape[2:]))
    patches = np.zeros((*pixels.shape[:3], *at.shape[3:]), x.dtype)
    for corner in np.ndindex((2,) * rank):
        near = low + np.reshape(corner, (rank, 1, 1)).astype(x.dtype)
        weights = ((1 - np.abs(at - near)) * ((near >= 0) & (near < sizes))).prod(axis=2)
        weights = weights if mask is None else weights * mask.reshape(weights.shape)
        flat = np.ravel_multi_index(tuple(np.moveaxis(near, 2, 0).astype(int)), x.shape[2:], mode="clip")
        for part in np.ndindex(pixels.shape[:2]):
            patches[part] += pixels[part].take(flat[part], axis=1) * weights[part]
    y = w.reshape(group, len(w) // group, -1) @ patches.reshape(len(x), group, -1, places.shape[2])
    y = y.reshape(len(x), len(w), -1)
    return (y if bias is None else y + bias[:, None]).reshape(len(x), len(w), *counts)


def _grid_shape(node: Node, unifier: Unifier, theta: Shape, _: Shape) -> Shape | None:
    if (sizes := unifier.elements(node.input(1))) is None:
        return None
    images, rank, _columns = unifier.same_shapes(theta, (sizes[0], len(sizes) - 2, len(sizes) - 1))
    return images, *sizes[2:], rank


@operator("AffineGrid", _grid_shape)
def affine_grid(theta: Array, sizes: Array, *, align_corners: int) -> Array:
    """The body that ONNX gives it fails on a batch of one."""
    counts = sizes[2:].tolist()
    axes = [
        np.linspace(-1, 1, count) * (1 if align_corners and count > 1 else 1 - 1 / max(count, 1)) for count in counts
    ]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(counts)], axis=-1)
    return (points.reshape(-1, len(counts) + 1) @ theta.mT).reshape(len(theta), *counts, len(counts))
