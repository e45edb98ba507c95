"""Making an ONNX model of a graph that did not come from one, or has changed since."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stretto.containers import Container
from stretto.errors import ModelError
from stretto.formats.onnx_reader import read_onnx
from stretto.formats.onnx_source import Source
from stretto.graph import Graph, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.names import Names
from stretto.ops.bodies import bodies_of
from stretto.ops.control import BATCHED
from stretto.ops.fallback import CAPTURES
from stretto.ops.inference import infer_graph
from stretto.ops.registry import FUSED, describe
from stretto.ops.schemas import NEWEST_OPSET, defaults, schema_of

# The operator sets to try. Since the first, operators have gained types and attributes, but kept their meaning.
_OPSETS = {"": range(21, NEWEST_OPSET + 1), "ai.onnx.ml": range(3, onnx.defs.onnx_ml_opset_version() + 1)}


def as_onnx(graph: Graph) -> Graph:
    """The graph as it is read back from ONNX, with the ``source`` that ``write_onnx`` needs. Names are kept."""
    if "source" in graph.attrs:
        return graph
    nodes = [*_all_nodes(graph)]
    domains = sorted({"", *(node.domain for node in nodes)} - {FUSED})
    opsets = {domain: _opset(domain, [node for node in nodes if node.domain == domain]) for domain in domains}
    weights: dict[str, np.ndarray] = {}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    model = helper.make_model(
        _Exporter(opsets, Names()).graph(graph, (), weights),
        opset_imports=imports,
        ir_version=helper.find_min_ir_version_for(imports, ignore_unknown=True),
        producer_name="stretto",
    )
    helper.set_model_props(model, graph.attrs.get("metadata", {}))
    inferred = copy_graph(read_onnx(Source(model, weights)))
    infer_graph(inferred)
    for info, value in zip(model.graph.output, inferred.outputs):
        info.CopyFrom(_info(info.name, value))
    return read_onnx(Source(model, weights))


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if (
            node.epilogue
            or node.mutates
            or BATCHED in node.attrs
            or (node.domain == FUSED and node.op != "StopGradient")
        ):
            raise ModelError(f"{describe(node)} has no form in ONNX; save the graph from before it was fused")
        yield node
        for body in bodies_of(node).values():
            yield from _all_nodes(body)


def _opset(domain: str, nodes: Sequence[Node]) -> int:
    """The earliest that has every node's form."""
    if domain not in _OPSETS:
        return max(node.opset or 1 for node in nodes)
    for opset in _OPSETS[domain]:
        if not (misfits := [node for node in nodes if not _fits(node, opset)]):
            return opset
    raise ModelError(f"no operator set of ONNX has both the form of {describe(misfits[0])} and those of the others")


def _fits(node: Node, opset: int) -> bool:
    if (schema := schema_of(node.op, node.domain, opset)) is None or schema.deprecated:
        return False
    if node.opset is not None and (own := schema_of(node.op, node.domain, node.opset)):
        return own.since_version == schema.since_version
    usual = {**defaults(node.op, node.domain), CAPTURES: node.attrs.get(CAPTURES)}
    return all(key in schema.attributes or repr(item) == repr(usual.get(key)) for key, item in node.attrs.items())


class _Exporter:
    """No name is used twice, even in different bodies."""

    def __init__(self, opsets: Mapping[str, int], names: Names) -> None:
        self._opsets, self._names = opsets, names

    def graph(self, graph: Graph, captured: Sequence[str], weights: dict[str, np.ndarray] | None) -> onnx.GraphProto:
        """A body's last inputs are the ``captured`` values. Arrays go into ``weights``, if that is given."""
        own = graph.inputs[: len(graph.inputs) - len(captured)]
        names = dict(zip(graph.inputs[len(own) :], captured))
        values = [value for value in graph.values() if value not in names]
        names |= {value: self._names.fresh(value.name or "unnamed") for value in values}
        arrays = {names[x]: graph.defaults.get(x.name, x.constant) for x in values if x.producer is None}
        tensors = [_tensor(name, array, weights) for name, array in arrays.items() if array is not None]
        inputs, outputs = ([_info(names[value], value) for value in ends] for ends in (own, graph.outputs))
        return helper.make_graph([self._node(node, names) for node in graph.nodes], "graph", inputs, outputs, tensors)

    def _node(self, node: Node, names: Mapping[Value, str]) -> onnx.NodeProto:
        domain, op = ("", "Identity") if node.domain == FUSED else (node.domain, node.op)
        inputs = [names[value] if value else "" for value in node.inputs]
        count = len(inputs) - len(node.attrs.get(CAPTURES, ()))
        proto = helper.make_node(op, inputs[:count], [names[y] for y in node.outputs], node.name, domain=domain or None)
        schema = schema_of(op, domain, self._opsets[domain])
        for key, item in node.attrs.items():
            if item is None or key == CAPTURES or (schema and key not in schema.attributes):
                continue
            if isinstance(item, Graph):
                item = self.graph(item, inputs[count:], None)
            try:
                item = numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
                kind = cast(Any, schema.attributes[key].type).value if schema else None
                is_whole_float = kind == onnx.AttributeProto.FLOAT and isinstance(item, int)
                proto.attribute.append(helper.make_attribute(key, float(item) if is_whole_float else item, None, kind))
            except (TypeError, ValueError, AssertionError) as error:
                raise ModelError(f"{describe(node)} has the invalid attribute {key}: {error}") from error
        return proto


def _code(dtype: np.dtype) -> int:
    try:
        return helper.np_dtype_to_tensor_dtype(dtype)
    except ValueError:
        raise ModelError(f"ONNX has no type for {dtype}") from None


def _tensor(name: str, array: np.ndarray, weights: dict[str, np.ndarray] | None) -> onnx.TensorProto:
    if weights is None or array.dtype.kind in "OSU":
        return numpy_helper.from_array(array, name)
    weights[name] = array
    return onnx.TensorProto(name=name, dims=array.shape, data_type=_code(array.dtype))


def _info(name: str, value: Value) -> onnx.ValueInfoProto:
    sizes = [n if isinstance(n, int) else str(n) if dims.is_symbol(n) else None for n in value.shape or ()]
    return helper.make_value_info(name, _type(value.container or value.dtype, None if value.shape is None else sizes))


def _type(kind: Container | np.dtype | None, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    if not isinstance(kind, Container):
        code = 0 if kind is None else _code(kind)
        return helper.make_tensor_type_proto(code, shape) if code else onnx.TypeProto()
    item = _type(kind.item, None if kind.rank is None else [None] * kind.rank)
    if kind.kind == "map":
        return helper.make_map_type_proto(_code(np.dtype(kind.key)), item)
    return (helper.make_sequence_type_proto if kind.kind == "sequence" else helper.make_optional_type_proto)(item)
