"""Running nodes and graphs on the NumPy references."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np

from stretto.errors import InputError
from stretto.graph import Formula, Graph, Node, Term, Value
from stretto.ops import fallback
from stretto.ops.registry import MISUSE, Array, describe, find, per_output

_NO_SYMBOLS: Mapping[str, int] = MappingProxyType({})
_HALF_PRECISION = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def evaluate(node: Node, arrays: Mapping[Value, Any], symbols: Mapping[str, int] = _NO_SYMBOLS) -> list[Any]:
    """The outputs of a node, epilogue included. They may be views of its inputs.

    If a float32 input is given as float64, the whole node is computed in float64.
    """
    wide = any(value.dtype == np.float32 and _type(arrays.get(value)) == np.float64 for value in node.reads)
    return _evaluate(node, arrays, symbols, wide)


def run_reference(graph: Graph, feed: Mapping[str, Any], wide: bool = False) -> dict[str, Array]:
    """The graph's outputs by name. If ``wide``, whatever is float32 is computed and returned as float64."""
    results = run_graph(graph, *_bind(graph, feed), wide)
    return {value.name: _owned(_widen(array, wide)) for value, array in zip(graph.outputs, results)}


def run_graph(graph: Graph, inputs: Sequence[Any], symbols: Mapping[str, int], wide: bool = False) -> list[Any]:
    """The outputs in order. They may be views of inputs and constants."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {value: node for node in graph.nodes for value in (*node.reads, *node.outputs)}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        arrays.update(zip(node.outputs, _evaluate(node, arrays, symbols, wide)))
        for value in {*node.reads, *node.outputs} - outputs:
            if last_reader[value] is node:
                arrays.pop(value, None)
    return [arrays.get(value, value.constant) for value in graph.outputs]


def trace_reference(graph: Graph, feed: Mapping[str, Any]) -> dict[Value, Array]:
    return trace_graph(graph, *_bind(graph, feed))


def trace_graph(graph: Graph, inputs: Sequence[Any], symbols: Mapping[str, int]) -> dict[Value, Array]:
    """The arrays of all inputs, computed values and outputs."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arrays.update(zip(node.outputs, _evaluate(node, arrays, symbols, wide=False)))
    return {value: value.constant for value in graph.outputs if value.constant is not None} | arrays


def evaluate_formula(formula: Formula, operands: Sequence[Array], wide: bool) -> Array:
    def apply(term: Term, arguments: list[Array]) -> Array:
        if term.op == "Literal":
            return _widen(np.asarray(term.attr("value"), term.dtype), wide)
        node = Node(term.op, [Value("") for _ in arguments], [Value("")], dict(term.attrs))
        return _apply(node, arguments, _NO_SYMBOLS, wide)[0]

    return formula.evaluate(operands, apply)


def _bind(graph: Graph, feed: Mapping[str, Any]) -> tuple[list[Any], dict[str, int]]:
    given = {**graph.defaults, **feed}
    if missing := [value.name for value in graph.inputs if value.name not in given]:
        raise InputError(f"the input {missing[0]!r} is missing")
    arrays = [given[x.name] if x.dtype is None else np.asarray(given[x.name], x.dtype) for x in graph.inputs]
    return arrays, {name: arrays[source[0]].shape[source[1]] for name, source in graph.symbols.items() if source}


def _evaluate(node: Node, arrays: Mapping[Value, Any], symbols: Mapping[str, int], wide: bool) -> list[Any]:
    def fetch(value: Value | None) -> Any:
        if value is None:
            return None
        array = arrays[value] if value.constant is None else arrays.get(value, value.constant)
        return np.asarray(array) if isinstance(array, np.generic) else array

    try:
        with np.errstate(all="ignore"):
            results = _apply(node, [*map(fetch, node.inputs)], symbols, wide)
            if node.epilogue is None:
                return results
            finished = evaluate_formula(node.epilogue, [results[0], *map(fetch, node.extras)], wide)
            return [finished.reshape(results[0].shape)]
    except MISUSE as error:
        raise InputError(f"{describe(node)}: {error}") from error


def _apply(node: Node, arrays: list[Any], symbols: Mapping[str, int], wide: bool) -> list[Any]:
    if operator := find(node):
        operands = arrays if operator.moves else [_computable(array, wide) for array in arrays]
        results = operator.call(node, operands, {"symbols": symbols, "wide": wide})
        if results is not NotImplemented:
            types = per_output(node, operator.dtype(node, [*map(_type, arrays)]))
            results = results if isinstance(results, tuple) else (results,)
            return [_typed(result, dtype, wide) for result, dtype in zip(results, types)]
    # Not every operator admits float64, so these run in the model's own types.
    narrow = [_narrow(array, value) if wide and value else array for value, array in zip(node.inputs, arrays)]
    return [_widen(result, wide) for result in fallback.run(node, narrow)]


def _type(array: Any) -> Any:
    """False for what is not a tensor: NumPy would take ``None`` to mean float64."""
    return array.dtype if isinstance(array, np.ndarray) else False


def _widen(array: Any, wide: bool) -> Any:
    return array.astype(np.float64) if wide and _type(array) == np.float32 else array


def _narrow(array: Any, value: Value) -> Any:
    is_double = value.dtype is not None and value.dtype == np.float64
    return array.astype(np.float32) if _type(array) == np.float64 and not is_double else array


def _computable(array: Any, wide: bool) -> Any:
    is_half = isinstance(array, np.ndarray) and array.dtype in _HALF_PRECISION
    return array.astype(np.float32) if is_half else _widen(array, wide)


def _typed(result: Any, dtype: Any, wide: bool) -> Any:
    if not isinstance(dtype, np.dtype):
        return result
    return np.asarray(result).astype(np.float64 if wide and dtype == np.float32 else dtype, copy=False)


def _owned(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array
