"""The matrices of Winograd's minimal filtering, and their application to vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from stretto.codegen.values import Val, fma

# Opposite points share arithmetic. Points near 1 round far less than the customary ±2 does.
POINTS = {
    0: (),
    3: (0, 1, -1),
    4: (0, 1, -1, 0.5),
    5: (0, 0.75, -0.75, 1.5, -1.5),
    6: (0, 1, -1, 0.5, -0.5, 2),
    7: (0, 1, -1, 0.5, -0.5, 2, -2),
    9: (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5),
}


class Transforms(NamedTuple):
    """``outputs @ ((weights @ g) * (inputs @ d))`` correlates data d with filter g."""

    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray

    @property
    def error_growth(self) -> float:
        """How many times the rounding error of a plain sum it makes, on uncorrelated data."""
        squares = np.square(self.inputs).sum(1) * np.square(self.weights).mean(1)
        return float(np.sqrt(np.mean(np.square(self.outputs) @ squares)))


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    """F(outputs, taps), by evaluating polynomials at the points and at infinity."""
    points = np.array(POINTS[outputs + taps - 2], np.float64)

    def powers(count: int) -> np.ndarray:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    bases = [polyfromroots(np.delete(points, i)) for i in range(len(points))]
    norms = np.array([*map(polyval, points, bases), 1])
    inputs = np.array([*(np.append(basis, 0) for basis in bases), polyfromroots(points)])
    return Transforms(inputs, powers(taps) / norms[:, None], powers(outputs).T)


def transform(matrix: np.ndarray, vectors: Sequence[Val]) -> list[Val]:
    """``matrix @ vectors``. Two rows or two columns that differ only in the sign of every other entry share work."""
    matrix, values = matrix.copy(), list(vectors)
    for i, j in _mirrored(matrix.T):
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
        is_shared = matrix[:, i] == matrix[:, j]
        matrix[:, i], matrix[:, j] = matrix[:, i] * is_shared, matrix[:, i] * ~is_shared
    results: dict[int, Val] = {}
    for i, j in _mirrored(matrix):
        shared, opposed = (matrix[i] + matrix[j]) / 2, (matrix[i] - matrix[j]) / 2
        scale = opposed[np.flatnonzero(opposed)[-1]]
        even, odd = _combination(shared, values), _combination(opposed / scale, values)
        results[i], results[j] = _plus(even, scale, odd), _plus(even, -scale, odd)
    return [results[i] if i in results else _combination(row, values) for i, row in enumerate(matrix)]


def _mirrored(lines: np.ndarray) -> list[tuple[int, int]]:
    signs = (-1) ** np.arange(lines.shape[1])
    return [
        (i, i + 1)
        for i, (a, b) in enumerate(itertools.pairwise(lines))
        if a[::2].any() and a[1::2].any() and (np.array_equal(a * signs, b) or np.array_equal(a * signs, -b))
    ]


def _combination(factors: np.ndarray, values: Sequence[Val]) -> Val:
    first, *others = sorted(np.flatnonzero(factors).tolist(), key=lambda i: factors[i] != 1)
    total = values[first] if factors[first] == 1 else values[first] * factors[first]
    for i in others:
        total = _plus(total, factors[i], values[i])
    return total


def _plus(total: Val, factor: float, value: Val) -> Val:
    return total + value if factor == 1 else total - value if factor == -1 else fma(value, factor, total)
