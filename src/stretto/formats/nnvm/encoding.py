"""What NNVM's JSON has no place for, as JSON text that fits into its string attributes."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its types)
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from stretto.containers import Container
from stretto.graph import Expr, Formula, Graph, Guard, Term, View
from stretto.graph.dims import Call

EXTRAS = "__stretto__"  # The attribute of a node or graph for all the rest. MXNet ignores names of this form.
SEPARATOR, ONNX_DOMAIN = "::", "ai.onnx"  # MXNet's operators have bare names. Others are like ai.onnx::Conv.
# The fields of nodes and values that are among the extras, with their types.
NODE_FIELDS: dict[str, Any] = {"epilogue": Formula, "origins": tuple, "opset": int, "mutates": tuple, "notes": dict}
VALUE_FIELDS: dict[str, Any] = {
    "name": str, "dtype": np.dtype, "shape": tuple, "constant": np.ndarray, "sizes": np.ndarray,
    "container": Container, "notes": dict,
}  # fmt: skip

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, set, frozenset)}
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Call, Container, Expr, Formula, Guard, Term, View)}
_MESSAGES = {kind.__name__: kind for kind in (onnx.GraphProto, onnx.SparseTensorProto, onnx.TypeProto)}


def output_names(name: str, count: int) -> list[str]:
    """MXNet's names for the outputs of a node."""
    return [f"{name}_output"] if count == 1 else [f"{name}_output{index}" for index in range(count)]


def encode(item: Any, bodies: list[Graph] | None = None) -> str:
    """A tuple is an array. Types that JSON lacks are objects with the key ``$type``. Graphs go into ``bodies``."""

    def plain(item: Any) -> Any:
        kind = type(item).__name__
        if isinstance(item, np.generic):
            return {"$scalar": plain(np.asarray(item))}
        if item is None or isinstance(item, str | int | float):
            return item
        if isinstance(item, tuple):
            return [*map(plain, item)]
        if isinstance(item, list | set | frozenset):
            return {f"${kind}": [*map(plain, item if isinstance(item, list) else sorted(item, key=repr))]}
        if isinstance(item, Mapping):
            if all(type(key) is str and not key.startswith("$") for key in item):
                return {key: plain(each) for key, each in item.items()}
            return {"$dict": plain(tuple(item.items()))}
        if isinstance(item, bytes):
            return {"$bytes": base64.b64encode(item).decode()}
        if isinstance(item, np.dtype):
            return {"$dtype": item.str if item.kind in "SU" else item.name}
        if isinstance(item, np.ndarray):
            return {
                "$array": plain((item.dtype, item.shape, tuple(item.flat) if item.dtype == object else item.tobytes()))
            }
        if isinstance(item, Graph) and bodies is not None:
            bodies.append(item)
            return {"$subgraph": len(bodies) - 1}
        if kind in _RECORDS:
            return {f"${kind}": [plain(getattr(item, field.name)) for field in dataclasses.fields(item)]}
        if kind in _MESSAGES:
            return {f"${kind}": plain(item.SerializeToString(deterministic=True))}
        raise TypeError(f"a {kind} cannot be written as JSON")

    return json.dumps(plain(item))


def decode(text: str, bodies: Sequence[Graph] = ()) -> Any:
    """Only the types above are ever made, and no array is larger than its text."""

    def build(data: Any) -> Any:
        if not isinstance(data, dict):
            return tuple(map(build, data)) if isinstance(data, list) else data
        if not any(key.startswith("$") for key in data):
            return {key: build(each) for key, each in data.items()}
        ((tag, content),) = data.items()
        kind, content = tag[1:], build(content)
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](content)
        if kind in _RECORDS:
            record = _RECORDS[kind](*content)
            repr(record)  # It fails if the parts of a size are of the wrong types.
            return record
        if kind in _MESSAGES:
            return _MESSAGES[kind].FromString(content)
        makers: dict[str, Callable[[Any], Any]] = {
            "scalar": lambda array: array[()],
            "dict": dict,
            "bytes": lambda text: base64.b64decode(text, validate=True),
            "dtype": _dtype,
            "array": lambda parts: _array(*parts),
            "subgraph": bodies.__getitem__,
        }
        return makers[kind](content)

    try:
        return build(json.loads(text))
    except (TypeError, LookupError, AttributeError, SyntaxError, DecodeError) as error:
        raise ValueError(f"{text!r:.80} is damaged") from error


def _dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(str(name))).fields or dtype.shape:
        raise TypeError(name)
    return dtype


def _array(dtype: np.dtype, shape: tuple[int, ...], content: Any) -> np.ndarray:
    array = (np.fromiter(content, object) if dtype.hasobject else np.frombuffer(content, dtype)).reshape(shape)
    array.flags.writeable = False
    return array
