"""Where a model comes from, and what identifies it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import xxhash

from stretto import system
from stretto.errors import ModelError
from stretto.formats import hub
from stretto.formats.edits import Edits
from stretto.graph import Graph

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike | bytes | onnx.ModelProto | Graph"
Digests: TypeAlias = Mapping[str, str | None]


class Origin:
    """A source, with the edits to make to it. ``path`` is that of its file on this machine, if it has one."""

    def __init__(self, source: Source, edits: Edits | None = None) -> None:
        self._hub = hub.HubFile(source) if isinstance(source, str) and source.startswith(hub.SCHEME) else None
        self.source, self.edits = self._hub.path if self._hub else source, edits or Edits()
        self.path = Path(self.source).absolute() if isinstance(self.source, str | os.PathLike) else None

    def digest(self) -> str | None:
        """Of the content and the edits. Objects in memory have none, since they can change."""
        digest = _digest(self.path or self.source)
        if not (digest and (edits := self.edits)):
            return digest
        arrays = [(name, a.dtype.name, a.shape, _digest(a.tobytes())) for name, a in sorted(edits.initializers.items())]
        sizes = sorted(edits.named_sizes.items()), sorted(edits.denoted_sizes.items())
        return _digest(repr((digest, sizes, arrays)).encode())

    def weight_digests(self, locations: Iterable[str]) -> Digests:
        return {name: _digest(self.path and self.path.parent / name) for name in locations}

    def read(self) -> Graph:
        from stretto.formats.onnx_reader import read_onnx
        from stretto.formats.onnx_source import load_source

        if isinstance(self.source, Graph):
            from stretto.passes.runnable import runnable

            return runnable(self.source)
        fetch = self._hub.fetch_beside if self._hub else None
        return read_onnx(load_source(self.source, self.edits, fetch))

    def read_unchanged(self, digest: str | None, weight_digests: Digests) -> Graph:
        self.source = self.path or self.source  # The working folder may have changed.
        graph = self.read()
        if self.digest() != digest or self.weight_digests(weight_digests) != weight_digests:
            raise ModelError(f"{self.path} has changed since it was loaded; load it again")
        return graph


def _digest(source: object) -> str | None:
    """A file that cannot be read has none, and gets its error later."""
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    if isinstance(source, Path):
        with suppress(OSError, ValueError):
            return xxhash.xxh3_128_hexdigest(system.map_file(source).data)
    return None
