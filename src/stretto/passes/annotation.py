"""``infer_shape`` and ``infer_type``: inference from the user's inputs and hints, with its results by entry id."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stretto.errors import InputError, ModelError
from stretto.formats.nnvm.params import DTYPES
from stretto.graph import Dim, Expr, Graph, IndexedGraph, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.core import symbols_in
from stretto.graph.indexing import entries_of, listed, note_of
from stretto.ops.backward import complete_shapes, complete_types, merge_shape
from stretto.ops.inference import forget_shapes, infer_graph
from stretto.ops.unifier import Unifier
from stretto.passes.registry import register_pass

Given: TypeAlias = Sequence[Any] | Mapping[Any, Any]
"""Something for the graph's first inputs in order, or for any of its values by name."""


@register_pass(provides=("shape", "shape_num_unknown_nodes"))
def infer_shape(graph: Graph, shape_inputs: Given = (), shape_attr_key: str = "") -> Graph:
    """A copy with the shape of each entry in ``attrs["shape"]``, and ``None`` for an unknown rank or size.

    The given shapes replace those that the graph has. The note ``shape_attr_key`` fills in what is still unknown.
    """
    graph = copy_graph(graph)
    index, unifier = IndexedGraph(graph), Unifier()
    recorded, given = _starting_points(graph, index, "shape", shape_inputs, _as_shape)
    if any(_contradicts(shape, recorded.get(value, value.shape)) for value, shape in given.items()):
        recorded = {}
    forget_shapes(graph)
    for value, shape in [*recorded.items(), *given.items()]:
        _check_content(graph, value, "shape", [n if isinstance(n, int) else None for n in shape], _contradicts)
        if _contradicts(shape, value.shape):
            value.shape = None
        value.shape = _completed(shape, value.shape)
    for value, hint in _hints(index, shape_attr_key or "shape", _as_shape):
        if value.shape is None or None in value.shape:
            try:
                merge_shape(value, hint, unifier)
            except ValueError as error:
                raise ModelError(f"a shape hint does not fit: {error}") from error
    graph.guards, graph.symbols = [], symbols_in(graph.inputs)
    infer_graph(graph, complete_shapes)
    shapes = graph.attrs["shape"] = [value.shape for value in index.entries]
    graph.attrs["shape_num_unknown_nodes"] = sum(shape is None or None in shape for shape in shapes)
    return graph


@register_pass(provides=("dtype", "dtype_num_unknown_nodes"))
def infer_type(graph: Graph, dtype_inputs: Given = (), dtype_attr_key: str = "") -> Graph:
    """Like ``infer_shape``, for ``attrs["dtype"]``. A type is NumPy's, its name, or NNVM's number for it."""
    graph = copy_graph(graph)
    index = IndexedGraph(graph)
    recorded, given = _starting_points(graph, index, "dtype", dtype_inputs, _as_type)
    if any(_differs(dtype, recorded.get(value, value.dtype)) for value, dtype in given.items()):
        recorded = {}
        for value in (value for node in graph.nodes if node.reads for value in node.outputs):
            value.dtype = None
    for value, dtype in [*recorded.items(), *given.items()]:
        _check_content(graph, value, "dtype", dtype, _differs)
        value.dtype = dtype
    for value, hint in _hints(index, dtype_attr_key or "dtype", _as_type):
        value.dtype = hint if value.dtype is None else value.dtype
    complete_types(graph)
    graph.attrs["dtype"] = [value.dtype for value in index.entries]
    graph.attrs["dtype_num_unknown_nodes"] = sum(value.dtype is None for value in index.entries)
    return graph


def _starting_points(
    graph: Graph, index: IndexedGraph, key: str, given: Given, parse: Callable[[Any], Any]
) -> tuple[dict[Value, Any], dict[Value, Any]]:
    """What the graph attribute ``key`` already says of values; and what the caller and ``<key>_hints`` say."""
    recorded = listed(graph, key, len(index.entries)) if key in graph.attrs else ()
    if not isinstance(given, Mapping):
        if len(given) > len(graph.inputs):
            raise InputError(f"{key}_inputs lists {len(given)}, but the graph has {len(graph.inputs)} inputs")
        given = dict(zip(graph.inputs, given))
    named = {index.find(name): item for name, item in (*given.items(), *graph.attrs.get(f"{key}_hints", {}).items())}
    return _parsed(dict(zip(index.entries, recorded)), parse), _parsed(named, parse)


def _hints(index: IndexedGraph, key: str, parse: Callable[[Any], Any]) -> Iterator[tuple[Value, Any]]:
    """An operator's note is about its first output."""
    yield from _parsed({entries_of(vertex)[0]: note_of(vertex, key) for vertex in index.nodes}, parse).items()


def _parsed(items: Mapping[Value, Any], parse: Callable[[Any], Any]) -> dict[Value, Any]:
    known = {}
    for value, item in items.items():
        try:
            if item is not None and (result := parse(item)) is not None:
                known[value] = result
        except (ValueError, TypeError, SyntaxError, IndexError) as error:
            raise InputError(f"{item!r}, given for {value.name!r}, is not a {parse.__name__[4:]}") from error
    return known


def _check_content(graph: Graph, value: Value, key: str, given: Any, contradicts: Callable[[Any, Any], bool]) -> None:
    content = graph.defaults.get(value.name, value.constant)
    if content is not None and contradicts(given, getattr(content, key)):
        raise InputError(f"{value.name!r} has a content of {key} {getattr(content, key)}, so it cannot be {given}")


def _as_shape(item: Any) -> tuple[Dim | None, ...] | None:
    """Text is in MXNet's notation, where 0 stands for an unknown size and ``()`` for an unknown rank."""
    if isinstance(item, str):
        sizes = ast.literal_eval(item.replace("L", ""))
        return _as_shape([size or None for size in ([sizes] if isinstance(sizes, int) else sizes or ())]) or None

    def size_of(size: Any) -> Dim | None:
        if size is None or isinstance(size, Expr):
            return size
        if isinstance(size, str):
            return dims.symbol(size)
        if not isinstance(size, numbers.Integral) or int(size) < -1:
            raise ValueError(size)
        return None if size == -1 else int(size)

    return tuple(map(size_of, item))


def _as_type(item: Any) -> np.dtype | None:
    if isinstance(item, numbers.Integral) or (isinstance(item, str) and item.lstrip("-").isdigit()):
        return None if int(item) < 0 else DTYPES[int(item)]
    return np.dtype(item)


def _contradicts(new: Sequence[Any], old: Sequence[Any] | None) -> bool:
    return old is not None and (len(new) != len(old) or any(None not in (a, b) and a != b for a, b in zip(new, old)))


def _completed(new: tuple[Any, ...], old: Sequence[Any] | None) -> tuple[Any, ...]:
    return new if old is None else tuple(b if a is None else a for a, b in zip(new, old))


def _differs(new: np.dtype, old: np.dtype | None) -> bool:
    return old is not None and new != old
