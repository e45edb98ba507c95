"""Formulas to look for in a graph. Sums and products match in any order and with any bracketing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from stretto.graph import Node, Value
from stretto.passes.editor import Editor
from stretto.passes.queries import producer_of

Bindings: TypeAlias = "dict[Pattern, Value]"

_ASSOCIATIVE = ("Add", "Mul")
_TOLERANCE = 5e-6  # Exporters round constants such as √2 to six digits or more.


@dataclass(frozen=True, eq=False)
class Pattern:
    """An operator applied to patterns and numbers or, without an operator, any value.

    A pattern that appears twice stands for the same value both times. Inputs beyond ``args`` are not examined.
    """

    op: str = ""
    args: tuple[Pattern | float, ...] = ()

    def __add__(self, other: Pattern | float) -> Pattern:
        return _flattened("Add", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return _flattened("Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Pattern) -> Pattern:
        return Pattern("Sub", (self, other))

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Pattern("Div", (self, other)) if isinstance(other, Pattern) else self * (1 / other)

    def __rtruediv__(self, other: float) -> Pattern:
        return Pattern("Div", (other, self))


def call(op: str, *args: Pattern | float) -> Pattern:
    return Pattern(op, args)


def scalar(value: Value | None) -> float | None:
    """The content of a floating-point constant of one element."""
    if value is None or value.constant is None or value.constant.size != 1 or value.constant.dtype.kind != "f":
        return None
    return float(value.constant.item())


def is_close(number: float, ideal: float) -> bool:
    return math.isclose(number, ideal, rel_tol=_TOLERANCE)


def match(edit: Editor, node: Node, *patterns: Pattern) -> Bindings | None:
    """The values of the first pattern that describes the node, if nothing else needs the steps in between."""
    for pattern in patterns:
        for bindings in _matches(pattern, node.output, {}):
            steps = {value for part, value in bindings.items() if part.op}
            between = steps - {node.output}
            if not any(edit.is_output(v) or any(r.output not in steps for r in edit.readers(v)) for v in between):
                return bindings
    return None


def _flattened(op: str, *sides: Pattern | float) -> Pattern:
    parts = (side.args if isinstance(side, Pattern) and side.op == op else (side,) for side in sides)
    return Pattern(op, tuple(arg for part in parts for arg in part))


def _matches(pattern: Pattern | float, value: Value | None, bindings: Bindings) -> Iterator[Bindings]:
    if value is None or not value.is_sized:
        return
    if not isinstance(pattern, Pattern):
        if (number := scalar(value)) is not None and is_close(number, pattern):
            yield bindings
    elif pattern in bindings:
        if bindings[pattern] is value:
            yield bindings
    elif not pattern.op:
        yield bindings | {pattern: value}
    elif (node := producer_of(value, pattern.op)) and len(node.outputs) == 1:
        for args in _bracketings(pattern):
            yield from _matches_inputs(args, node, 0, bindings | {pattern: value})


def _matches_inputs(args: tuple[Pattern | float, ...], node: Node, index: int, found: Bindings) -> Iterator[Bindings]:
    if index == len(args):
        yield found
        return
    for bindings in _matches(args[index], node.optional(index), found):
        yield from _matches_inputs(args, node, index + 1, bindings)


def _bracketings(pattern: Pattern) -> Iterator[tuple[Pattern | float, ...]]:
    if pattern.op not in _ASSOCIATIVE:
        yield pattern.args
        return
    places = range(len(pattern.args))
    for count in places[1:]:
        for left in combinations(places, count):
            sides = ([pattern.args[i] for i in places if (i in left) == is_left] for is_left in (True, False))
            yield tuple(side[0] if len(side) == 1 else Pattern(pattern.op, tuple(side)) for side in sides)
