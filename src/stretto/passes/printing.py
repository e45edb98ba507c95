"""A graph as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from stretto.graph import Graph, IndexedGraph, Node, Value
from stretto.graph.indexing import Vertex, entries_of, listed, vertex_of
from stretto.passes.registry import register_pass

MOST_IN_LINE = 3  # More inputs than this go one to a line.
MOST_ELEMENTS = 8  # A larger array is shown by its type and shape.


@register_pass(provides=("graphir",))
def print_graph_ir(
    graph: Graph, join_entry_attrs: Sequence[str] | str = (), join_node_attrs: Sequence[str] | str = ()
) -> str:
    """Variables appear by name and operators by node id, each followed by its part of the named graph attributes."""
    index = IndexedGraph(graph)
    by_entry, by_node = (
        {key: listed(graph, key, len(items)) for key in ([keys] if isinstance(keys, str) else keys)}
        for keys, items in ((join_entry_attrs, index.entries), (join_node_attrs, index.nodes))
    )

    def label(vertex: Vertex) -> str:
        return f"%{index.node_ids[vertex] if isinstance(vertex, Node) else _plain(vertex.name)}"

    def entry(value: Value | None, version: int = 0) -> str:
        if value is None:
            return "_"
        part = f".{index.entry(value)[1]}" if value.producer and len(value.producer.outputs) > 1 else ""
        return label(vertex_of(value)) + part + (f"@{version}" if version else "")

    def joined(vertex: Vertex) -> str:
        rows = {key: [_text(items[index.entry_ids[x]]) for x in entries_of(vertex)] for key, items in by_entry.items()}
        pairs = [(key, row[0] if len(row) == 1 else f"[{', '.join(row)}]") for key, row in rows.items()]
        pairs += [(key, _text(items[index.node_ids[vertex]])) for key, items in by_node.items()]
        return "".join(f", {key}={text}" for key, text in pairs)

    def operation(node: Node) -> str:
        inputs = [entry(value, node.versions.get(at, 0)) for at, value in enumerate((*node.inputs, *node.extras))]
        attrs = {**node.attrs, **node.notes, **({"epilogue": "+".join(node.epilogue.ops)} if node.epilogue else {})}
        settings = [f"{_plain(key)}={_attribute(item)}" for key, item in sorted(attrs.items())]
        after = f", control_deps=[{', '.join(map(label, node.control_deps))}]" if node.control_deps else ""
        return f"{label(node)} = {_plain(node.op)}({', '.join([*inputs, *settings])}){after}"

    variables = [vertex for vertex in index.nodes if isinstance(vertex, Value)]
    separator = ", " if len(variables) <= MOST_IN_LINE else ",\n      "
    lines = [f"Graph({separator.join(map(label, variables))}) {{"]
    lines += [f"  {label(variable)}{joined(variable)}" for variable in variables if by_entry or by_node]
    lines += [f"  {operation(node)}{joined(node)}" for node in index.operators]
    lines += [f"  ret {', '.join(map(entry, graph.outputs))}", "}"]
    lines += [f"graph_attr_keys = [{', '.join(map(_plain, graph.attrs))}]"] if graph.attrs else []
    return "\n".join(lines) + "\n"


def _plain(name: str) -> str:
    """A name cannot break a line, or command the terminal."""
    return name if name.isprintable() else repr(name)


def _attribute(item: Any) -> str:
    if isinstance(item, Graph):
        return textwrap.indent(print_graph_ir(item), "    ").strip()
    return repr(item if isinstance(item, str) else _text(item))


def _text(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return str(item.tolist()) if item.size <= MOST_ELEMENTS else f"{item.dtype}{_text(item.shape)}"
    if isinstance(item, tuple | list):
        return f"[{','.join(map(_text, item))}]"
    return "?" if item is None else _plain(str(item))
