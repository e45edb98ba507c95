"""Reading NNVM's JSON, from MXNet of any version or from ``write_json``."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stretto import limits
from stretto.errors import ModelError
from stretto.formats.nnvm.encoding import (
    EXTRAS,
    NODE_FIELDS,
    ONNX_DOMAIN,
    SEPARATOR,
    VALUE_FIELDS,
    decode,
    output_names,
)
from stretto.formats.nnvm.upgrade import OLDEST, VERSION, upgrade
from stretto.formats.onnx_reader import check_form
from stretto.graph import Expr, Graph, Guard, Node, Value
from stretto.graph.indexing import Vertex, entries_of, post_order, predecessors, vertex_of
from stretto.graph.names import Names
from stretto.graph.verify import verify
from stretto.ops.mxnet import DEFINITIONS, MXNET
from stretto.ops.registry import OPERATORS, describe
from stretto.ops.schemas import schema_of

_TAGS = {
    "int": int, "size_t": int, "str": str, "list_int": list, "list_str": list, "list_shape": list, "dict_str_int": dict
}  # fmt: skip
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "a whole number"}


def read_json(text: str | bytes, label: str = "the graph") -> Graph:
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        return _Reader(len(text), 0).read(data)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{label} is not JSON, or is truncated: {error}") from error
    except RecursionError:
        raise ModelError(f"{label} is nested too deeply") from None
    except ValueError as error:
        raise ModelError(f"{label} is not valid NNVM JSON: {error}") from error


def _checked(item: Any, kind: Any, role: str) -> Any:
    if not isinstance(item, kind):
        raise ValueError(f"{role} must be {_KINDS.get(kind) or f'a {kind.__name__}'}")
    return item


def _field(record: Mapping[str, Any], key: str, kind: Any, owner: str, default: Any = None) -> Any:
    return _checked(record.get(key, default), kind, f"{key!r} of {owner}")


def _pick(items: Sequence[Any], index: Any, role: str, things: str = "nodes") -> Any:
    if not 0 <= _checked(index, int, f"an index in {role}") < len(items):
        raise ValueError(f"{role} has the dangling index {index!r:.40}; the number of {things} is {len(items)}")
    return items[index]


def _extras_in(attrs: dict[str, Any], owner: str) -> dict[str, Any]:
    return _checked(decode(attrs.pop(EXTRAS)), dict, f"{EXTRAS} of {owner}") if EXTRAS in attrs else {}


def _restore(target: Vertex, fields: Mapping[str, Any], extras: Mapping[str, Any], owner: str) -> None:
    for name in fields.keys() & extras.keys():
        item = _field(extras, name, fields[name], owner)
        if name == "shape" and not all(isinstance(size, int | Expr | None) for size in item):
            raise ValueError(f"the shape of {owner} is damaged")
        setattr(target, name, {**target.notes, **item} if name == "notes" else item)


class _Reader:
    """Reads one graph. Its nodes may have ``budget`` outputs in all, so that no count in a small file costs much."""

    def __init__(self, budget: int, depth: int) -> None:
        self.budget, self._depth = budget, depth
        self._variables: dict[str, Value] = {}
        self._defaults: dict[str, np.ndarray] = {}
        self._vertices: list[Vertex] = []

    def read(self, data: Any) -> Graph:
        limits.check(self._depth, limits.MOST_NESTING, "the depth to which graphs are nested")
        _checked(data, dict, "a graph")
        records, arguments, heads = (_field(data, key, list, "the graph") for key in ("nodes", "arg_nodes", "heads"))
        limits.check(len(records), limits.MOST_NODES, "the number of nodes")
        attrs = {key: _attribute(key, item) for key, item in _field(data, "attrs", dict, "the graph", {}).items()}
        extras = _extras_in(attrs, "the graph")
        _check_operators(records)
        made = [self._vertex(record, f"node {at}") for at, record in enumerate(records)]
        self._vertices = [vertex for vertex, _ in made]
        for index in arguments:
            if isinstance(vertex := _pick(self._vertices, index, "arg_nodes"), Node):
                raise ValueError(f"arg_nodes lists {describe(vertex)}, which is not a variable")
        names = Names(self._variables)
        for record, (vertex, own) in zip(records, made):
            if isinstance(vertex, Node):
                self._connect(vertex, record, own)
                self._finish(vertex, _checked(attrs.get(VERSION, OLDEST), int, VERSION), names)
        post_order(self._vertices, predecessors)  # A cycle is an error even where no output needs it.
        outputs = [self._entry(entry, "heads")[0] for entry in heads]
        return self._graph(outputs, attrs, extras)

    def _graph(self, outputs: list[Value], attrs: dict[str, Any], extras: dict[str, Any]) -> Graph:
        order = [_pick(self._vertices, index, "the order") for index in _field(extras, "order", tuple, "the graph", ())]
        order = order or post_order(map(vertex_of, outputs), predecessors)
        inputs = [x for x in order if isinstance(x, Value) and x.constant is None]
        guards = [_checked(guard, Guard, "a guard") for guard in _field(extras, "guards", list, "the graph", [])]
        nodes, attrs = [x for x in order if isinstance(x, Node)], attrs | _field(extras, "attrs", dict, "the graph", {})
        graph = Graph(inputs, outputs, nodes, self._defaults, guards, attrs)
        for symbols in _field(extras, "symbols", tuple, "the graph", ()):
            graph.symbols = _checked(symbols, dict, "the table of symbols")
        try:
            verify(graph)
        except AssertionError as error:
            raise ValueError(str(error)) from error
        return graph

    def _vertex(self, record: dict[str, Any], owner: str) -> tuple[Vertex, dict[str, Any]]:
        """A variable, or a node that has no inputs yet; and its extras."""
        op, name = record["op"], _field(record, "name", str, owner)
        layers = (_field(record, key, dict, owner, {}) for key in ("param", "attr", "attrs"))
        attrs = {key: _checked(text, str, f"{key!r} of {owner}") for layer in layers for key, text in layer.items()}
        extras = _extras_in(attrs, owner)
        if op == "null":
            if _field(record, "inputs", list, owner):
                raise ValueError(f"the variable {name!r} has inputs")
            variable = self._variables.setdefault(name, Value(name, notes=attrs))  # One name is bound to one array.
            _restore(variable, VALUE_FIELDS, extras, owner)
            if "default" in extras:
                self._defaults[name] = _field(extras, "default", np.ndarray, owner)
            return variable, extras
        domain, op = _operator(op)
        node = Node(op, [], [], {}, name, domain, origins=(name,))
        if domain == MXNET:
            keywords = DEFINITIONS[op].keywords
            node.attrs = {key: text for key, text in attrs.items() if key in keywords}
            node.notes = {key: text for key, text in attrs.items() if key not in keywords}
        else:
            bodies = [*map(self._body, _field(record, "subgraphs", list, owner, []))]
            node.attrs = {key: decode(text, bodies) for key, text in attrs.items()}
        _restore(node, NODE_FIELDS, extras, owner)
        facts = _field(extras, "outputs", tuple, owner, ())
        count = DEFINITIONS[op].count_outputs(node) if domain == MXNET else len(facts) or 1
        self.budget -= count
        if count < 1 or self.budget < 0:
            raise ValueError(f"{describe(node)} cannot have {count} outputs")
        node.outputs = [Value(usual, producer=node) for usual in output_names(name, count)]
        for value, known in zip(node.outputs, facts):
            _restore(value, VALUE_FIELDS, _checked(known, dict, f"an output of {owner}"), owner)
        return node, extras

    def _body(self, data: Any) -> Graph:
        reader = _Reader(self.budget, self._depth + 1)
        body, self.budget = reader.read(data), reader.budget
        return body

    def _connect(self, node: Node, record: dict[str, Any], extras: dict[str, Any]) -> None:
        owner = describe(node)
        entries = [self._entry(entry, f"an input of {owner}") for entry in _field(record, "inputs", list, owner)]
        ports: list[tuple[Any, int]] = [*entries]
        for position in _field(extras, "omitted", tuple, owner, ()):
            ports.insert(_pick(range(len(ports) + 1), position, owner, "inputs"), (None, 0))
        count = len(ports) - _pick(range(len(ports) + 1), extras.get("extras", 0), owner, "inputs")
        node.inputs, node.extras = [x for x, _ in ports[:count]], [x for x, _ in ports[count:] if x]
        node.versions = {at: version for at, (_, version) in enumerate(ports) if version}
        if not all(_pick(node.inputs, position, owner, "inputs") for position in node.mutates):
            raise ValueError(f"{owner} writes to an input that is omitted")
        indices = _field(record, "control_deps", list, owner, [])
        before = (_pick(self._vertices, index, f"a control dependency of {owner}") for index in indices)
        node.control_deps = [vertex for vertex in before if isinstance(vertex, Node)]

    def _finish(self, node: Node, version: int, names: Names) -> None:
        for value in node.outputs:  # Gluon gives many nodes one name.
            value.name = names.fresh(value.name)
        if node.domain == MXNET:
            upgrade(node, version, names)
            DEFINITIONS[node.op].attributes(node)
        else:
            check_form(node, node.opset)

    def _entry(self, entry: Any, role: str) -> tuple[Value, int]:
        if not isinstance(entry, list) or len(entry) not in (2, 3) or not all(type(x) is int for x in entry):
            raise ValueError(f"{role} is {entry!r:.40}, but must be [node, output] or [node, output, version]")
        vertex = _pick(self._vertices, entry[0], role)
        return _pick(entries_of(vertex), entry[1], role, f"outputs of {vertex.name!r}"), [*entry, 0][2]


def _operator(spelling: str) -> tuple[str, str]:
    domain, separator, op = spelling.rpartition(SEPARATOR)
    return MXNET if not separator else "" if domain == ONNX_DOMAIN else domain, op


def _check_operators(records: list[Any]) -> None:
    def is_known(domain: str, op: str) -> bool:
        return (domain, op) in OPERATORS or (op.isascii() and domain.isascii() and schema_of(op, domain) is not None)

    used = {_field(_checked(x, dict, f"node {at}"), "op", str, f"node {at}") for at, x in enumerate(records)}
    if unknown := sorted(op for op in used - {"null"} if not is_known(*_operator(op))):
        raise ModelError(f"the model uses operators that Stretto does not know: {', '.join(unknown)}")


def _attribute(key: str, tagged: Any) -> Any:
    match tagged:
        case ["list_shape", list(shapes)]:
            return [tuple(_checked(shape, list, f"a shape in {key!r}")) for shape in shapes]
        case [str(tag), item] if tag in _TAGS:
            return _checked(item, _TAGS[tag], f"the graph attribute {key!r}")
    raise ValueError(f"the graph attribute {key!r} must be [type, value], with one of the types {', '.join(_TAGS)}")
