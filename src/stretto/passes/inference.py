"""Shape and type inference over a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from stretto.errors import InputError
from stretto.graph import Graph, Node, Value
from stretto.graph.names import Names
from stretto.ops.inference import infer_inputs, infer_outputs
from stretto.ops.unifier import Unifier


def infer_graph(graph: Graph) -> None:
    """Fill in the type and shape of every value, and add the guards under which they hold."""
    unifier = Unifier.of(graph)
    for value in graph.outputs:
        if value.constant is not None:
            value.dtype, value.shape = value.constant.dtype, value.constant.shape
    for node in graph.nodes:
        infer_outputs(node, unifier)
    if sum(infer_inputs(node) for node in reversed(graph.nodes)):
        for node in graph.nodes:
            infer_outputs(node, unifier)
    # Symbols may have been found equal after values that use them were inferred.
    for node in graph.nodes:
        for value in node.outputs:
            unifier.rename(value)
    graph.guards[:] = unifier.guards


def infer_node(graph: Graph, node: Node) -> None:
    """Infer one node's outputs from its inputs. The node need not be in the graph yet."""
    unifier = Unifier.of(graph)
    infer_outputs(node, unifier)
    graph.guards[:] = unifier.guards


def inferred_copy(graph: Graph, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Graph:
    graph = _copy(graph)
    _fix_shapes(graph, shapes or {})
    infer_graph(graph)
    return graph


def _copy(graph: Graph) -> Graph:
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}
    names = Names(node.name for node in graph.nodes)

    def twin(value: Value) -> Value:
        if value not in values:
            values[value] = replace(value, producer=None)
        return values[value]

    for node in graph.nodes:
        name = node.name or names.fresh(node.op)
        nodes[node] = replace(
            node,
            name=name,
            inputs=[value and twin(value) for value in node.inputs],
            outputs=[twin(value) for value in node.outputs],
            attrs=dict(node.attrs),
            extras=[twin(value) for value in node.extras],
            origins=node.origins or (name,),
            control_deps=[nodes[before] for before in node.control_deps],
        )
    inputs, outputs = [twin(value) for value in graph.inputs], [twin(value) for value in graph.outputs]
    return Graph(inputs, outputs, list(nodes.values()), dict(graph.defaults), list(graph.guards), dict(graph.attrs))


def _fix_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}; its inputs are {', '.join(inputs)}.")
        declared = inputs[name].shape
        if declared is not None and (
            len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape))
        ):
            raise InputError(f"Input {name!r} has the shape {list(declared)}, which {list(shape)} does not fit.")
        inputs[name].shape = tuple(map(int, shape))
