"""An ONNX file as its author wrote it, with the weights held apart as arrays."""

from __future__ import annotations

import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import xxhash
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from stretto import limits, system
from stretto.errors import ModelError
from stretto.formats.edits import Edits
from stretto.formats.onnx_vetting import check_nodes, mend_text
from stretto.ops.schemas import numpy_type

ModelSource: TypeAlias = "str | os.PathLike | bytes | onnx.ModelProto | Source"

_LARGEST_INLINE = 256  # Smaller tensors stay in the skeleton, exactly as they were.
_SMALLEST_MAPPED = 16 << 20  # A mapping holds a file descriptor, and some exporters write a file for each tensor.
_DIGEST = re.compile(r"[0-9a-f]{40,}")
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


class NotOnnxError(ModelError):
    """The data cannot be parsed as a model."""


@dataclass(frozen=True)
class Source:
    """A model whose large tensors are empty; ``weights`` has their arrays, by the name of their value.

    ``weight_files`` has the locations of its external data, relative to the model's folder, each with the digest of
    what was read there. The file may have been replaced since.
    """

    skeleton: onnx.ModelProto
    weights: dict[str, np.ndarray]
    weight_files: dict[str, str] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict) -> Source:
        return self


def load_source(source: ModelSource, edits: Edits | None = None, fetch: Callable[[str], None] | None = None) -> Source:
    """``fetch(location)`` is called before a weight file is opened."""
    if isinstance(source, Source):
        return source
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    model, files = _parse(source, path), _WeightFiles(path, fetch)
    if edits:
        _fix_sizes(model.graph, edits)
        _replace_initializers(model.graph, edits.initializers)
    weights = {}
    for name, tensor in named_tensors(model.graph):
        limits.check_shape(tensor.dims, f"the tensor {name!r}")
        if math.prod(tensor.dims) > _LARGEST_INLINE and tensor.data_type != onnx.TensorProto.STRING:
            weights[name] = to_array(tensor, name, files.take(tensor))
            for data_field in _DATA_FIELDS:
                tensor.ClearField(data_field)
    for tensor in _all_tensors(model):
        if (data := files.take(tensor)) is not None:
            tensor.raw_data = bytes(data)
    digests = {location: xxhash.xxh3_128_hexdigest(data) for location, data in sorted(files.contents.items())}
    # A message keeps the memory of cleared fields, and its copy does not.
    return Source(onnx.ModelProto.FromString(model.SerializeToString()), weights, digests)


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


def to_array(tensor: onnx.TensorProto, name: str, data: memoryview | None = None) -> np.ndarray:
    try:
        if data is not None and not may_be_packed(dtype := numpy_type(tensor.data_type)):
            array = np.frombuffer(data, dtype, math.prod(tensor.dims)).reshape(tuple(tensor.dims))
            return np.require(array, requirements=["ALIGNED"])
        if data is not None:
            tensor.raw_data = bytes(data)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the tensor {name!r} is damaged: {error}") from error


def may_be_packed(dtype: np.dtype) -> bool:
    """Whether a file may hold several elements in a byte."""
    return dtype.itemsize == 1 and dtype.kind not in "biu"


def _parse(source: str | os.PathLike | bytes | onnx.ModelProto, path: Path | None) -> onnx.ModelProto:
    label, model = str(path or "the model"), onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    else:
        try:
            size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
            limits.check(size, limits.MOST_FILE_BYTES, f"the size in bytes of {label}")
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
            if not data:
                raise NotOnnxError(f"{label} is empty")
            model.ParseFromString(data)
        except OSError as error:
            raise ModelError(f"cannot read {label}: {error.strerror}") from error
        except DecodeError as error:
            raise NotOnnxError(f"{label} is not an ONNX model, or is truncated") from error
    if not model.HasField("graph") or not (model.opset_import or 0 < model.ir_version < 3):
        raise NotOnnxError(f"{label} is not an ONNX model, or is truncated: it lacks a graph or an operator set")
    check_nodes(model)
    mend_text(model)
    return model


