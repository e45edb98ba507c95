"""Operators on strings."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier, same_shape

_CASES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


def _each(function: Callable[[Any], Any], x: Array) -> Array:
    return np.array([*map(function, x.ravel().tolist())], object).reshape(x.shape)


def _spelled(number: Any) -> str:
    if isinstance(number, int):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _whole(text: str) -> int:
    """A fraction is cut off. Plain digits avoid ``float``, which would round long numbers."""
    return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))


def cast_text(x: Array, target: np.dtype) -> Array:
    """Numbers as strings, or strings as numbers."""
    if target.hasobject:
        return x if x.dtype.hasobject else _each(_spelled, x)
    try:
        return _each(_whole if target.kind in "iu" else float, x).astype(target)
    except OverflowError as error:
        raise ValueError(f"a number does not fit {target}: {error}") from error


def _normalized_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    if not x or len(x) > 2:
        raise ValueError("it takes a vector or a single row")
    unifier.same_shapes(x[:-1], (1,) * (len(x) - 1))
    return *x[:-1], unifier.unknown()


@operator("StringNormalizer", _normalized_shape)
def string_normalizer(x: Array, *, case_change_action: str, is_case_sensitive: int, stopwords: Any) -> Array:
    """Case follows Unicode's default rules. The reference would also strip accents and set the process's locale."""
    key: Callable[[str], str] = str if is_case_sensitive else str.lower
    stops = {*map(key, stopwords or ())}
    kept = [_CASES.get(case_change_action, str)(word) for word in x.flat if key(word) not in stops]
    return np.array(kept or [""], object, ndmin=x.ndim)


@operator("RegexFullMatch", same_shape, dtype=fixed_type(bool))
def regex_full_match(x: Array, *, pattern: str) -> Array:
    """The standard's dialect is RE2, whose classes of digits, letters and spaces hold only ASCII."""
    try:
        compiled = re.compile(pattern or "", re.ASCII)
    except re.error as error:
        raise ValueError(f"Python's re cannot read the pattern {pattern!r}: {error}") from error
    return _each(lambda text: compiled.fullmatch(text) is not None, x)
