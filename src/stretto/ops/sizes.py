"""Following shape arithmetic: the content of small integer tensors, in terms of open sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from stretto.errors import InputError
from stretto.graph import Dim, Expr, Node, dims
from stretto.ops.evaluation import evaluate
from stretto.ops.fractions import MOST_ELEMENTS, truncated
from stretto.ops.registry import find
from stretto.ops.unifier import Unifier, content, integers


def propagate_sizes(node: Node, unifier: Unifier) -> None:
    """Set ``sizes`` on the outputs of an inferred node."""
    results = _compute(node, unifier) if node.epilogue is None and all(map(_is_small, node.outputs)) else None
    for index, value in enumerate(node.outputs):
        elements: Any = [None] if results is None else np.asarray(results[index], object).ravel().tolist()
        if None in elements or any(dims.scale(size) >> 64 for size in elements):  # The run would wrap it around.
            value.sizes = None
        else:
            sizes = [unifier.canonical(size) if isinstance(size, Expr) else int(size) for size in elements]
            value.sizes = np.array(sizes, object).reshape(np.array(value.dims, int))


def _is_small(value: Any) -> bool:
    if not value.is_sized or value.dtype.kind not in "biu" or not all(isinstance(size, int) for size in value.shape):
        return False
    return math.prod(value.shape) <= MOST_ELEMENTS


def _compute(node: Node, unifier: Unifier) -> list[Any] | None:
    if (operator := find(node)) is None:
        return None
    if node.op == "Sizes":
        return [node.attrs["sizes"]]
    if node.op in ("Shape", "Size"):
        if (shape := node.input(0).shape) is None:
            return None
        if node.op == "Shape":
            return [shape[node.attrs["start"] : node.attrs.get("end")]]
        return [None if None in shape else dims.product(size for size in shape if size is not None)]
    if node.op == "Cast" and node.output.dtype in (np.int32, np.int64) and content(node.input(0)) is None:
        return [truncated(node.input(0), unifier)]
    known = {value: elements for value in node.reads if (elements := content(value)) is not None}
    if len(known) < len(set(node.reads)):
        return None
    is_open = {value for value in known if value.constant is None and integers(value) is None}
    arrays = {v: elements if v in is_open else elements.astype(v.dtype, copy=False) for v, elements in known.items()}
    if not is_open:
        try:
            return evaluate(node, arrays)
        except InputError:  # The run reports it, if it ever needs this node.
            return None
    operands = [None if value is None else arrays[value] for value in node.inputs]
    if node.op in ("Cast", "CastLike"):
        return [operands[0]] if node.output.dtype in (np.int32, np.int64) else None
    if operator.moves and (node.op == "Concat" or is_open.isdisjoint(node.inputs[1:])):
        moved = operator.call(node, operands, {"symbols": {}})
        return list(moved) if isinstance(moved, tuple) else [moved]
    if node.op == "ReduceProd" and node.output.shape in ((), (1,)):
        return [dims.product(arrays[node.input(0)].flat)]
    if node.op in _ARITHMETIC and all(array.dtype.kind in "biuO" for array in arrays.values()):
        function = np.frompyfunc(partial(_ARITHMETIC[node.op], unifier), len(operands), 1)
        return [function(*(np.asarray(operand).astype(object) for operand in operands))]
    return None


def _divide(unifier: Unifier, a: Dim, b: Dim) -> Dim | None:
    """Integer Div truncates, which is rounding down only for operands that are not negative."""
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if a * b >= 0 else -1)
    if dims.is_nonnegative(-a) or dims.is_nonnegative(-b):
        return None
    unifier.at_least(a, 0)
    unifier.at_least(b, 1)
    return a // b


def _modulo(unifier: Unifier, a: Dim, b: Dim) -> Dim | None:
    if dims.is_nonnegative(-a - 1) or dims.is_nonnegative(-b):
        return None
    unifier.at_least(a, 0)
    unifier.at_least(b, 1)
    return a % b


def _less(unifier: Unifier, a: Dim, b: Dim) -> bool | None:
    return True if dims.is_nonnegative(b - a - 1) else False if dims.is_nonnegative(a - b) else None


def _equal(unifier: Unifier, a: Dim, b: Dim) -> bool | None:
    if isinstance(a, Expr) and isinstance(b, int) and b < 0:  # Exporters test sizes against the placeholder -1.
        unifier.at_least(a, b + 1)
        return False
    return True if a == b else False if _less(unifier, a, b) or _less(unifier, b, a) else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Abs": lambda _, a: dims.maximum(a, -a),
    "Div": _divide,
    "Mod": _modulo,
    "Min": lambda _, *sizes: reduce(dims.minimum, sizes),
    "Max": lambda _, *sizes: reduce(dims.maximum, sizes),
    "Equal": _equal,
    "Less": _less,
    "LessOrEqual": lambda unifier, a, b: _less(unifier, a, b + 1),
    "Greater": lambda unifier, a, b: _less(unifier, b, a),
    "GreaterOrEqual": lambda unifier, a, b: _less(unifier, b, a + 1),
    "Where": lambda _, condition, a, b: a if condition else b,
}
