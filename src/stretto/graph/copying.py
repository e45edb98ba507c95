"""Copies of graphs, which share the constants' arrays and the bodies of control flow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from stretto.graph.core import Graph, Node, Value
from stretto.graph.names import Names


def copy_graph(graph: Graph, replacements: Mapping[Value, Value] | None = None) -> Graph:
    """A copy in which every node has a name and origins, and which reads ``replacements`` instead of their keys."""
    values = dict(replacements or {})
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
    inputs, outputs = [*map(twin, graph.inputs)], [*map(twin, graph.outputs)]
    tables = dict(graph.defaults), list(graph.guards), dict(graph.attrs), dict(graph.symbols)
    return Graph(inputs, outputs, list(nodes.values()), *tables)
