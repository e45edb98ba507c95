"""Feeds for a graph: from the user's samples, from NumPy files, or seeded."""

from __future__ import annotations

import math
import operator
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib import format as npy

from stretto.errors import InputError
from stretto.files import atomic_path
from stretto.graph import Graph, Node, Value
from stretto.graph.dims import evaluate, symbols_of
from stretto.signature import TensorInfo, check_names, conform, format_shape

T = TypeVar("T")
Feed: TypeAlias = dict[str, np.ndarray]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Samples: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None

STREAM_HORIZON = 256  # An iterator may be endless, so no more feeds than this are drawn from it.
LONE_ARRAY = "arr_0"  # NumPy's name for an array that was saved without one.
PLACEHOLDER_NAMES = {"", "?", "-1", "None"}  # Exporters give these to unrelated dimensions.

# Operators whose result holds elements of their first input, and those that index it with their second.
REARRANGING_OPS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
INDEXING_OPS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}


def load_samples(
    graph: Graph, samples: Samples, shapes: Mapping[str, Sequence[int]] | None, limit: int = 8
) -> list[Feed]:
    """At most ``limit`` complete feeds, spread evenly over ``samples``.

    ``samples`` is a feed, an iterable of feeds, an ``.npy`` or ``.npz`` file of stacked or batched arrays, or a
    folder of ``.npz`` feeds. If there are none of the sizes in ``shapes``, the result is one seeded feed.
    """
    inputs = [_input_info(graph, value) for value in graph.inputs]
    sizes = _checked_shapes(inputs, shapes or {})
    if samples is None:
        return [_seeded_feed(graph, inputs, sizes, {})]
    if isinstance(samples, str | os.PathLike):
        feeds = _feeds_at(Path(samples), inputs, graph.defaults, sizes, limit)
    else:
        feeds = []
        for index, feed in _select(samples, limit):
            with _blaming(f"sample {index}"):
                feeds.append(_conformed(inputs, feed, graph.defaults))
    if not feeds:
        raise InputError("the samples are empty")
    fitting = [feed for feed in feeds if all(np.shape(feed[name]) == shape for name, shape in sizes.items())]
    return fitting or [_seeded_feed(graph, inputs, sizes, feeds[0])]


def read_feed(paths: Sequence[str], input_names: Sequence[str]) -> Feed:
    """One feed from command-line items: ``feed.npz``, ``NAME=array.npy``, or ``array.npy`` for an only input."""
    feed: Feed = {}
    for item in paths:
        name, _, file = item.rpartition("=")
        if known := [known for known in input_names if item.startswith(f"{known}=")]:
            name = max(known, key=len)
            file = item.removeprefix(f"{name}=")
        elif Path(item).exists():
            name, file = "", item
        with _blaming(file), _stored_arrays(Path(file), [name] if name else input_names) as arrays:
            if name and list(arrays) != [name]:
                raise InputError(f"{name}= takes an .npy file")
            if repeated := sorted(feed.keys() & arrays.keys()):
                raise InputError(f"input {repeated[0]!r} is given twice")
            feed |= {key: array.read() for key, array in arrays.items()}
    return feed


