"""Writing any graph as NNVM's JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stretto.errors import ModelError
from stretto.formats.nnvm.encoding import (
    EXTRAS,
    NODE_FIELDS,
    ONNX_DOMAIN,
    SEPARATOR,
    VALUE_FIELDS,
    encode,
    output_names,
)
from stretto.formats.nnvm.upgrade import NEWEST, VERSION
from stretto.graph import Graph, IndexedGraph, Node, Value
from stretto.graph.core import symbols_in
from stretto.graph.indexing import Vertex, post_order, predecessors, vertex_of
from stretto.ops.mxnet import MXNET


def write_json(graph: Graph) -> str:
    """Each node has a line of its own, so that two graphs can be compared with diff."""
    try:
        fields = _graph(graph)
    except TypeError as error:
        raise ModelError(f"an attribute of the graph or of a node cannot be saved: {error}") from error
    dump = json.JSONEncoder(ensure_ascii=False).encode  # MXNet cannot read escaped characters.
    nodes = ",".join(f"\n    {dump(node)}" for node in fields.pop("nodes"))
    return f'{{\n  "nodes": [{nodes}\n  ]' + "".join(f',\n  "{key}": {dump(x)}' for key, x in fields.items()) + "\n}\n"


def _graph(graph: Graph) -> dict[str, Any]:
    index = IndexedGraph(graph)
    fields = {
        "nodes": [_node(x, index) if isinstance(x, Node) else _variable(x, graph) for x in index.nodes],
        "arg_nodes": [at for at, vertex in enumerate(index.nodes) if isinstance(vertex, Value)],
        "node_row_ptr": index.node_row_ptr,
        "heads": [[*index.entry(value), 0] for value in graph.outputs],
        "attrs": _graph_attributes(graph, index),
    }
    return {key: item for key, item in fields.items() if item or key != "attrs"}


def _graph_attributes(graph: Graph, index: IndexedGraph) -> dict[str, Any]:
    attrs = {key: item for key, item in graph.attrs.items() if key not in ("source", "main")}  # The graph once more.
    if any(node.domain == MXNET for node in graph.nodes):
        attrs.setdefault(VERSION, NEWEST)
    tagged = {key: [tag, item] for key, item in attrs.items() if (tag := _tag(item))}
    order: list[Vertex] = [*graph.inputs, *(node for node in graph.nodes if node in index.node_ids)]
    reached = post_order(map(vertex_of, graph.outputs), predecessors)
    implied = [x for x in reached if isinstance(x, Node) or x.constant is None]
    implied.sort(key=lambda vertex: isinstance(vertex, Node))
    extras = {
        "order": () if order == implied else tuple(index.node_ids[vertex] for vertex in order),
        "guards": graph.guards,
        "symbols": () if [*graph.symbols.items()] == [*symbols_in(graph.inputs).items()] else (graph.symbols,),
        "attrs": {key: item for key, item in attrs.items() if key not in tagged},
    }
    tagged |= {key: ["str", text] for key, text in _extras(extras).items()}
    return dict(sorted(tagged.items()))


def _tag(item: Any) -> str | None:
    def are_ints(items: Any) -> bool:
        return all(type(number) is int and abs(number) < 2**31 for number in items)

    if type(item) is int:
        return "int" if are_ints([item]) else "size_t" if 0 <= item < 2**64 else None
    if type(item) is dict:
        return "dict_str_int" if all(type(key) is str for key in item) and are_ints(item.values()) else None
    if type(item) is not list:
        return "str" if type(item) is str else None
    if are_ints(item) or all(type(each) is str for each in item):
        return "list_int" if are_ints(item) else "list_str"
    return "list_shape" if all(type(shape) is tuple and are_ints(shape) for shape in item) else None


def _variable(value: Value, graph: Graph) -> dict[str, Any]:
    texts, notes = _split_notes(value.notes)
    extras = _facts(replace(value, notes=notes), value.name)
    if value.constant is None and value.name in graph.defaults:
        extras["default"] = graph.defaults[value.name]
    return _record("null", value.name, texts | ({EXTRAS: encode(extras)} if extras else {}), [])


def _node(node: Node, index: IndexedGraph) -> dict[str, Any]:
    bodies: list[Graph] = []
    if node.domain == MXNET:
        op, (attrs, notes) = node.op, _split_notes(node.notes)
        attrs |= {key: str(item) for key, item in node.attrs.items()}
    else:
        op, notes = f"{node.domain or ONNX_DOMAIN}{SEPARATOR}{node.op}", dict(node.notes)
        attrs = {key: encode(node.attrs[key], bodies) for key in sorted(node.attrs)}
    outputs = tuple(map(_facts, node.outputs, output_names(node.name, len(node.outputs))))
    extras = {name: getattr(node, name) for name in NODE_FIELDS} | {
        "origins": () if node.origins == (node.name,) else node.origins,
        "notes": notes,
        "outputs": outputs if any(outputs) or node.domain != MXNET else (),
        "omitted": tuple(at for at, value in enumerate(node.inputs) if value is None),
        "extras": len(node.extras),
    }
    ports = enumerate((*node.inputs, *node.extras))
    inputs = [[*index.entry(value), node.versions.get(at, 0)] for at, value in ports if value is not None]
    record = _record(op, node.name, attrs | _extras(extras), inputs)
    optional = {"control_deps": [index.node_ids[x] for x in node.control_deps], "subgraphs": [*map(_graph, bodies)]}
    return record | {key: items for key, items in optional.items() if items}


def _record(op: str, name: str, attrs: dict[str, str], inputs: list[list[int]]) -> dict[str, Any]:
    return {"op": op, "name": name, **({"attrs": dict(sorted(attrs.items()))} if attrs else {}), "inputs": inputs}


def _split_notes(notes: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Those that NNVM can hold as they are, and the others."""
    texts = {key: item for key, item in notes.items() if type(item) is str}
    return texts, {key: item for key, item in notes.items() if key not in texts}


def _facts(value: Value, usual_name: str) -> dict[str, Any]:
    facts = {name: getattr(value, name) for name in VALUE_FIELDS}
    facts |= {"name": None if value.name == usual_name else value.name, "notes": value.notes or None}
    return {name: item for name, item in facts.items() if item is not None}


def _extras(extras: dict[str, Any]) -> dict[str, str]:
    """Without those that are empty."""
    kept = {key: item for key, item in extras.items() if item}
    return {EXTRAS: encode(kept)} if kept else {}
