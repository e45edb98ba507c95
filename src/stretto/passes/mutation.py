"""Ordering the reads and writes of variables, and turning the writes into outputs."""

from __future__ import annotations

from collections import defaultdict

from stretto.errors import ModelError
from stretto.graph import Graph, IndexedGraph, Node, Value
from stretto.graph.copying import copy_graph
from stretto.graph.indexing import Vertex, post_order, predecessors
from stretto.ops.registry import FUSED, describe, find
from stretto.passes.registry import register_pass


@register_pass(changes_structure=True)
def order_mutation(src: Graph) -> Graph:
    """A copy in which a reader depends on the write that made its version, and a writer on every read of the version
    before, or else on the write that made that one. Nodes that nothing needs are gone."""
    graph = copy_graph(src)
    for node in graph.nodes:
        if computed := [node.input(position).name for position in node.mutates if node.input(position).producer]:
            raise ModelError(f"{describe(node)} can only write to a variable, and {computed[0]!r} is computed")
    if not any(any(node.versions.values()) for node in graph.nodes):
        return graph
    ids = IndexedGraph(graph).node_ids
    nodes = [node for node in graph.nodes if node in ids]
    deps = {node: dict.fromkeys(node.control_deps) for node in nodes}
    for uses in _histories(nodes):
        writer: Node | None = None
        readers: list[Node] = []
        for _, is_read, node in sorted(uses, key=lambda use: use[:2]):
            earlier = readers if readers and not is_read else [writer]
            deps[node].update((other, None) for other in earlier if other is not None and other is not node)
            if is_read:
                readers.append(node)
            else:
                writer, readers = node, []
    for node in nodes:
        node.control_deps = [*deps[node]]
    roots: list[Vertex] = [*nodes]
    graph.nodes = [vertex for vertex in post_order(roots, predecessors) if isinstance(vertex, Node)]
    return graph


def _histories(nodes: list[Node]) -> list[list[tuple[int, bool, Node]]]:
    """For each variable, its uses: the version, whether it is only read, and the node."""
    uses = defaultdict(list)
    for node in nodes:
        for position, value in enumerate(node.inputs):
            if value is not None and value.producer is None:
                uses[value].append((node.versions.get(position, 0), position not in node.mutates, node))
    return [*uses.values()]


def without_mutation(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """A graph in which each version of a variable is a value of its own, so that every order of its nodes is right.
    Also the name of the output that is each written variable's final content."""
    graph = order_mutation(graph)
    latest: dict[Value, Value] = {}
    for node in graph.nodes:
        node.control_deps = [] if node.mutates else [other for other in node.control_deps if not other.mutates]
    for node in graph.nodes:
        if node.mutates and not ((operator := find(node)) and operator.mutates == node.mutates):
            raise ModelError(f"{describe(node)} writes to a variable, but does not give its new content")
        written = [node.input(position) for position in node.mutates]
        node.inputs = [value and latest.get(value, value) for value in node.inputs]
        latest.update(zip(written, node.outputs))
        node.mutates, node.versions = (), {}
        if (node.domain, node.op) == (FUSED, "Assign"):
            node.domain, node.op, node.inputs = "", "Identity", node.inputs[1:]
    graph.outputs = [*dict.fromkeys([*(latest.get(value, value) for value in graph.outputs), *latest.values()])]
    return graph, {variable.name: content.name for variable, content in latest.items()}
