"""Standing in for the ``onnxruntime`` package."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stretto.onnxruntime import session

NAME = "onnxruntime"
VERSION = "1.32.0"  # The release of ONNX Runtime whose interface is followed. Packages compare it.
SUBMODULES = ("capi", "capi._pybind_state", "capi.onnxruntime_inference_collection", "capi.onnxruntime_pybind11_state")


def install(record: str | os.PathLike | None = None) -> None:
    """Make later imports of ``onnxruntime`` in this process give ``stretto.onnxruntime``.

    With ``record``, later sessions keep their models and some feeds in that folder, for ``stretto tune FOLDER``.
    """
    package = sys.modules[f"stretto.{NAME}"]
    if sys.modules.get(NAME) not in (None, package):
        warnings.warn("onnxruntime is already imported, and modules that hold it will go on using it", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
        del sys.modules[name]
    sys.modules[NAME] = package
    for name in SUBMODULES:
        sys.modules[f"{NAME}.{name}"] = importlib.import_module(f"{package.__name__}.{name}")
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    session.record_folder = None if record is None else Path(record).absolute()


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: {NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    """Answers ``importlib.metadata.version("onnxruntime")``, by which some packages decide that it is there."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if context and context.name == NAME:
            yield _Distribution()


_FINDER = _Finder()
