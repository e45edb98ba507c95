"""The two files of an MXNet checkpoint. The cache needs their paths, so this imports neither ONNX nor the operators."""

from __future__ import annotations

import re
from pathlib import Path

from stretto.errors import ModelError


def is_graph_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def find_params(graph: Path) -> Path | None:
    """The ``.params`` file that is named after a graph, or else the one beside it that is named after no other."""
    try:
        files = sorted(path for path in graph.parent.iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):  # Reading the graph reports it.
        return None
    candidates = [path for path in files if path.suffix.lower() == ".params"]
    taken = {_prefix(path) for path in files if is_graph_file(path)}
    found = [path for path in candidates if _prefix(graph) in _prefixes(path)]
    found = found or [path for path in candidates if taken.isdisjoint(_prefixes(path))]
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:8]) + ", …" * (len(found) > 8)
        raise ModelError(f"several .params files lie beside {graph} ({names}); choose one with --params or params=")
    return found[0] if found else None


def _prefix(graph: Path) -> str:
    return graph.stem.removesuffix("-symbol")


def _prefixes(params: Path) -> tuple[str, str]:
    """With and without what may be the number of an epoch."""
    return params.stem, re.sub(r"-\d+$", "", params.stem)
