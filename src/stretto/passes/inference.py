"""Shape and type inference over a graph."""

from __future__ import annotations

from stretto.graph import Graph, Node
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
