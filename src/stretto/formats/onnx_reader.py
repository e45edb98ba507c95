"""Reading ONNX models."""

from __future__ import annotations

import graphlib
import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx

from stretto import limits, plugins
from stretto.errors import ModelError, PlanError
from stretto.formats.expansions import EXPANSIONS, expand
from stretto.formats.onnx_functions import inline_functions
from stretto.formats.onnx_source import ModelSource, all_nodes, load_source, named_tensors, subgraphs, to_array
from stretto.formats.onnx_upgrade import Upgrader, needs_inference
from stretto.graph import Graph, Node, Value, dims
from stretto.graph.names import Names
from stretto.ops.control import BATCHED, FLOWS
from stretto.ops.custom import CUSTOM, adopt
from stretto.ops.fallback import CAPTURES, REFUSED
from stretto.ops.inference import infer_outputs
from stretto.ops.registry import FUSED, OPERATORS, describe
from stretto.ops.schemas import NEWEST_OPSET, attribute_value, container_type, numpy_type, schema_of
from stretto.ops.unifier import UNKNOWN_PREFIX, Unifier
from stretto.plan import METADATA_KEY, Plan


def read_onnx(source: ModelSource) -> Graph:
    """The graph of a model, not yet inferred.

    Its ``attrs`` hold the model's ``metadata``, the shapes ``declared`` for its inputs and outputs, and the
    ``source`` that ``write_onnx`` needs.
    """
    loaded = load_source(source)
    model = inline_functions(loaded.skeleton)
    opsets = _opsets(model)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    custom = _custom_operators(model.graph, opsets, metadata)
    arrays = _arrays(model.graph, loaded.weights)
    # Before IR version 4, every initializer had to be listed as an input.
    inputs = _inputs([info for info in model.graph.input if model.ir_version >= 4 or info.name not in arrays])
    values = _constants(arrays)
    values.update((value.name, value) for value in inputs)
    graph = Graph(inputs, [], [], {value.name: arrays[value.name] for value in inputs if value.name in arrays})
    _add_nodes(graph, model.graph, values, opsets)
    graph.outputs = _outputs(model.graph, values)
    graph.attrs = {
        "declared": {
            info.name: _declared_shape(info)
            for info in (*model.graph.output, *model.graph.input)
            if values[info.name].constant is None or info in model.graph.output
        },
        "metadata": metadata,
        CUSTOM: custom,
        "source": loaded,
    }
    return graph


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import} or {"": 1}
    version = opsets.setdefault("", NEWEST_OPSET)
    if version > NEWEST_OPSET:
        raise ModelError(f"the model uses opset {version}, but the installed onnx package ends at {NEWEST_OPSET}")
    return opsets


def _is_built_in(domain: str, op: str, opsets: dict[str, int]) -> bool:
    key = domain, op
    is_defined = key in OPERATORS or key in EXPANSIONS or schema_of(op, domain, opsets.get(domain)) is not None
    return is_defined and domain != FUSED and key not in REFUSED and "." not in op


