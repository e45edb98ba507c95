"""Where a model comes from, and what identifies it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import xxhash

from stretto import system
from stretto.errors import ModelError, OptionError
from stretto.formats import hub
from stretto.formats.edits import Edits
from stretto.formats.nnvm.files import Checkpoint, find_params, is_graph_file
from stretto.graph import Graph

if TYPE_CHECKING:
    import onnx

    from stretto.nets import Net

Source: TypeAlias = "str | os.PathLike | bytes | onnx.ModelProto | Graph"
Params: TypeAlias = "str | os.PathLike | None"
Digests: TypeAlias = Mapping[str, str | None]


class Origin:
    """A source, with the edits to make to it. ``path`` is that of its file on this machine, if it has one, and
    ``params`` that of an MXNet graph's parameters.

    ``nets`` has the entries of those that replace its own. They are no part of its digest, as they are of no plan.
    """

    def __init__(
        self,
        source: Source,
        edits: Edits | None = None,
        params: Params = None,
        preprocess: Net | None = None,
        postprocess: Net | None = None,
    ) -> None:
        self.nets: dict[str, str] = {}
        if preprocess is not None or postprocess is not None:
            from stretto.nets import net_entries

            self.nets = net_entries(preprocess, postprocess)
        if isinstance(source, Checkpoint):
            source, params = source.graph, params or source.params
        self._hub = _on_hub(source)
        self.source, self.edits = self._hub.path if self._hub else source, edits or Edits()
        self.path = Path(self.source).absolute() if isinstance(self.source, str | os.PathLike) else None
        self.json_path = self.path if self.path and is_graph_file(self.path) else None
        self.params = self._locate_params(params)
        if self.json_path and self.params:
            self.source = Checkpoint(self.json_path, self.params)

    def _locate_params(self, params: Params) -> Path | None:
        if params is None:
            return self.json_path and find_params(self.json_path)
        if not (self.json_path and isinstance(params, str | os.PathLike)):
            raise OptionError("params is the path of a .params file, and goes with the path of an MXNet graph (.json)")
        return remote.path if (remote := _on_hub(params)) else Path(params).absolute()

    def digest(self) -> str | None:
        """Of the content and the edits. Objects in memory have none, since they can change."""
        digest = _digest(self.path or self.source)
        if digest and self.params:
            digest = (weights := _digest(self.params)) and _digest(f"{digest} {weights}".encode())
        if not (digest and (edits := self.edits)):
            return digest
        arrays = [(name, a.dtype.name, a.shape, _digest(a.tobytes())) for name, a in sorted(edits.initializers.items())]
        sizes = sorted(edits.named_sizes.items()), sorted(edits.denoted_sizes.items())
        return _digest(repr((digest, sizes, arrays)).encode())

    def weight_digests(self, locations: Iterable[str]) -> Digests:
        return {name: _digest(self.path and self.path.parent / name) for name in locations}

    def read_as_written(self) -> Graph:
        """Like ``read``, but MXNet's nodes keep their own operators unless nets are given."""
        if self.nets or not self.json_path:
            return self.read()
        from stretto.formats.nnvm.checkpoint import read_checkpoint

        if self.edits:
            raise OptionError(f"sizes and initializers cannot be replaced in {self.path}; convert it to ONNX first")
        return read_checkpoint(self.json_path, self.params)

    def read(self) -> Graph:
        from stretto.passes.nets import with_nets

        return with_nets(self._main_graph(), self.nets)

    def _main_graph(self) -> Graph:
        from stretto.formats.onnx_reader import read_onnx
        from stretto.formats.onnx_source import load_source

        if isinstance(self.source, Graph) or self.json_path:
            from stretto.formats.onnx_export import as_onnx
            from stretto.passes.runnable import runnable

            graph = runnable(self.source if isinstance(self.source, Graph) else self.read_as_written())
            return as_onnx(graph) if self.json_path else graph  # So a file gets the checks of an ONNX model.
        fetch = self._hub.fetch_beside if self._hub else None
        return read_onnx(load_source(self.source, self.edits, fetch))

    def read_unchanged(self, digest: str | None, weight_digests: Digests) -> Graph:
        self.source = self.path or self.source  # The working folder may have changed.
        graph = self.read()
        if self.digest() != digest or self.weight_digests(weight_digests) != weight_digests:
            raise ModelError(f"{self.path} has changed since it was loaded; load it again")
        return graph


def _on_hub(source: object) -> hub.HubFile | None:
    return hub.HubFile(source) if isinstance(source, str) and source.startswith(hub.SCHEME) else None


def _digest(source: object) -> str | None:
    """A file that cannot be read has none, and gets its error later."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    if isinstance(source, Path):
        with suppress(OSError, ValueError):
            return xxhash.xxh3_128_hexdigest(system.map_file(source).data)
    return None
