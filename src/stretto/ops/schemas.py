"""What the ONNX standard says about attributes and types, in Python terms."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from stretto.containers import Container

NEWEST_OPSET = defs.onnx_opset_version()
_COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn"
# The schemas name these only in prose. A key is an attribute, or else an operator with one.
_CHOICES: dict[str | tuple[str, str], str] = {
    "approximate": "none tanh",
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID ",
    "direction": "forward reverse bidirectional",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "padding_mode": "zeros border reflection",
    "reduction": "none add mul max min mean",
    ("BitShift", "direction"): "LEFT RIGHT",
    ("DepthToSpace", "mode"): "DCR CRD",
    ("GridSample", "mode"): "linear nearest cubic",
    ("Pad", "mode"): "constant reflect edge wrap",
    ("Resize", "coordinate_transformation_mode"): f"{_COORDINATES} tf_crop_and_resize",
    ("Resize", "mode"): "nearest linear cubic",
    ("RoiAlign", "coordinate_transformation_mode"): "half_pixel output_half_pixel",
    ("RoiAlign", "mode"): "avg max",
    ("SpaceToDepth", "mode"): "DCR CRD",
}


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


def attribute_conflict(op: str, attrs: Mapping[str, Any]) -> str | None:
    """What the standard has against these attributes, beyond what shape rules see."""
    for name, value in attrs.items():
        if (choices := _CHOICES.get((op, name)) or _CHOICES.get(name)) and value not in choices.split(" "):
            return f"its {name} is {value!r:.80}, and must be one of {', '.join(choices.split())}"
        if name in ("batch_dims", "output_padding", "pads") and np.min(value or 0) < 0:
            return f"its {name} must not be negative"
    return None


@lru_cache(4096)
def type_conflict(op: str, domain: str, types: tuple[tuple[int, np.dtype], ...]) -> str | None:
    """What the standard has against the inputs at these positions having these types."""
    formals = schema.inputs if (schema := schema_of(op, domain)) else []
    bound: dict[str, np.dtype] = {}
    for index, dtype in types:
        formal = formals[min(index, len(formals) - 1)]
        name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
        if f"tensor({name})" not in formal.types:
            return f"its input {formal.name} cannot be {dtype}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            return f"its input {formal.name} is {dtype}, and must be {bound[formal.type_str]} like an earlier one"
    return None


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