def _full_name(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


def _custom_operators(graph: onnx.GraphProto, opsets: dict[str, int], metadata: dict[str, str]) -> dict[str, Any]:
    """The mark of each one that the graph uses. Any other unknown operator is an error."""
    used = {(_domain(node.domain), node.op_type) for node in all_nodes(graph.node)}
    marks = {name: adopt(name) for name in sorted(_full_name(*key) for key in used if not _is_built_in(*key, opsets))}
    if unknown := [name for name, mark in marks.items() if not mark]:
        problems = [f"the model uses operators that Stretto does not know: {', '.join(unknown)}"]
        with suppress(PlanError):
            tuned_with = Plan.from_json(metadata.get(METADATA_KEY, "")).plugins
            problems += [
                f"it needs {plugins.absence(name, tuned_with[name])}" for name in unknown if name in tuned_with
            ]
        raise ModelError("; ".join([*problems, *plugins.discover()]))
    return marks


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and not _domain(node.domain)


def _arrays(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The initializers and the results of Constant nodes."""
    arrays = {name: weights[name] if name in weights else to_array(t, name) for name, t in named_tensors(graph)}
    arrays.update((sparse.values.name, _dense(sparse)) for sparse in graph.sparse_initializer)
    for node in filter(_is_constant, graph.node):
        if len(node.attribute) != 1 or len(node.output) != 1:
            raise ModelError(f"the Constant node {node.name!r} must have one value and one output")
        if (attribute := node.attribute[0]).HasField("sparse_tensor"):
            arrays[node.output[0]] = _dense(attribute.sparse_tensor)
        elif not attribute.HasField("t"):
            dtype = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else object
            arrays[node.output[0]] = np.array(attribute_value(attribute), dtype)
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def _dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    name = sparse.values.name
    limits.check_shape(sparse.dims, f"the sparse tensor {name!r}")
    values, indices = to_array(sparse.values, name), to_array(sparse.indices, name)
    most = limits.MOST_SPARSITY * values.size + limits.FREE_ELEMENTS
    limits.check(math.prod(sparse.dims), most, f"the full size of the sparse tensor {name!r}, of {values.size} values,")
    try:
        dense = np.zeros(math.prod(sparse.dims), values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))] = values
    except (ValueError, IndexError) as error:
        raise ModelError(f"the sparse tensor {name!r} is damaged: {error}") from error
    return dense.reshape(tuple(sparse.dims))


def _declared(info: onnx.ValueInfoProto) -> Value:
    return Value(info.name, _declared_type(info), container=container_type(info.type))


def _declared_type(info: onnx.ValueInfoProto) -> np.dtype | None:
    try:
        return numpy_type(code) if (code := info.type.tensor_type.elem_type) else None
    except KeyError as error:
        raise ModelError(f"{info.name!r} has a type that the installed onnx package does not know") from error


def _declared_shape(info: onnx.ValueInfoProto) -> tuple[int | str | None, ...] | None:
    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in ("", "-1") or dim.dim_param.startswith(UNKNOWN_PREFIX) else dim.dim_param

    return tuple(map(size, info.type.tensor_type.shape.dim)) if info.type.tensor_type.HasField("shape") else None


def _check_distinct(inputs: Iterable[onnx.ValueInfoProto]) -> None:
    for name, count in Counter(info.name for info in inputs).items():
        if count > 1:
            raise ModelError(f"the input {name!r} is declared twice")


def _inputs(infos: list[onnx.ValueInfoProto]) -> list[Value]:
    """Each open size gets a symbol of its own, because models reuse names for sizes that differ."""
    _check_distinct(infos)
    shapes = [_declared_shape(info) for info in infos]
    unused = {size for shape in shapes for size in shape or () if isinstance(size, str)}
    names = Names(unused)

    def symbol(size: str | None, otherwise: str) -> dims.Dim:
        name = size if size is not None and size in unused else names.fresh(size or otherwise.lstrip(UNKNOWN_PREFIX))
        unused.discard(name)
        return dims.symbol(name)

    inputs = [*map(_declared, infos)]
    for value, shape in zip(inputs, shapes):
        if shape is not None:
            limits.check_shape([n if isinstance(n, int) else 1 for n in shape], f"the input {value.name!r}")
            value.shape = tuple(
                n if isinstance(n, int) else symbol(n, f"{value.name}_{a}") for a, n in enumerate(shape)
            )
    return inputs


def _outputs(graph: onnx.GraphProto, values: dict[str, Value]) -> list[Value]:
    for info in graph.output:
        if info.name not in values:
            raise ModelError(f"nothing produces the model's output {info.name!r}")
        if values[info.name].producer is not None:
            values[info.name].dtype, values[info.name].container = _declared_type(info), container_type(info.type)
    return [values[info.name] for info in graph.output]


def _constants(arrays: dict[str, np.ndarray]) -> dict[str, Value]:
    return {name: Value(name, array.dtype, array.shape, array) for name, array in arrays.items()}


def _body(proto: onnx.GraphProto, outer: dict[str, Value], opsets: dict[str, int]) -> Graph:
    """A closed graph: its last inputs stand for the ``outer`` values that are not constant."""
    _check_distinct(proto.input)
    arrays = _arrays(proto, {})
    own = [replace(_declared(info), shape=_rank_only(info)) for info in proto.input if info.name not in arrays]
    defined = {*arrays, *(value.name for value in own), *(name for node in proto.node for name in node.output)}
    names = Names([*defined, *outer])
    # A name that one branch captures, the other may define.
    twins = {key: replace(x, name=names.fresh(key) if key in defined else key) for key, x in outer.items()}
    for twin in twins.values():
        twin.producer = None
    values = {key: twin for key, twin in twins.items() if key not in defined}
    values |= _constants(arrays) | {value.name: value for value in own}
    graph = Graph([], [], [])
    _add_nodes(graph, proto, values, opsets)
    graph.inputs = own + [twin for twin in twins.values() if twin.constant is None]
    names = Names(value.name for value in (*graph.values(), *values.values()))
    for result in _outputs(proto, values):  # Each output gets a value of its own, though it may be listed twice.
        graph.outputs.append(Value(name := names.fresh(result.name), result.dtype, container=result.container))
        graph.nodes.append(Node("Identity", [result], graph.outputs[-1:], name=name))
    return graph


def _rank_only(info: onnx.ValueInfoProto) -> tuple[None, ...] | None:
    return None if (shape := _declared_shape(info)) is None else (None,) * len(shape)


def _read_bodies(node: Node, opsets: dict[str, int]) -> None:
    count = len(node.inputs) - len(node.attrs[CAPTURES])
    outer = dict(zip(node.attrs[CAPTURES], node.reads[len(node.reads) - len(node.attrs[CAPTURES]) :]))
    node.attrs[CAPTURES] = tuple(name for name, value in outer.items() if value.constant is None)
    node.inputs[count:] = [outer[name] for name in node.attrs[CAPTURES]]
    if node.op == "Scan" and opsets[""] < 9:
        node.attrs[BATCHED] = 1
    given = 0 if node.op == "If" else count - (BATCHED in node.attrs)
    for role in ("then_branch", "else_branch") if node.op == "If" else ("body",):
        node.attrs[role] = body = _body(node.attrs[role], outer, opsets)
        has_results = len(body.outputs) - (node.op == "Loop") >= len(node.outputs)
        if len(body.inputs) != given + len(node.attrs[CAPTURES]) or not has_results:
            raise ModelError(f"the {role} of {describe(node)} has the wrong number of inputs or outputs")


def _captures(node: onnx.NodeProto) -> list[str]:
    """The names that a node's subgraphs take from outside."""
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {"", *(name for inner in graph.node for name in inner.output)}
        own.update(item.name for item in (*graph.input, *graph.initializer))
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
        found.update((name, None) for name in (*read, *(info.name for info in graph.output)) if name not in own)
    return list(found)


def _in_order(nodes: list[onnx.NodeProto], given: dict[str, Value]) -> Iterator[onnx.NodeProto]:
    """Producers before consumers, and otherwise in the order of the file."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or name in producers:
                raise ModelError(f"the value {name!r} is defined twice")
            producers[name] = index
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        needed = [name for name in (*node.input, *_captures(node)) if name and name not in given]
        if missing := [name for name in needed if name not in producers]:
            raise ModelError(f"node {node.name!r} ({node.op_type}) reads {missing[0]!r}, which nothing produces")
        sorter.add(index, *(producers[name] for name in needed))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(nodes[index].name or nodes[index].op_type for index in error.args[1])
        raise ModelError(f"the graph has a cycle: {cycle}") from error
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        yield nodes[index]


def _add_nodes(graph: Graph, proto: onnx.GraphProto, values: dict[str, Value], opsets: dict[str, int]) -> None:
    protos = [node for node in proto.node if not _is_constant(node)]
    value_names = Names([*values, *(name for node in protos for name in node.output)])
    node_names = Names()
    read = {name for node in protos for name in (*node.input, *_captures(node))} | {info.name for info in proto.output}
    upgrader = Upgrader(opsets[""], value_names.fresh, read)
    used = {(_domain(node.domain), node.op_type) for node in all_nodes(protos)}
    unifier = Unifier() if used & EXPANSIONS.keys() or any(needs_inference(op, opsets[""]) for _, op in used) else None
    for source in _in_order(protos, values):
        _check_attributes(source, opsets)
        node = _node(source, node_names.fresh(source.name or source.op_type), values, value_names)
        check_form(node, opsets.get(node.domain))
        if is_custom := not _is_built_in(node.domain, node.op, opsets):
            node.op, node.domain = _full_name(node.domain, node.op), ""
        elif node.domain and (node.domain, node.op) not in OPERATORS:
            node.opset = opsets.get(node.domain, 1)
        if has_bodies := (node.domain, node.op) in FLOWS:
            _read_bodies(node, opsets)
        steps = expand(node, opsets[""], value_names.fresh, read, unifier) if unifier else None
        if steps is None:
            steps = [node] if node.domain or has_bodies or is_custom else upgrader.upgrade(node)
        for new in steps:
            new.name = node.name if new is node else node_names.fresh(new.name)
            new.origins = (new.name,)
            graph.nodes.append(new)
            if unifier:
                infer_outputs(new, unifier)
    # What was inferred for the upgrades rests on guards that the graph does not have.
    for value in (value for node in graph.nodes for value in node.outputs):
        value.dtype = value.shape = value.sizes = None


def _node(proto: onnx.NodeProto, name: str, values: dict[str, Value], names: Names) -> Node:
    results = list(proto.output)
    while results and not results[-1] and not any(subgraphs(proto)):
        results.pop()
    outputs = [Value(result or names.fresh(f"{name}/unused")) for result in results]
    try:
        attrs = {attribute.name: attribute_value(attribute) for attribute in proto.attribute}
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"node {name!r} ({proto.op_type}) has a damaged attribute: {error}") from error
    if any(subgraphs(proto)):
        attrs[CAPTURES] = tuple(_captures(proto))
    inputs = [values[read] if read else None for read in (*proto.input, *attrs.get(CAPTURES, ()))]
    values.update((value.name, value) for value in outputs)
    return Node(proto.op_type, inputs, outputs, attrs, name, _domain(proto.domain))


def _check_attributes(node: onnx.NodeProto, opsets: dict[str, int]) -> None:
    """One that the operator does not have is ignored, unless it could be taken for a body or a note of Stretto's."""
    domain = _domain(node.domain)
    schema = schema_of(node.op_type, domain, opsets.get(domain)) or schema_of(node.op_type, domain)
    declared = schema.attributes if schema else {}
    for attribute in node.attribute:
        if attribute.name in declared:
            is_right = attribute.type == cast(Any, declared[attribute.name].type).value and not attribute.ref_attr_name
            is_right &= attribute.HasField("g") == (attribute.type == attribute.GRAPH) and not attribute.graphs
        else:
            is_right = not (attribute.HasField("g") or attribute.graphs or attribute.name in (CAPTURES, BATCHED))
        if not is_right:
            raise ModelError(f"node {node.name!r} ({node.op_type}) has an attribute {attribute.name!r} of a wrong type")


def check_form(node: Node, opset: int | None) -> None:
    schema = schema_of(node.op, node.domain, opset) or schema_of(node.op, node.domain)
    if schema is None:
        return
    inputs = node.inputs[: len(node.inputs) - len(node.attrs.get(CAPTURES, ()))]
    required = [index for index, formal in enumerate(schema.inputs) if formal.option == formal.option.Single]
    if not schema.min_input <= len(inputs) <= schema.max_input or not all(map(node.optional, required)):
        raise ModelError(f"{describe(node)} has the wrong number of inputs")
    if not 1 <= len(node.outputs) <= schema.max_output:
        raise ModelError(f"{describe(node)} has the wrong number of outputs")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attrs:
            raise ModelError(f"{describe(node)} lacks the attribute {name!r}")