def write_outputs(path: str | os.PathLike[str], outputs: Mapping[str, Any]) -> None:
    """Save outputs as an ``.npz`` file, or an only output as an ``.npy`` file."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise InputError(f"{path}: the name of an output file must end in .npz or .npy")
    if suffix == ".npy" and len(outputs) != 1:
        raise InputError(f"{path}: an .npy file holds one array, but there are {len(outputs)} outputs; use .npz")
    arrays = {name: _storable(name, output) for name, output in outputs.items()}
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take a name like "file" for its argument.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)


def _storable(name: str, output: Any) -> np.ndarray:
    if not isinstance(output, np.ndarray | np.generic):
        raise InputError(f"output {name!r} is a {type(output).__name__}, which a NumPy file cannot hold")
    array = np.asarray(output)
    if array.dtype.isbuiltin == 2:  # The file format has no name for bfloat16 and its kin.
        return array.astype(np.float32)
    return array.astype(str) if array.dtype.hasobject else array


def _input_info(graph: Graph, value: Value) -> TensorInfo:
    if value.shape is None:
        return TensorInfo(value.name, value.dtype, None)
    shape: list[int | str | None] = []
    for size, name in zip(value.shape, graph.attrs.get("declared", {}).get(value.name) or value.shape):
        is_named = name is not None and str(name) not in PLACEHOLDER_NAMES
        shape.append(size if isinstance(size, int) else str(name) if is_named else None)
    return TensorInfo(value.name, value.dtype, tuple(shape))


def _checked_shapes(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> Shapes:
    with _blaming("shapes"):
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


def _conformed(inputs: Sequence[TensorInfo], feed: Mapping[str, Any], defaults: Feed) -> Feed:
    return {info.name: array for info, array in zip(inputs, conform(inputs, feed, defaults))}


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__


def _spread(items: Sequence[T], limit: int) -> list[T]:
    return [items[round(position)] for position in np.linspace(0, len(items) - 1, min(limit, len(items)))]


def _select(samples: Any, limit: int) -> list[tuple[int, Any]]:
    """Evenly spaced feeds, with their positions."""
    if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
        return [(0, samples)]
    if isinstance(samples, Sequence):
        return [(index, samples[index]) for index in _spread(range(len(samples)), limit)]
    kept: list[tuple[int, Any]] = []
    stride = 1
    for index, feed in enumerate(islice(samples, max(STREAM_HORIZON, limit))):
        if not isinstance(feed, Mapping):
            return [(index, feed)]
        if index % stride == 0:  # Copied, because a generator may refill its arrays.
            kept.append((index, {name: a.copy() if isinstance(a, np.ndarray) else a for name, a in feed.items()}))
        if len(kept) > 2 * limit:
            kept, stride = kept[::2], stride * 2
    return _spread(kept, limit)


@dataclass(frozen=True)
class _StoredArray:
    """An array in the ``.npy`` format, of which some rows can be read without loading the rest."""

    open: Callable[[], IO[bytes]]
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype
    offset: int

    @staticmethod
    def from_header(open: Callable[[], IO[bytes]]) -> _StoredArray:
        with open() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            array = _StoredArray(open, *read_header(file), file.tell())
        if array.dtype.hasobject:
            raise InputError("it holds pickled Python objects, which are unsafe to load; save plain arrays")
        return array

    def read(self) -> np.ndarray:
        with self.open() as file:
            return npy.read_array(file, allow_pickle=False)

    def rows(self, starts: Sequence[int], count: int) -> list[np.ndarray]:
        if self.is_column_major:  # No row is contiguous.
            whole = self.read()
            return [whole[start : start + count].copy() for start in starts]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        blocks = []
        with self.open() as file:
            for start in starts:
                file.seek(self.offset + start * row_bytes)
                if len(data := file.read(count * row_bytes)) < count * row_bytes:
                    raise EOFError("the data ends early")
                blocks.append(np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:]).copy())
        return blocks


@contextmanager
def _stored_arrays(path: Path, required: Sequence[str]) -> Iterator[dict[str, _StoredArray]]:
    """The arrays of an ``.npz`` or ``.npy`` file. An unnamed one stands for the only input in ``required``."""
    try:
        with path.open("rb") as file:
            magic = file.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            if len(required) != 1:
                raise InputError(f"an .npy file holds one unnamed array, but the inputs are {', '.join(required)}")
            yield {required[0]: _StoredArray.from_header(lambda: path.open("rb"))}
        elif magic.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                if list(members) == [LONE_ARRAY] and len(required) == 1:
                    members = {required[0]: members[LONE_ARRAY]}
                yield {name: _StoredArray.from_header(partial(archive.open, m)) for name, m in members.items()}
        else:
            raise InputError("not an .npz or .npy file" if magic else "the file is empty")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the file is damaged: {error}") from error


def _feeds_at(path: Path, inputs: Sequence[TensorInfo], defaults: Feed, sizes: Shapes, limit: int) -> list[Feed]:
    required = [info.name for info in inputs if info.name not in defaults]
    is_folder = path.is_dir()
    files = _spread(sorted(path.glob("[!.]*.npz")), limit) if is_folder else [path]
    if not files:
        raise InputError(f"{path}: the folder holds no .npz files")
    feeds = []
    for file in files:
        with _blaming(file), _stored_arrays(file, required) as arrays:
            check_names(inputs, arrays, defaults)
            present = [info for info in inputs if info.name in arrays]
            parts = (
                [{name: a.read() for name, a in arrays.items()}] if is_folder else _cut(present, arrays, sizes, limit)
            )
            feeds += [_conformed(inputs, feed, defaults) for feed in parts]
    return feeds


def _cut(inputs: Sequence[TensorInfo], arrays: Mapping[str, _StoredArray], sizes: Shapes, limit: int) -> list[Feed]:
    """Feeds from arrays whose axis 0 counts whole samples, or is the batch. Other arrays are shared."""
    ranks = {info.name: len(info.shape) for info in inputs if info.shape is not None}
    stacked = {name: 1 for name, rank in ranks.items() if len(arrays[name].shape) == rank + 1}
    rows_per_feed = stacked or _batch_sizes(inputs, arrays, sizes)
    counts = {name: arrays[name].shape[0] // rows for name, rows in rows_per_feed.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"the inputs hold different numbers of samples: {listed}")
    indices = _spread(range(min(counts.values(), default=1)), limit)
    if not indices:
        raise InputError("the samples are empty")
    shared = {name: array.read() for name, array in arrays.items() if name not in rows_per_feed}
    feeds = [dict(shared) for _ in indices]
    for name, rows in rows_per_feed.items():
        for feed, block in zip(feeds, arrays[name].rows([index * rows for index in indices], rows)):
            feed[name] = block[0, ...] if stacked else block
    return feeds


def _batch_sizes(inputs: Sequence[TensorInfo], arrays: Mapping[str, _StoredArray], sizes: Shapes) -> dict[str, int]:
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


def _seeded_feed(graph: Graph, inputs: Sequence[TensorInfo], sizes: Shapes, sample: Feed) -> Feed:
    """Made-up inputs. Open dimensions that ``sizes`` does not decide follow ``sample``."""
    shapes = _seeded_shapes(inputs, sizes, graph.defaults | sample)
    symbols = {str(dim): size for v in graph.inputs for dim, size in zip(v.shape or (), shapes.get(v.name, ()))}
    consumers = graph.consumers()
    rng = np.random.default_rng(0)
    feed: Feed = {}
    for value in graph.inputs:
        name, dtype, shape = value.name, value.dtype, shapes.get(value.name, ())
        if dtype is None:
            feed[name] = (graph.defaults | sample)[name]
        elif name in graph.defaults and graph.defaults[name].shape == shape:
            feed[name] = graph.defaults[name]
        elif dtype.kind in "OSU":
            feed[name] = np.full(shape, "a", dtype)
        elif dtype.kind in "iu" and (bounds := list(_index_bounds(value, consumers, symbols))):
            feed[name] = rng.integers(0, min(max(1, min(bounds)), np.iinfo(dtype).max), shape, dtype)
        elif dtype.name.startswith(("int", "uint", "bool")):
            feed[name] = np.ones(shape, dtype)
        else:
            feed[name] = rng.standard_normal(shape, np.float32).astype(dtype)
    return feed


def _seeded_shapes(inputs: Sequence[TensorInfo], sizes: Shapes, examples: Feed) -> Shapes:
    named = {dim: size for i in inputs for dim, size in zip(i.shape or (), sizes.get(i.name, ())) if dim}
    batches = {i.shape[0] for i in inputs if i.shape and i.shape[0] and i.shape[0] not in i.shape[1:]}
    shapes = dict(sizes)
    for info in inputs:
        example = examples.get(info.name)
        if info.dtype is None and example is None:
            raise InputError(f"input {info.name!r} is not a tensor, so it cannot be made up; give samples")
        if info.dtype is None or info.name in sizes:
            continue
        advice = f"give samples, or its sizes with --shapes (in Python, shapes={{{info.name!r}: (...)}})"
        if info.shape is None and example is None:
            raise InputError(f"input {info.name!r} has no declared shape; {advice}")
        shape = []
        for axis, dim in enumerate(info.shape or (() if example is None else example.shape)):
            if isinstance(dim, int):
                shape.append(dim)
            elif dim in named:
                shape.append(named[dim])
            elif example is not None:
                shape.append(example.shape[axis])
            elif axis == 0 or dim in batches:
                shape.append(1)
            else:
                dimension = f"dimension {axis}" + (f" ({dim!r})" if dim else "")
                raise InputError(
                    f"input {info.name!r} {format_shape(info.shape or ())} leaves {dimension} open; {advice}"
                )
        shapes[info.name] = tuple(shape)
    return shapes


def _index_bounds(start: Value, consumers: Mapping[Value, list[Node]], symbols: Mapping[str, int]) -> Iterator[int]:
    """The length of everything that the elements of a value index."""
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        for node in consumers.get(value, ()):
            if node.op in INDEXING_OPS and node.optional(1) is value:
                yield _indexed_length(node, symbols)
            elif node.op == "OneHot" and node.optional(0) is value:
                depth = node.input(1).constant
                yield 1 if depth is None else int(depth.item())
            elif node.op == "Concat" or (node.op in REARRANGING_OPS and node.optional(0) is value):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _indexed_length(node: Node, symbols: Mapping[str, int]) -> int:
    """Where it is unknown, 1: index 0 is the safest."""
    data = node.input(0)
    if not (shape := data.shape if data.constant is None else data.constant.shape):
        return 1
    dims = shape if node.op.endswith("ND") else [shape[node.attrs.get("axis", 0)]]
    return min(evaluate(dim, symbols) if dim is not None and symbols_of(dim) <= symbols.keys() else 1 for dim in dims)
