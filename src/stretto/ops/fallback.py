"""Operators that Stretto does not define, through ONNX's own inference and reference."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from stretto import system
from stretto.errors import InputError, ModelError
from stretto.graph import Dim, Expr, Node, Shape, Value
from stretto.ops.registry import describe
from stretto.ops.schemas import NEWEST_OPSET, numpy_type, schema_of
from stretto.ops.unifier import Unifier, integers

CAPTURES = "captures"  # The attribute that lists the names by which subgraphs know a node's trailing inputs.
REFUSED = {("ai.onnx.preview.training", "Gradient")}  # It has no reference, and differentiates the graph around it.
_LARGEST_PARAMETER = 1024  # ONNX's inference reads shapes and axes, never weights.
_TRIAL_SIZE = 1680  # Has many divisors, so that most rules accept it.
_Dimension = onnx.TensorShapeProto.Dimension

_evaluators: WeakKeyDictionary[Node, Any] = WeakKeyDictionary()


def infer(node: Node, unifier: Unifier) -> tuple[list[np.dtype | None], list[Shape | None]]:
    """The types and shapes of a node's outputs, as far as ONNX can tell."""
    shapes = {value: unifier.shape(value) for value in node.inputs if value}
    labels = {size: f"stretto {size}" for shape in shapes.values() for size in shape or () if isinstance(size, Expr)}
    sizes = {label: size for size, label in labels.items()}
    try:
        found = _infer(node, shapes, labels)
    except ValueError:
        # A subgraph may be invalid for sizes at which it never runs.
        if not labels and CAPTURES not in node.attrs and None not in shapes.values():
            raise
        return [None] * len(node.outputs), [None] * len(node.outputs)
    # Some of ONNX's rules read an open size as 0, so a number counts only if it survives a trial with numbers.
    trial = found
    if labels:
        with suppress(ValueError):
            trial = _infer(node, shapes, dict.fromkeys(labels, _TRIAL_SIZE))

    def size_of(dim: _Dimension, tried: _Dimension | None) -> Dim:
        if dim.HasField("dim_value") and dim == tried and dim.dim_value >= bool(labels):
            return dim.dim_value
        return sizes.get(dim.dim_param, unifier.unknown())

    def shape_of(tensor: onnx.TypeProto.Tensor, tried: onnx.TypeProto.Tensor) -> Shape | None:
        return tuple(map(size_of, tensor.shape.dim, chain(tried.shape.dim, repeat(None))))

    return (
        [numpy_type(tensor.elem_type) if tensor.elem_type else None for tensor in found],
        [shape_of(tensor, tried) if tensor.HasField("shape") else None for tensor, tried in zip(found, trial)],
    )


def _infer(node: Node, shapes: dict[Value, Shape | None], labels: Mapping[Any, Any]) -> list[onnx.TypeProto.Tensor]:
    """ONNX's verdict, with open sizes replaced by their labels."""
    found: dict[str, onnx.TypeProto] = {}
    schema = schema_of(node.op, node.domain, node.opset)
    if schema and all(value.dtype is not None for value in shapes):
        inputs = {name: value for name, value in zip(_input_names(node), node.inputs) if value}
        types = {name: _type_proto(value, shapes[value], labels) for name, value in inputs.items()}
        data = {name: tensor for name, value in inputs.items() if (tensor := _parameter(value)) is not None}
        imports = [helper.make_opsetid(*entry) for entry in _opsets(node).items()]
        try:
            found = shape_inference.infer_node_outputs(schema, _node_proto(node), types, data, opset_imports=imports)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(str(error)) from error
    return [found.get(name, onnx.TypeProto()).tensor_type for name in _output_names(node)]


def run(node: Node, arrays: list[Any]) -> list[Any]:
    feed = {name: array for name, array in zip(_input_names(node), arrays) if name}
    with warnings.catch_warnings(action="ignore"):
        if node not in _evaluators:
            _evaluators[node] = _evaluator(node, feed)
        try:
            results = _evaluators[node].run(None, feed)
        except Exception as error:  # The reference raises every kind.
            raise InputError(f"{describe(node)} failed in onnx.reference: {error}") from error
    return [_conform(result, value) for result, value in zip(results, node.outputs)]


def _conform(result: Any, value: Value) -> Any:
    """The reference sometimes returns scalars, wider types or other ranks, and sequences of its inputs' views."""
    if isinstance(result, list):
        return [*map(np.array, result)]
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result, value.dtype)
    if value.shape is not None and len(value.shape) != result.ndim:
        return result.reshape([size if isinstance(size, int) else -1 for size in value.shape])
    return result


def _evaluator(node: Node, feed: dict[str, Any]) -> Any:
    with system.fork_lock:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and most models never need it.

    def declare(name: str, array: Any = None) -> onnx.ValueInfoProto:
        if isinstance(array, np.ndarray):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        return helper.make_empty_tensor_value_info(name)

    inputs, outputs = [declare(*entry) for entry in feed.items()], [*map(declare, _output_names(node))]
    try:
        return ReferenceEvaluator(helper.make_graph([_node_proto(node)], "", inputs, outputs), opsets=_opsets(node))
    except (RuntimeError, NotImplementedError) as error:
        raise ModelError(f"{describe(node)} has no implementation in Stretto or in onnx.reference") from error


def _opsets(node: Node) -> dict[str, int]:
    newest = {"": NEWEST_OPSET, "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    return newest | {node.domain: node.opset or newest.get(node.domain, 1)}


def _input_names(node: Node) -> list[str]:
    captures = node.attrs.get(CAPTURES, ())
    own = node.inputs[: len(node.inputs) - len(captures)]
    return [*(f"stretto input {index}" if value else "" for index, value in enumerate(own)), *captures]


def _output_names(node: Node) -> list[str]:
    return [f"stretto output {index}" for index in range(len(node.outputs))]


def _node_proto(node: Node) -> onnx.NodeProto:
    inputs = _input_names(node)[: len(node.inputs) - len(node.attrs.get(CAPTURES, ()))]
    proto = helper.make_node(node.op, inputs, _output_names(node), domain=node.domain)
    schema = schema_of(node.op, node.domain, node.opset)
    for name, declared in (schema.attributes if schema else {}).items():
        if (value := node.attrs.get(name)) is not None:
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(name, value, attr_type=cast(Any, declared.type).value))
    return proto


def _type_proto(value: Value, shape: Shape | None, labels: Mapping[Any, Any]) -> onnx.TypeProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_type_proto(kind, None if shape is None else [labels.get(size, size) for size in shape])


def _parameter(value: Value) -> onnx.TensorProto | None:
    if value.constant is not None:
        return numpy_helper.from_array(value.constant) if value.constant.size <= _LARGEST_PARAMETER else None
    if value.sizes is not None and integers(value) is not None:
        return numpy_helper.from_array(value.sizes.astype(value.dtype))
    return None
