"""Inference in both directions: what is known of any of a node's inputs and outputs completes the others."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto
from onnx.defs import OpSchema

from stretto.errors import ModelError
from stretto.graph import Dim, Graph, Node, Value, dims
from stretto.ops.elementwise import ELEMENTWISE
from stretto.ops.inference import infer_outputs, output_types, shape_conflict
from stretto.ops.registry import Operator, describe, find, first_type
from stretto.ops.schemas import numpy_type, schema_of
from stretto.ops.unifier import Unifier, is_unknown


def complete_shapes(graph: Graph, unifier: Unifier) -> None:
    """A sweep for ``infer_graph``."""
    for node in graph.nodes:
        _check_outputs(node, unifier)
    _propagate(
        (node for node in graph.nodes if not all(map(_has_shape, _ports(node)))),
        partial(_refine_shapes, unifier=unifier),
        lambda value: (value.shape and value.shape.count(None), value.sizes is None),
        _may_broadcast,
    )


def complete_types(graph: Graph) -> None:
    for node in graph.nodes:
        _refine_types(node)
    untyped = (node for node in graph.nodes if any(value.dtype is None for value in _ports(node)))
    _propagate(untyped, _refine_types, lambda value: value.dtype is None, lambda node: False)


def merge_shape(value: Value, shape: Sequence[Dim | None] | None, unifier: Unifier) -> None:
    """Add to what is known of a value's shape. A contradiction raises ``ValueError``."""
    if shape is None:
        return
    known = (None,) * len(shape) if value.shape is None else value.shape
    pairs = [*zip(known, shape)]
    if len(known) != len(shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise ValueError(f"{value.name!r} cannot have both the shapes {list(known)} and {list(shape)}")
    value.shape = tuple(b if a is None else a if b is None else unifier.same(a, b) for a, b in pairs)


def _has_shape(value: Value) -> bool:
    return value.shape is not None and None not in value.shape


def _ports(node: Node) -> list[Value]:
    return [*node.reads, *node.outputs]


def _propagate(
    nodes: Iterable[Node],
    refine: Callable[[Node], None],
    state: Callable[[Value], Hashable],
    is_late: Callable[[Node], bool],
) -> None:
    """Refine the nodes until nothing changes, returning only to those around a value whose ``state`` has changed."""
    order = [*nodes]
    around: dict[Value, list[int]] = {}
    for place, node in enumerate(order):
        for value in _ports(node):
            around.setdefault(value, []).append(place)
    # Of the late nodes the earliest goes first, since what follows from it spares the others their guesses.
    turns = [(True, place) if is_late(node) else (False, -place) for place, node in enumerate(order)]
    queue, queued = sorted(turns), set(range(len(order)))
    while queue:
        queued.remove(place := abs(heapq.heappop(queue)[1]))
        before = {value: state(value) for value in _ports(order[place])}
        refine(order[place])
        for other in (other for value, old in before.items() if state(value) != old for other in around[value]):
            if other not in queued:
                queued.add(other)
                heapq.heappush(queue, turns[other])


def _may_broadcast(node: Node) -> bool:
    """Its result does not fix its operands' shapes, so it has its say only when nothing surer is left."""
    return node.op == "MatMul" or (node.op in ELEMENTWISE and len(node.inputs) > 1)


def _check_outputs(node: Node, unifier: Unifier) -> None:
    known = [value.shape for value in node.outputs]
    infer_outputs(node, unifier, is_strict=True)
    try:
        for value, shape in zip(node.outputs, known):
            merge_shape(value, shape, unifier)
    except ValueError as error:
        raise shape_conflict(node, error) from error


def _refine_shapes(node: Node, unifier: Unifier) -> None:
    _check_outputs(node, unifier)
    if not (operator := find(node)) or all(map(_has_shape, node.reads)):
        return
    unranked = [value for value in node.reads if value.shape is None]
    try:
        for value, shape in zip(node.inputs, operator.backward(node) if operator.backward else ()):
            if value is not None:
                merge_shape(value, shape, unifier)
        # A new rank brings the node back here, once surer rules have had their turn.
        if all(x.shape is None for x in unranked) and any(None in (x.shape or ()) for x in node.reads):
            _solve_inputs(node, operator, unifier)
    except (ValueError, IndexError) as error:
        raise shape_conflict(node, error) from error


def _solve_inputs(node: Node, operator: Operator, unifier: Unifier) -> None:
    """The operator's own rule relates the unknown sizes of its inputs to each other and to its outputs."""
    given = {value: unifier.shape(value) for value in node.inputs}
    with unifier.solving() as solution:
        results = operator.shapes(_detached(node), unifier, [given[value] for value in node.inputs])
        for value, shape in zip(node.outputs, results):
            for size, known in zip(shape or (), value.shape or ()):
                if known is not None:
                    unifier.same(size, known)
    for x, sizes in given.items():
        if x is not None and sizes is not None:
            solved = (dims.evaluate(size, solution) for size in sizes)
            merge_shape(x, [None if is_unknown(size) else size for size in solved], unifier)


def _detached(node: Node) -> Node:
    """A twin with outputs of its own, since the rules of control flow write to them."""
    return replace(node, outputs=[replace(value) for value in node.outputs])


def _refine_types(node: Node) -> None:
    try:
        for group, fixed in _alike(node):
            _share_type(group, fixed)
        types = output_types(node)
        if any(dtype is None for dtype in types) and all(x.dtype is not None or x.container for x in node.reads):
            infer_outputs(twin := _detached(node), Unifier())  # Bodies and containers give types along with shapes.
            types = [value.dtype for value in twin.outputs]
            for value, inferred in zip(node.outputs, twin.outputs):
                value.container = inferred.container
        for value, dtype in zip(node.outputs, types):
            _share_type([value], dtype)
    except ValueError as error:
        given = ", ".join("?" if value.dtype is None else value.dtype.name for value in node.reads)
        raise ModelError(f"{describe(node)} cannot take inputs of types {given}: {error}") from error


def _share_type(values: Sequence[Value], dtype: np.dtype | None) -> None:
    dtype = next((value.dtype for value in values if value.dtype is not None), None) if dtype is None else dtype
    for value in values if dtype is not None else ():
        if value.dtype is not None and value.dtype != dtype:
            raise ValueError(f"{value.name!r} is {value.dtype}, but must be {dtype}")
        value.dtype = dtype


def _alike(node: Node) -> list[tuple[list[Value], np.dtype | None]]:
    """The groups of a node's tensors that have one type, each with that type if only one is allowed."""
    if node.epilogue:
        return []
    if not (schema := schema_of(node.op, node.domain, node.opset)):
        # Without a schema, a type is only lent to the ports that lack one.
        if not (operator := find(node)) or not (operator.dtype is first_type or operator.mutates):
            return []
        lent = next((value.dtype for value in (*node.outputs, *node.reads) if value.dtype is not None), None)
        return [([value for value in _ports(node) if value.dtype is None], lent)]
    groups: dict[str, list[Value]] = {}
    for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        is_variadic = formals and formals[-1].option == OpSchema.FormalParameterOption.Variadic
        for value, formal in zip(values, [*formals, *[formals[-1]] * len(values)] if is_variadic else formals):
            if value is not None and value.container is None and formal.is_homogeneous:
                groups.setdefault(formal.type_str, []).append(value)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return [(group, _only_type(allowed.get(name, [name]))) for name, group in groups.items()]


def _only_type(allowed: Sequence[str]) -> np.dtype | None:
    if len(allowed) > 1 or not allowed[0].startswith("tensor("):
        return None
    return numpy_type(TensorProto.DataType.Value(allowed[0].removeprefix("tensor(").rstrip(")").upper()))
