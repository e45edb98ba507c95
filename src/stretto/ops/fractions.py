"""Sizes that pass through floating point, as in ``floor(float(width) * 0.5)``, followed as exact fractions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stretto.graph import Node, Value, dims
from stretto.ops.registry import find
from stretto.ops.unifier import Unifier, content, integers

MOST_ELEMENTS = 64  # Ample for shapes and pads, and too few to compute real data at import.
_LARGEST_EXACT = 1 << 24
_FINEST = 256
_MOST_STEPS = 10
_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather", "Concat")


class Fractions(NamedTuple):
    numerators: np.ndarray
    """Sizes, in an array of objects."""
    denominator: int

    def over(self, denominator: int) -> np.ndarray:
        return _objects(self.numerators * (denominator // self.denominator))


def whole_numbers(value: Value, unifier: Unifier) -> np.ndarray | None:
    """The elements of a value as sizes, if they are whole numbers that follow from the inputs' sizes."""
    found = _follow(value, unifier, _MOST_STEPS)
    return found.numerators if found and found.denominator == 1 else None


def truncated(value: Value, unifier: Unifier) -> np.ndarray | None:
    """Those of a value that is cast to integers."""
    if not (found := _follow(value, unifier, _MOST_STEPS)):
        return None
    if found.denominator > 1:
        if any(dims.is_nonnegative(-size - 1) for size in found.numerators.flat):
            return None
        for size in found.numerators.flat:
            unifier.at_least(size, 0)
    return _objects(found.numerators // found.denominator)


def _follow(value: Value, unifier: Unifier, steps: int) -> Fractions | None:
    """A quotient is rounded in floating point, but never across a whole number."""
    if not value.is_sized or not isinstance(count := dims.product(value.dims), int):
        return None
    if not 0 < count <= MOST_ELEMENTS or value.dtype not in (np.int32, np.int64, np.float32, np.float64):
        return None
    if (known := content(value)) is not None:
        return _of_constant(known) if known.dtype.kind == "f" else Fractions(_objects(known), 1)
    node = value.producer
    if not steps or node is None or node.epilogue or not find(node) or np.dtype(value.dtype).kind != "f":
        return None
    found = _apply(node, lambda operand: _follow(operand, unifier, steps - 1))
    if not found or any(isinstance(size, int) and abs(size) >= _LARGEST_EXACT for size in found.numerators.flat):
        return None
    for size in found.numerators.flat:
        unifier.at_least(_LARGEST_EXACT - 1, size)
        unifier.at_least(size, 1 - _LARGEST_EXACT)
    return found


def _apply(node: Node, follow: Callable[[Value], Fractions | None]) -> Fractions | None:
    operator = find(node)
    is_move = node.op in _MOVES
    if not is_move and node.op not in ("Cast", "Floor", "Ceil", "Add", "Sub", "Mul", "Div"):
        return None
    data = node.reads[:1] if is_move and node.op != "Concat" else node.reads
    if len(operands := [found for value in data if (found := follow(value))]) < len(data):
        return None
    a, b = operands[0], operands[-1]
    if node.op in ("Floor", "Ceil"):
        return Fractions(_objects((a.numerators + (node.op == "Ceil") * (a.denominator - 1)) // a.denominator), 1)
    if any(each.denominator.bit_count() > 1 for each in operands):  # It has been rounded.
        return None
    common = max(each.denominator for each in operands)
    match node.op:
        case "Cast":
            return a
        case "Add" | "Sub":
            return Fractions(_objects(a.over(common) + (1 if node.op == "Add" else -1) * b.over(common)), common)
        case "Mul":
            return Fractions(_objects(a.numerators * b.numerators), a.denominator * b.denominator)
        case "Div":
            divisor, *others = {*b.numerators.flat}
            is_plain = not others and isinstance(divisor, int) and divisor > 0
            scaled = np.broadcast_to(a.over(a.denominator * b.denominator), np.array(node.output.dims, int))
            return Fractions(scaled, a.denominator * divisor) if is_plain else None
    parameters = node.inputs[len(data) :]
    if not operator or any(value and integers(value) is None for value in parameters):
        return None
    given = [value and np.asarray(content(value), value.dtype) for value in parameters]
    try:
        moved = operator.call(node, [*(each.over(common) for each in operands), *given], {"symbols": {}})
    except (IndexError, ValueError):  # The run reports it.
        return None
    return Fractions(_objects(moved), common)


def _of_constant(numbers: np.ndarray) -> Fractions | None:
    if not (np.abs(numbers) < _LARGEST_EXACT).all():
        return None
    denominator = max(float(number).as_integer_ratio()[1] for number in numbers.flat)
    return Fractions(_objects(np.int64(numbers * denominator)), denominator) if denominator <= _FINEST else None


def _objects(sizes: object) -> np.ndarray:
    return np.asarray(sizes).astype(object)
