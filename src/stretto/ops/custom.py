"""Operators that plug-ins define.

In a graph, their nodes have no domain, and the operator's full name, as in ``com.example.Swish``. So no rule that goes
by name can take one for a standard operator.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto import plugins
from stretto.graph import Node, Shape
from stretto.ops.registry import OPERATORS, Operator
from stretto.ops.unifier import Unifier

CUSTOM = "custom_operators"  # The graph attribute that has the mark of each one that the model uses.


def adopt(name: str) -> plugins.Mark | None:
    """Enter a plug-in's operator into the table, if there is one of that name."""
    if not (plugin := plugins.find(name)) or not issubclass(meaning := plugin.cls, plugins.Operator):
        return None

    def rule(node: Node, unifier: Unifier, *shapes: Shape | None) -> list[Any]:
        found = _for_each_output(node, meaning(node.attrs).shapes(*shapes))
        return [shape and tuple(unifier.unknown() if size is None else size for size in shape) for shape in found]

    def dtypes(node: Node, types: list[Any]) -> list[Any]:
        found = _for_each_output(node, meaning(node.attrs).dtypes(*types))
        return [None if dtype is None else np.dtype(dtype) for dtype in found]

    def reference(*arrays: Any, node: Node) -> tuple[Any, ...]:
        results = meaning(node.attrs).compute(*arrays)
        return tuple(_counted(node, results if isinstance(results, list | tuple) else [results]))

    OPERATORS["", name] = Operator(rule, reference, dtypes)
    return plugin.mark


def _for_each_output(node: Node, found: Any) -> list[Any]:
    return _counted(node, found) if isinstance(found, list) else [found] * len(node.outputs)


def _counted(node: Node, results: Any) -> list[Any]:
    if len(results) < len(node.outputs):
        raise ValueError(f"it has {len(node.outputs)} outputs, and its plug-in gives {len(results)}")
    return results[: len(node.outputs)]
