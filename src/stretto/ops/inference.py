"""Applying an operator's rules to a node or a graph."""

from __future__ import annotations

import numpy as np

from stretto.errors import ModelError
from stretto.graph import Graph, Node, Shape, Value
from stretto.ops import fallback
from stretto.ops.registry import describe, find, per_output
from stretto.ops.schemas import defaults
from stretto.ops.sizes import propagate_sizes
from stretto.ops.unifier import Unifier, is_unknown


def infer_graph(graph: Graph) -> None:
    """Fill in the type and shape of every value, and add the guards under which they hold."""
    unifier = Unifier.of(graph)
    for value in graph.outputs:
        if value.constant is not None:
            value.dtype, value.shape = value.constant.dtype, value.constant.shape
    for value in graph.inputs:
        unifier.rename(value)
    for node in graph.nodes:
        infer_outputs(node, unifier)
    if sum(infer_inputs(node) for node in reversed(graph.nodes)):
        for node in graph.nodes:
            infer_outputs(node, unifier)
    # Symbols may have been found equal after values that use them were inferred.
    for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
        unifier.rename(value)
    graph.guards[:] = unifier.guards


def infer_outputs(node: Node, unifier: Unifier) -> None:
    """Set the types, shapes and sizes of a node's outputs. What the rules leave open stays as it was."""
    for value in node.reads:
        if value.constant is not None:
            value.dtype, value.shape = value.constant.dtype, value.constant.shape
    has_assumptions = bool(unifier.guards)
    try:
        if operator := find(node):
            node.attrs = {**defaults(node.op, node.domain), **node.attrs}
            types = per_output(node, operator.dtype(node, [value and value.dtype for value in node.inputs]))
            ready = operator.any_rank or all(value is None or value.shape is not None for value in node.inputs)
            shapes = per_output(node, operator.rule(node, unifier, *map(unifier.shape, node.inputs)) if ready else None)
        else:
            types, shapes = fallback.infer(node, unifier)
        types = [np.dtype(node.epilogue.terms[-1].dtype)] if node.epilogue else types
        for value, dtype, shape in zip(node.outputs, types, shapes, strict=True):
            value.dtype = value.dtype if dtype is None else dtype
            _set_shape(value, shape, unifier)
        propagate_sizes(node, unifier)
    except (ValueError, IndexError) as error:
        if has_assumptions:  # One of them may be at fault. Then its guard fails, and the real sizes decide.
            for value in node.outputs:
                value.shape = value.sizes = None
            return
        given = ", ".join("?" if value.shape is None else str(list(value.shape)) for value in node.reads)
        raise ModelError(f"{describe(node)} cannot take inputs of shapes {given}: {error}") from error


def infer_inputs(node: Node) -> bool:
    """Give shapes to inputs that have none from a known output, and say whether there were any."""
    operator = find(node)
    if not operator or not operator.backward or node.output.shape is None:
        return False
    if all(value.shape is not None for value in node.reads):
        return False
    changed = False
    for value, shape in zip(node.inputs, operator.backward(node)):
        if value is not None and value.shape is None and shape is not None:
            value.shape, changed = shape, True
    return changed


def _set_shape(value: Value, shape: Shape | None, unifier: Unifier) -> None:
    if shape is not None:
        before = value.shape if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
        value.shape = tuple(old if is_unknown(new) else unifier.canonical(new) for new, old in zip(shape, before))