def _all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [*all_nodes(model.graph.node), *(node for body in model.functions for node in all_nodes(body.node))]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors))
    for sparse in (*(s for graph in graphs for s in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)):
        yield from (sparse.values, sparse.indices)


def _fix_sizes(graph: onnx.GraphProto, edits: Edits) -> None:
    denoted = {denotation.upper(): size for denotation, size in edits.denoted_sizes.items()}
    for info in graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if (size := edits.named_sizes.get(dim.dim_param, denoted.get(dim.denotation.upper()))) is not None:
                if dim.HasField("dim_value") and dim.dim_value not in (size, -1):
                    raise ModelError(f"{dim.denotation} of input {info.name!r} is {dim.dim_value}; it cannot be {size}")
                dim.dim_value = size


def _replace_initializers(graph: onnx.GraphProto, arrays: dict[str, np.ndarray]) -> None:
    """Names that the model lacks are skipped, since several models may be read with the same edits."""
    for tensor in graph.initializer:
        if tensor.name in arrays:
            new = numpy_helper.from_array(arrays[tensor.name], tensor.name)
            if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
                expected = f"{numpy_type(tensor.data_type)} {[*tensor.dims]}"
                raise ModelError(f"the array that replaces the initializer {tensor.name!r} must be {expected}")
            tensor.CopyFrom(new)


class _WeightFiles:
    """A model's external data. Large files are mapped, so their tensors take no memory of the process's own."""

    def __init__(self, model_path: Path | None, fetch: Callable[[str], None] | None) -> None:
        self._model_path, self._fetch = model_path, fetch
        self.contents: dict[str, memoryview] = {}

    def take(self, tensor: onnx.TensorProto) -> memoryview | None:
        """A tensor's data, if it is in a weight file. The link is dropped."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            if location not in self.contents:
                self.contents[location] = self._open(location)
            offset, item_size = int(entries.get("offset", 0)), numpy_type(tensor.data_type).itemsize
            available = len(self.contents[location]) - offset
            needed = math.prod(tensor.dims) * item_size
            length = int(entries.get("length", needed if item_size > 1 else min(needed, max(available, 1))))
            if offset < 0 or length < 0:
                raise ValueError("a negative offset or length")
        except (ValueError, KeyError) as error:
            problem = f"the tensor {tensor.name!r} has a damaged link to its weight file {location!r}"
            raise ModelError(problem) from error
        if length > available:
            raise ModelError(f"the weight file {location} is too short: it ends before the tensor {tensor.name!r} does")
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return self.contents[location][offset : offset + length]

    def _open(self, location: str) -> memoryview:
        if (model_path := self._model_path) is None:
            raise ModelError(f"the model keeps weights in the file {location!r}; give its path so that it can be found")
        path = model_path.parent / location
        try:
            if not _lies_with(path, model_path):
                raise ModelError(f"the weight file {location!r} lies outside the model's folder")
            if self._fetch:
                self._fetch(location)
            if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe or a device might never end.
                raise ModelError(f"the weight file {path} is not an ordinary file")
            is_large = path.stat().st_size >= _SMALLEST_MAPPED
            return system.map_file(path).data if is_large else memoryview(path.read_bytes())
        except OSError as error:
            raise ModelError(f"cannot read the weight file {path}: {error.strerror}") from error
        except RuntimeError as error:
            raise ModelError(f"cannot read the weight file {path}: its links go round in a circle") from error


def _lies_with(path: Path, model_path: Path) -> bool:
    """Model hubs link a model and its weights into one folder elsewhere, whose entries may be links in their turn.
    Those may lead anywhere, but only to a file that is named after its content, as none that holds a secret is."""
    if path.is_symlink() and model_path.is_symlink():
        folders = {(link.parent / link.readlink()).parent.resolve() for link in (path, model_path)}
        if len(folders) == 1 and _DIGEST.fullmatch(path.resolve().name):
            return True
    return any(map(path.resolve().is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent)))
