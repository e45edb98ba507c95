"""What the ONNX standard says about attributes and types, in Python terms."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from stretto.containers import Container

NEWEST_OPSET = defs.onnx_opset_version()


@cache
def schema_of(op: str, domain: str = "", opset: int | None = None) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset or NEWEST_OPSET, domain)
    except defs.SchemaError:
        return None


@cache
def defaults(op: str, domain: str = "", opset: int | None = None) -> Mapping[str, Any]:
    attributes = schema.attributes if (schema := schema_of(op, domain, opset)) else {}
    return {name: attribute_value(a.default_value) for name, a in attributes.items() if a.default_value.type}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Lists become tuples, bytes become strings and tensors become arrays."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    return convert(helper.get_attribute_value(attribute))


def numpy_type(code: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def container_type(declared: onnx.TypeProto) -> Container | None:
    """``None`` for a tensor."""
    kind: Any = (declared.WhichOneof("value") or "").removesuffix("_type")
    if kind not in ("sequence", "optional", "map"):
        return None
    inner = declared.map_type.value_type if kind == "map" else getattr(declared, f"{kind}_type").elem_type
    key, tensor = numpy_type(declared.map_type.key_type) if kind == "map" else None, inner.tensor_type
    if not tensor.elem_type:
        return Container(kind, container_type(inner), key=key)
    ranks = frozenset([len(tensor.shape.dim)]) if tensor.HasField("shape") else None
    return Container(kind, numpy_type(tensor.elem_type), ranks, key)
