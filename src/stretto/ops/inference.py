"""Applying an operator's rules to a node or a graph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stretto import limits
from stretto.errors import ModelError
from stretto.graph import Graph, Node, Shape, Value, dims
from stretto.ops import fallback
from stretto.ops.registry import MISUSE, describe, find, per_output
from stretto.ops.schemas import attribute_conflict, defaults, schema_of, type_conflict
from stretto.ops.sizes import propagate_sizes
from stretto.ops.unifier import Unifier, is_unknown


def infer_graph(graph: Graph, sweep: Callable[[Graph, Unifier], None] | None = None) -> None:
    """Fill in the type and shape of every value, and add the guards under which they hold.

    They go from inputs to outputs, which assumes nothing that is not guarded, unless a ``sweep`` does more.
    """
    unifier = Unifier.of(graph)
    for value in graph.outputs:
        if value.constant is not None:
            value.dtype, value.shape = value.constant.dtype, value.constant.shape
    for value in graph.inputs:
        unifier.rename(value)
    (sweep or _forward)(graph, unifier)
    # Symbols may have been found equal after values that use them were inferred.
    for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
        unifier.rename(value)
    graph.guards[:] = unifier.guards


def forget_shapes(graph: Graph) -> None:
    """Undo inference for the computed values."""
    for node in graph.nodes:
        for value in node.outputs:
            value.shape = value.sizes = None


def _forward(graph: Graph, unifier: Unifier) -> None:
    for node in graph.nodes:
        _check_validity(node)
        infer_outputs(node, unifier)


def _check_validity(node: Node) -> None:
    """``onnx.reference`` sees to those that Stretto does not define, and bodies to their own."""
    if find(node) and schema_of(node.op, node.domain) and fallback.CAPTURES not in node.attrs:
        types = {index: value.dtype for index, value in enumerate(node.inputs) if value and value.dtype is not None}
        if problem := type_conflict(node.op, node.domain, (*types.items(),)) or attribute_conflict(node.op, node.attrs):
            raise ModelError(f"{describe(node)} is invalid: {problem}")


def infer_outputs(node: Node, unifier: Unifier, is_strict: bool = False) -> None:
    """Set the types, shapes and sizes of a node's outputs. What the rules leave open stays as it was."""
    for value in node.reads:
        if value.constant is not None:
            value.dtype, value.shape = value.constant.dtype, value.constant.shape
    has_assumptions = bool(unifier.guards) and not is_strict
    try:
        if operator := find(node):
            types = output_types(node)
            shapes = operator.shapes(node, unifier, [*map(unifier.shape, node.inputs)])
        else:
            types, shapes = fallback.infer(node, unifier)
        types = [np.dtype(node.epilogue.terms[-1].dtype)] if node.epilogue else types
        for value, dtype, shape in zip(node.outputs, types, shapes, strict=True):
            value.dtype = value.dtype if dtype is None else dtype
            _set_shape(value, shape, unifier)
            _check_size(value, node)
        propagate_sizes(node, unifier)
    except MISUSE as error:
        if has_assumptions:  # One of them may be at fault. Then its guard fails, and the real sizes decide.
            for value in node.outputs:
                value.shape = value.sizes = None
            return
        raise shape_conflict(node, error) from error


def output_types(node: Node) -> list[np.dtype | None]:
    """What the operator gives for its inputs' types."""
    if not (operator := find(node)):
        return fallback.infer(node, Unifier())[0]
    node.attrs = {**defaults(node.op, node.domain), **node.attrs}
    return per_output(node, operator.dtype(node, [value and value.dtype for value in node.inputs]))


def shape_conflict(node: Node, cause: Exception) -> ModelError:
    given = ", ".join("?" if value.shape is None else str(list(value.shape)) for value in node.reads)
    return ModelError(f"{describe(node)} cannot take inputs of shapes {given}: {cause}")


def _check_size(value: Value, node: Node) -> None:
    if any(isinstance(size, int) and size < 0 for size in value.shape or ()):
        raise ValueError(f"its result would have the shape {list(value.shape or ())}")
    limits.check_shape([dims.scale(size or 0) for size in value.shape or ()], f"the result of {describe(node)}")


def _set_shape(value: Value, shape: Shape | None, unifier: Unifier) -> None:
    if shape is not None:
        before = value.shape if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
        value.shape = tuple(old if is_unknown(new) else unifier.canonical(new) for new, old in zip(shape, before))
