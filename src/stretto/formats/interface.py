"""What a model file declares about itself, as JSON data that can be kept beside a compiled program."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx


def interface_of(model: onnx.ModelProto) -> dict[str, Any]:
    """``inputs``, ``optional_inputs`` and ``outputs`` list names, types and shapes. The rest is in ``metadata``."""
    graph = model.graph
    stored = {*(tensor.name for tensor in graph.initializer), *(s.values.name for s in graph.sparse_initializer)}
    return {
        "inputs": _described(info for info in graph.input if info.name not in stored),
        "optional_inputs": _described(info for info in graph.input if info.name in stored and model.ir_version >= 4),
        "outputs": _described(graph.output),
        "metadata": {
            "producer_name": model.producer_name,
            "graph_name": graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": graph.doc_string,
            "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        },
    }


def _described(infos: Iterable[onnx.ValueInfoProto]) -> list[Any]:
    return [(info.name, _spelled(info.type), declared_shape(info.type)) for info in infos]


def _spelled(kind: onnx.TypeProto) -> str:
    """As in ONNX's operator schemas: ``seq(tensor(float))``."""
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return ""


def _element(code: int) -> str:
    return {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}.get(code, "undefined")


def declared_shape(kind: onnx.TypeProto) -> list[int | str | None] | None:
    tensor = (kind.optional_type.elem_type if kind.HasField("optional_type") else kind).tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    ]
