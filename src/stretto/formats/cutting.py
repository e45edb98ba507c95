"""Taking a few evenly spread feeds from many samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stretto.errors import InputError
from stretto.formats.array_files import Feed, StoredArray
from stretto.signature import TensorInfo

T = TypeVar("T")
Shapes: TypeAlias = dict[str, tuple[int, ...]]

STREAM_HORIZON = 256  # An iterator may be endless, so no more feeds than this are drawn from it.


def spread(items: Sequence[T], limit: int) -> list[T]:
    return [items[round(position)] for position in np.linspace(0, len(items) - 1, min(limit, len(items)))]


def select(samples: Any, limit: int) -> list[tuple[int, Any]]:
    """Evenly spaced feeds, with their positions."""
    if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
        return [(0, samples)]
    if isinstance(samples, Sequence):
        return [(index, samples[index]) for index in spread(range(len(samples)), limit)]
    kept: list[tuple[int, Any]] = []
    stride = 1
    for index, feed in enumerate(islice(samples, max(STREAM_HORIZON, limit))):
        if not isinstance(feed, Mapping):
            return [(index, feed)]
        if index % stride == 0:  # Copied, because a generator may refill its arrays.
            kept.append((index, {name: a.copy() if isinstance(a, np.ndarray) else a for name, a in feed.items()}))
        if len(kept) > 2 * limit:
            kept, stride = kept[::2], stride * 2
    return spread(kept, limit)


def cut(inputs: Sequence[TensorInfo], arrays: Mapping[str, StoredArray], sizes: Shapes, limit: int) -> list[Feed]:
    """Feeds from arrays whose axis 0 counts whole samples, or is the batch. Other arrays are shared."""
    ranks = {info.name: len(info.shape) for info in inputs if info.shape is not None}
    stacked = {name: 1 for name, rank in ranks.items() if len(arrays[name].shape) == rank + 1}
    rows_per_feed = stacked or _batch_sizes(inputs, arrays, sizes)
    counts = {name: arrays[name].shape[0] // rows for name, rows in rows_per_feed.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"the inputs hold different numbers of samples: {listed}")
    indices = spread(range(min(counts.values(), default=1)), limit)
    if not indices:
        raise InputError("the samples are empty")
    shared = {name: array.read() for name, array in arrays.items() if name not in rows_per_feed}
    feeds = [dict(shared) for _ in indices]
    for name, rows in rows_per_feed.items():
        for feed, block in zip(feeds, arrays[name].rows([index * rows for index in indices], rows)):
            feed[name] = block[0, ...] if stacked else block
    return feeds


def _batch_sizes(inputs: Sequence[TensorInfo], arrays: Mapping[str, StoredArray], sizes: Shapes) -> dict[str, int]:
    """The rows that one feed takes of each array that has a batch axis."""
    declared = {i.name: i.shape for i in inputs if i.shape and len(i.shape) == len(arrays[i.name].shape)}
    first = {name: shape[0] for name, shape in declared.items()}
    length = {name: arrays[name].shape[0] for name in declared}
    fixed = {name: size for name, size in first.items() if isinstance(size, int)}
    overfull = {name: size for name, size in fixed.items() if 0 < size < length[name]}
    # Small inputs, such as a scale or a table, say little about whether the model takes batches.
    leader = max(overfull or declared, key=lambda name: len(declared[name]), default=None)
    if leader is None or (leader in fixed and not overfull):
        return {}
    name_of_batch = None if overfull else first[leader]
    if name_of_batch and any(name_of_batch in shape[1:] for shape in declared.values()):
        return {}  # Cutting axis 0 alone would tear the feed apart.
    batched = [
        name
        for name in declared
        if name not in fixed and (length[name] == length[leader] or (name_of_batch and first[name] == name_of_batch))
    ]
    batch = overfull.get(leader) or next((sizes[name][0] for name in batched if name in sizes), 1)
    return overfull | dict.fromkeys(batched, max(1, min(batch, length[leader])))
