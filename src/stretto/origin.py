"""Where a model comes from, and what identifies it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import xxhash

from stretto import system
from stretto.errors import OptionError
from stretto.formats import hub
from stretto.formats.edits import Edits
from stretto.formats.nnvm.files import find_params, is_graph_file
from stretto.graph import Graph

if TYPE_CHECKING:
    import onnx

    from stretto.nets import Net

Given: TypeAlias = "str | os.PathLike | bytes | onnx.ModelProto | Graph"
Source: TypeAlias = "Given | Origin"
Params: TypeAlias = "str | os.PathLike | None"
Digests: TypeAlias = Mapping[str, str | None]


class Origin:
    """A source, with the edits to make to it. ``path`` is that of its file on this machine, if it has one, and
    ``params`` that of an MXNet graph's parameters. ``name`` is the path or address as it was given.

    ``nets`` has the entries of those that replace its own. They are no part of its digest, as they are of no plan.
    """

    def __init__(
        self,
        source: Given,
        edits: Edits | None = None,
        params: Params = None,
        preprocess: Net | None = None,
        postprocess: Net | None = None,
    ) -> None:
        self.nets: dict[str, str] = {}
        if preprocess is not None or postprocess is not None:
            from stretto.nets import net_entries

            self.nets = net_entries(preprocess, postprocess)
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
        self._address, self._params_address = _address_of(source), _address_of(params)
        self._hub = hub.HubFile(self._address) if self._address else None
        self.source, self.edits = self._hub.path if self._hub else source, edits or Edits()
        self.path = Path(self.source).absolute() if isinstance(self.source, str | os.PathLike) else None
        self.json_path = self.path if self.path and is_graph_file(self.path) else None
        self.params = self._locate_params(params)

    @staticmethod
    def of(source: Source, params: Params, preprocess: Net | None, postprocess: Net | None) -> Origin:
        """The commands give the public functions an origin, which has the other three in it already."""
        return source if isinstance(source, Origin) else Origin(source, None, params, preprocess, postprocess)

    def _locate_params(self, params: Params) -> Path | None:
        if params is None:
            return self.json_path and find_params(self.json_path)
        if not (self.json_path and isinstance(params, str | os.PathLike)):
            raise OptionError("params is the path of a .params file, and goes with the path of an MXNet graph (.json)")
        return hub.HubFile(self._params_address).path if self._params_address else Path(params).absolute()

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
        return self._checkpoint(self.json_path) if self.json_path and not self.nets else self.read()

    def read(self) -> Graph:
        with system.fork_lock:
            from stretto.passes.nets import with_nets

        return with_nets(self._main_graph(), self.nets)

    def read_again(self) -> Graph:
        self.source = self.path or self.source  # The working folder may have changed.
        return self.read()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have another working folder, and no copy of a file from the Hub."""
        source = self._address or self.path or self.source
        return Origin, (source, self.edits, self._params_address or self.params), {"nets": self.nets}

    def _checkpoint(self, json_path: Path) -> Graph:
        with system.fork_lock:
            from stretto.formats.nnvm.checkpoint import read_checkpoint

        if self.edits:
            raise OptionError(f"sizes and initializers cannot be replaced in {self.path}; convert it to ONNX first")
        return read_checkpoint(json_path, self.params)

    def _main_graph(self) -> Graph:
        with system.fork_lock:
            from stretto.formats.onnx_reader import read_onnx
            from stretto.formats.onnx_source import load_source

        if isinstance(source := self._checkpoint(self.json_path) if self.json_path else self.source, Graph):
            with system.fork_lock:
                from stretto.formats.onnx_export import as_onnx
                from stretto.passes.runnable import runnable

            return as_onnx(runnable(source)) if self.json_path else runnable(source)  # A file gets ONNX's checks.
        fetch = self._hub.fetch_beside if self._hub else None
        return read_onnx(load_source(source, self.edits, fetch))


def _address_of(source: object) -> str | None:
    return source if isinstance(source, str) and source.startswith(hub.SCHEME) else None


def _digest(source: object) -> str | None:
    """A file that cannot be read has none, and gets its error later."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    if isinstance(source, Path):
        with suppress(OSError, ValueError):
            return xxhash.xxh3_128_hexdigest(system.map_file(source).data)
    return None
