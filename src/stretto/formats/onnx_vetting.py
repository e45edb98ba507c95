"""What is done to a parsed ONNX file before anything relies on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]

from stretto import limits
from stretto.errors import ModelError

_TENSOR_FIELDS = [onnx.TensorProto.DESCRIPTOR.fields_by_name[name] for name in ("name", "external_data")]
_NODES, _BYTES = 0, 1  # Keys of a weight. The others are names of attributes, and count the copies made of each.


def check_nodes(model: onnx.ModelProto) -> None:
    """Refuse a model that is too large, or would be once its functions are inlined."""
    _check_graph(model.graph.node, 0)
    if model.functions:
        weight = _Inlining(model).of_nodes(model.graph.node, 0)
        limits.check(weight[_NODES], limits.MOST_NODES, "the number of nodes, with functions inlined,")
        limits.check(weight[_BYTES] - model.ByteSize(), limits.MOST_EXPANDED_BYTES, "the growth in bytes by inlining")


def mend_text(message: Message) -> None:
    """Text that is not UTF-8 is parsed as bytes. It becomes text with escapes, so that different names still differ."""
    is_tensor = isinstance(message, onnx.TensorProto)  # Listing its fields would copy its data.
    fields = [(field, getattr(message, field.name)) for field in _TENSOR_FIELDS] if is_tensor else message.ListFields()
    for field, content in fields:
        if field.type == field.TYPE_MESSAGE:
            for inner in [content] if isinstance(content, Message) else content:
                mend_text(inner)
        elif field.type == field.TYPE_STRING and not isinstance(content, str):
            if isinstance(content, bytes):
                setattr(message, field.name, _text(content))
            elif bytes in map(type, content):
                content[:] = [*map(_text, content)]


def _text(item: str | bytes) -> str:
    return item if isinstance(item, str) else item.decode(errors="backslashreplace")


def _graphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else [*attribute.graphs]


def _check_graph(nodes: Any, depth: int, count: int = 0) -> int:
    """Returns the number of nodes so far."""
    limits.check(depth, limits.MOST_NESTING, "the depth to which graphs are nested")
    limits.check(count := count + len(nodes), limits.MOST_NODES, "the number of nodes")
    for graph in (graph for node in nodes for attribute in node.attribute for graph in _graphs(attribute)):
        count = _check_graph(graph.node, depth + 1, count)
    return count


class _Inlining:
    """Weighs what inlining would make, without making it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {_key(f.domain, f.name, f.overload): f for f in model.functions}
        self._weights: dict[tuple[str, ...], Counter[Any]] = {}
        if len(self._functions) < len(model.functions):
            raise ModelError("the model defines a function twice")

    def of_nodes(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Counter[Any]:
        limits.check(depth, limits.MOST_CALL_DEPTH, "the depth of functions, which must not be recursive,")
        total: Counter[Any] = Counter()
        for node in nodes:
            total.update({_NODES: 1, _BYTES: sum(map(len, (node.name, node.doc_string, *node.input, *node.output)))})
            attributes, body = [*node.attribute], None
            if function := self._functions.get(key := _key(node.domain, node.op_type, node.overload)):
                if key not in self._weights:
                    self._weights[key] = self.of_nodes(function.node, depth + 1)
                attributes, body = [*attributes, *function.attribute_proto], self._weights[key]
                total.update({_NODES: body[_NODES], _BYTES: body[_BYTES]})
            for attribute in attributes:
                copies = 1 if body is None else body[attribute.name]
                total.update({key: copies * amount for key, amount in self._of_attribute(attribute, depth).items()})
        return total

    def _of_attribute(self, attribute: onnx.AttributeProto, depth: int) -> Counter[Any]:
        weight: Counter[Any] = Counter({_BYTES: attribute.ByteSize()})
        weight.update([attribute.ref_attr_name] if attribute.ref_attr_name else [])
        for graph in _graphs(attribute):
            weight.update(self.of_nodes(graph.node, depth + 1))
        return weight


def _key(domain: str, name: str, overload: str) -> tuple[str, ...]:
    return "" if domain == "ai.onnx" else domain, name, overload
