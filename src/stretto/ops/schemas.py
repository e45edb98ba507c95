"""What the ONNX standard says about attributes and types, in Python terms."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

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
