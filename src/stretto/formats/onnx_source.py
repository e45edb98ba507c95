"""An ONNX file as its author wrote it, with the weights held apart as arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from stretto.errors import ModelError
from stretto.ops.schemas import numpy_type

ModelSource: TypeAlias = str | os.PathLike | bytes | onnx.ModelProto

_LARGEST_INLINE = 256  # Smaller tensors stay in the skeleton, exactly as they were.
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


@dataclass(frozen=True)
class Source:
    """A model whose large tensors are empty; ``weights`` has their arrays, by the name of their value.

    ``weight_files`` has the locations of its external data, relative to the model's folder.
    """

    skeleton: onnx.ModelProto
    weights: dict[str, np.ndarray]
    weight_files: tuple[str, ...] = ()

    def __deepcopy__(self, memo: dict) -> Source:
        return self


def load_source(source: ModelSource) -> Source:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    model = _parse(source, path)
    links = (entry for tensor in _all_tensors(model) for entry in tensor.external_data)
    weight_files = tuple(sorted({entry.value for entry in links if entry.key == "location"}))
    weights = {}
    for name, tensor in named_tensors(model.graph):
        if math.prod(tensor.dims) > _LARGEST_INLINE and tensor.data_type != onnx.TensorProto.STRING:
            weights[name] = to_array(tensor, name, _external_bytes(tensor, path))
            for field in _DATA_FIELDS:
                tensor.ClearField(field)
    for tensor in _all_tensors(model):
        if (data := _external_bytes(tensor, path)) is not None:
            tensor.raw_data = data
    # A message keeps the memory of cleared fields, and its copy does not.
    return Source(onnx.ModelProto.FromString(model.SerializeToString()), weights, weight_files)


def named_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The initializers and the tensors of Constant nodes, with the names of their values."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx") and node.output:
            yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.HasField("t"))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def to_array(tensor: onnx.TensorProto, name: str, data: bytes | None = None) -> np.ndarray:
    try:
        if data is not None and (dtype := numpy_type(tensor.data_type)).itemsize > 1:
            return np.frombuffer(data, dtype, math.prod(tensor.dims)).reshape(tuple(tensor.dims))
        if data is not None:  # Some one-byte types are packed.
            tensor.raw_data = data
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the tensor {name!r} is damaged: {error}") from error


def _parse(source: ModelSource, path: Path | None) -> onnx.ModelProto:
    label, model = str(path or "the model"), onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    else:
        try:
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
            if not data:
                raise ModelError(f"{label} is empty")
            model.ParseFromString(data)
        except OSError as error:
            raise ModelError(f"cannot read {label}: {error.strerror}") from error
        except DecodeError as error:
            raise ModelError(f"{label} is not an ONNX model, or is truncated") from error
    if not model.HasField("graph") or not (model.opset_import or 0 < model.ir_version < 3):
        raise ModelError(f"{label} is not an ONNX model, or is truncated: it lacks a graph or an operator set")
    return model


def _all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [*all_nodes(model.graph.node), *(node for body in model.functions for node in all_nodes(body.node))]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors))
    for sparse in (*(s for graph in graphs for s in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)):
        yield from (sparse.values, sparse.indices)


def _external_bytes(tensor: onnx.TensorProto, model_path: Path | None) -> bytes | None:
    """Read a tensor's data from its weight file, if it has one, and drop the link."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise ModelError(f"the model keeps weights in the file {location!r}; give its path so that they can be found")
    path = model_path.parent / location
    try:
        # Model hubs link a model and its weights into one folder elsewhere.
        if not any(map(path.resolve().is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
            raise ModelError(f"the weight file {location!r} lies outside the model's folder")
        offset, item_size = int(entries.get("offset", 0)), numpy_type(tensor.data_type).itemsize
        available = path.stat().st_size - offset
        needed = math.prod(tensor.dims) * item_size
        length = int(entries.get("length", needed if item_size > 1 else min(needed, max(available, 1))))
        if length > available:
            raise ModelError(f"the weight file {path} is too short: it ends before the tensor {tensor.name!r} does")
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(length)
    except OSError as error:
        raise ModelError(f"cannot read the weight file {path}: {error.strerror}") from error
    except (ValueError, KeyError) as error:
        raise ModelError(f"the tensor {tensor.name!r} has a damaged link to its weight file {location!r}") from error
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return data
