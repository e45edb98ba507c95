"""Feeds for a graph: from the user's samples, from NumPy files, or seeded."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stretto.errors import InputError
from stretto.formats.array_files import Feed, blaming, read_feed, stored_arrays, write_outputs
from stretto.formats.cutting import Shapes, cut, select, spread
from stretto.formats.photos import NO_PREPROCESS, photo_feeds, photo_node, photos_among
from stretto.formats.seeding import seeded_feed
from stretto.graph import Graph, Value
from stretto.signature import TensorInfo, check_names, conform, format_shape

__all__ = ["load_samples", "read_feed", "write_outputs"]

Samples: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None

PLACEHOLDER_NAMES = {"", "?", "-1", "None"}  # Exporters give these to unrelated dimensions.


def load_samples(
    graph: Graph, samples: Samples, shapes: Mapping[str, Sequence[int]] | None, limit: int = 8, expands: bool = False
) -> list[Feed]:
    """At most ``limit`` complete feeds, spread evenly over ``samples``.

    ``samples`` is a feed, an iterable of feeds, an ``.npy`` or ``.npz`` file of stacked or batched arrays, or a
    folder of ``.npz`` feeds; with a preprocess net, also a photo, or a list or folder of them.
    If there are none of the sizes in ``shapes``, the result is one seeded feed.
    ``expands`` is as for ``conform``.
    """
    inputs = [_input_info(graph, value) for value in graph.inputs]
    sizes = _checked_shapes(inputs, shapes or {})
    if samples is None:
        return [seeded_feed(graph, inputs, sizes, {})]
    if (node := photo_node(graph)) and (photos := photos_among(samples)):
        samples = photo_feeds(node, photos, limit)
    if isinstance(samples, str | os.PathLike):
        feeds = _feeds_at(Path(samples), inputs, graph.defaults, sizes, limit, expands)
    else:
        feeds = []
        for index, feed in select(samples, limit):
            with blaming(f"sample {index}"):
                feeds.append(_conformed(inputs, feed, graph.defaults, expands))
    if not feeds:
        raise InputError("the samples are empty")
    fitting = [feed for feed in feeds if all(np.shape(feed[name]) == shape for name, shape in sizes.items())]
    return fitting or [seeded_feed(graph, inputs, sizes, feeds[0])]


def _input_info(graph: Graph, value: Value) -> TensorInfo:
    if value.shape is None:
        return TensorInfo(value.name, value.dtype, None)
    shape: list[int | str | None] = []
    for size, name in zip(value.shape, graph.attrs.get("declared", {}).get(value.name) or value.shape):
        is_named = name is not None and str(name) not in PLACEHOLDER_NAMES
        shape.append(size if isinstance(size, int) else str(name) if is_named else None)
    return TensorInfo(value.name, value.dtype, tuple(shape))


def _checked_shapes(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> Shapes:
    with blaming("shapes"):
        if not isinstance(shapes, Mapping):
            raise InputError(f"expected a mapping from input names to sizes, not {shapes!r}")
        by_name = {info.name: info for info in inputs}
        check_names(inputs, shapes, optional=by_name)
        checked: Shapes = {}
        for name, sizes in shapes.items():
            try:
                checked[name] = shape = tuple(map(operator.index, sizes))
            except TypeError:
                raise InputError(f"{name!r} needs a sequence of whole numbers, not {sizes!r}") from None
            if any(size < 0 for size in shape):
                raise InputError(f"{name!r} has a negative size in {format_shape(shape)}")
            if not by_name[name].admits(shape):
                expected = format_shape(by_name[name].shape or ())
                raise InputError(f"{name!r} cannot be {format_shape(shape)}; the model expects {expected}")
        return checked


def _conformed(inputs: Sequence[TensorInfo], feed: Mapping[str, Any], defaults: Feed, expands: bool) -> Feed:
    return {info.name: array for info, array in zip(inputs, conform(inputs, feed, defaults, expands))}


def _feeds_at(
    path: Path, inputs: Sequence[TensorInfo], defaults: Feed, sizes: Shapes, limit: int, expands: bool
) -> list[Feed]:
    required = [info.name for info in inputs if info.name not in defaults]
    is_folder = path.is_dir()
    files = spread(sorted(path.glob("[!.]*.npz")), limit) if is_folder else [path]
    if not (is_folder and files) and photos_among(path):
        raise InputError(f"{path}: the samples are photos, but {NO_PREPROCESS}")
    if not files:
        raise InputError(f"{path}: the folder holds no .npz files or photos")
    feeds = []
    for file in files:
        with blaming(file), stored_arrays(file, required) as arrays:
            check_names(inputs, arrays, defaults)
            present = [info for info in inputs if info.name in arrays]
            is_one = is_folder or (expands and all(x.admits(x.expanded(arrays[x.name].shape)) for x in present))
            parts = [{name: a.read() for name, a in arrays.items()}] if is_one else cut(present, arrays, sizes, limit)
            feeds += [_conformed(inputs, feed, defaults, expands) for feed in parts]
    return feeds
