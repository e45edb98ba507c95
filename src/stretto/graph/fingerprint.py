"""Recognising a graph again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from stretto.graph.core import Graph, Value


def fingerprint(graph: Graph) -> str:
    """A hash of a graph's structure, attributes and weights, but not of its metadata or the nets that are in that."""
    graph, digest = graph.attrs.get("main", graph), xxhash.xxh3_128()

    def add(item: Any) -> None:
        if isinstance(item, np.ndarray):
            add((str(item.dtype), item.shape))
            digest.update(repr(item.tolist()).encode() if item.dtype == object else item.ravel().view(np.uint8).data)
        elif isinstance(item, Graph):
            add(fingerprint(item))
        elif isinstance(item, tuple | list):
            digest.update(b"[%d" % len(item))
            for element in item:
                add(element)
        else:
            digest.update(item.SerializeToString() if hasattr(item, "SerializeToString") else f"{item!r},".encode())

    def names(values: Iterable[Value | None]) -> str:
        return repr([value and value.name for value in values])

    add([(value.name, str(value.dtype), value.shape, graph.defaults.get(value.name)) for value in graph.inputs])
    for node in graph.nodes:
        add((node.domain, node.op, node.opset, sorted(node.attrs.items()), node.epilogue))
        add((names(node.inputs), names(node.extras), names(node.outputs)))
    add(names(graph.outputs))
    used = dict.fromkeys([*(value for node in graph.nodes for value in node.reads), *graph.outputs])
    add([value.constant for value in used if value.constant is not None])
    return digest.hexdigest()
