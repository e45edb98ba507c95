"""Made-up inputs that are valid for a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stretto.errors import InputError
from stretto.formats.array_files import Feed
from stretto.formats.cutting import Shapes
from stretto.formats.photos import photo_node
from stretto.graph import Graph, Node, Value
from stretto.graph.dims import evaluate, symbols_of
from stretto.signature import TensorInfo, format_shape

# Operators whose result holds elements of their first input, and those that index it with their second.
REARRANGING_OPS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
INDEXING_OPS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
TYPICAL_PHOTO = 1, 480, 640, 3


def seeded_feed(graph: Graph, inputs: Sequence[TensorInfo], sizes: Shapes, sample: Feed) -> Feed:
    """Made-up inputs. Open dimensions that ``sizes`` does not decide follow ``sample``."""
    photo = node.input(0) if (node := photo_node(graph)) else None
    typical = {photo.name: np.empty(TYPICAL_PHOTO, np.uint8)} if photo else {}
    shapes = _seeded_shapes(inputs, sizes, typical | graph.defaults | sample)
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
        elif value is photo:
            feed[name] = rng.integers(0, 256, shape, np.uint8)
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
