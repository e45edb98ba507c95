"""Layers in float16, computed in float32. Results are rounded only where the model casts or returns them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stretto.graph import Graph, Node, Value
from stretto.ops import ELEMENTWISE
from stretto.ops.fallback import CAPTURES
from stretto.ops.registry import find
from stretto.passes.editor import Editor, Rewrite
from stretto.passes.quantizers import cast

_MIND_THE_TYPE = ("Cast", "CastLike", "BitCast", "QuantizeLinear", "QLinearMatMul")
_NO_ARITHMETIC = ("Shape", "Size", "DequantizeLinear", *ELEMENTWISE)


def widen_halves(graph: Graph) -> None:
    """Change an inferred graph, unless it only moves its float16 values and maps them one by one, as kernels can."""
    if any(_can_widen(node) and node.op not in _NO_ARITHMETIC and not _moves(node) for node in graph.nodes):
        Editor(graph).sweep([_widening()])


def _widening() -> Rewrite:
    roundings: set[Node | None] = set()
    constants: dict[Value, Value] = {}

    def widen(edit: Editor, node: Node) -> Sequence[Value] | None:
        def wide(value: Value | None) -> Value | None:
            if value is None or not _is_half(value):
                return value
            if value.producer and value.producer in roundings:
                return value.producer.input(0)
            if value.constant is not None and value not in constants:
                constants[value] = edit.constant(value.constant, np.float32)
            return constants.get(value) or cast(edit, value, "float32")

        if not _can_widen(node) or (_moves(node) and not any(value.producer in roundings for value in node.reads)):
            return None
        results = edit.add_several(
            len(node.outputs), node.op, *map(wide, node.inputs), domain=node.domain, **node.attrs
        )
        for index, old in enumerate(node.outputs):
            if _is_half(old) and not _is_half(results[index]):
                results[index] = cast(edit, results[index], "float16")
                roundings.add(results[index].producer)
        return results

    return widen


def _is_half(value: Value) -> bool:
    return value.dtype is not None and value.dtype == np.float16


def _moves(node: Node) -> bool:
    return (operator := find(node)) is not None and operator.moves


def _can_widen(node: Node) -> bool:
    is_typed = all(value.dtype is not None and value.container is None for value in (*node.reads, *node.outputs))
    is_plain = find(node) is not None and CAPTURES not in node.attrs and node.op not in _MIND_THE_TYPE
    return is_typed and is_plain and any(map(_is_half, node.reads))
