"""Writing a model back as the ONNX file that it came from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from stretto.errors import StrettoError
from stretto.files import atomic_path
from stretto.formats.onnx_source import Source, may_be_packed, named_tensors
from stretto.graph import Graph

LARGEST_FILE = 2**31 - 2**20  # Protocol buffers end at 2 GiB; the rest is room for the tensors' headers.
_ALIGNMENT = 4096  # Lets other runtimes map each tensor of a weight file.


def write_onnx(graph: Graph, path: str | os.PathLike, metadata: Mapping[str, str | None]) -> None:
    """Write the model that ``graph`` was read from, with ``metadata`` added to its own. ``None`` removes an entry."""
    source: Source | None = graph.attrs.get("source")
    if source is None:
        raise StrettoError(f"cannot write {path}: the graph was not read from an ONNX model")
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    entries = {**{entry.key: entry.value for entry in model.metadata_props}, **metadata}
    helper.set_model_props(model, {key: text for key, text in entries.items() if text is not None})
    tensors = [(tensor, source.weights[name]) for name, tensor in named_tensors(model.graph) if name in source.weights]
    try:
        if model.ByteSize() + sum(array.nbytes for _, array in tensors) > LARGEST_FILE:
            _write_weight_file(Path(path), tensors)
        else:
            for tensor, array in tensors:
                tensor.raw_data = bytes(_stored(array))
        _replace(Path(path), [model.SerializeToString()])
    except OSError as error:
        raise StrettoError(f"cannot write {path}: {error.strerror}") from error


def _stored(array: np.ndarray) -> bytes | memoryview:
    return numpy_helper.from_array(array).raw_data if may_be_packed(array.dtype) else array.ravel().view(np.uint8).data


def _write_weight_file(model_path: Path, tensors: list[tuple[onnx.TensorProto, np.ndarray]]) -> None:
    """The file is named after its content, so it never replaces weights that another model needs."""
    chunks: list[bytes | memoryview] = []
    places, size, digest = [], 0, xxhash.xxh3_64()
    for _, array in tensors:
        padding, data = bytes(-size % _ALIGNMENT), _stored(array)
        chunks += padding, data
        places.append({"offset": size + len(padding), "length": len(data)})
        size += len(padding) + len(data)
    for chunk in chunks:
        digest.update(chunk)
    path = model_path.with_name(f"{model_path.name}.{digest.hexdigest()}.data")
    if not (path.is_file() and path.stat().st_size == size):
        _replace(path, chunks)
    for (tensor, _), place in zip(tensors, places):
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": path.name, **place}.items():
            tensor.external_data.add(key=key, value=str(value))


def _replace(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)
