"""Measures of how far outputs are from the reference. Each takes one dict of arrays for each sample, in two lists."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Outputs = Sequence[Mapping[str, Any]]
Metric = Callable[[Outputs, Outputs], float]


def top1(reference_outputs: Outputs, outputs: Outputs) -> float:
    """The share of rows, along the first output's last axis, whose largest entry is at another place."""
    return float(np.concatenate([a.argmax(1) != b.argmax(1) for a, b in _rows(reference_outputs, outputs)]).mean())


def cosine(reference_outputs: Outputs, outputs: Outputs) -> float:
    """One less the mean cosine between rows, along the first output's last axis."""
    distances = [np.sum(np.square(_unit(a) - _unit(b)), 1) / 2 for a, b in _rows(reference_outputs, outputs)]
    return float(np.concatenate(distances).mean())


METRICS: dict[str, Metric] = {"top1": top1, "cosine": cosine}


def squared_norms(result: Any, reference: Any) -> tuple[float, float]:
    """‖result − reference‖² and ‖reference‖² over the finite elements. The others, and all shapes, must agree."""
    if isinstance(reference, list | dict):
        if len(result) != len(reference):
            return math.inf, 0.0
        keys = reference.keys() if isinstance(reference, dict) else range(len(reference))
        pairs = [squared_norms(result[key], reference[key]) for key in keys]
        return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    if reference is None or np.asarray(reference).dtype.kind in "OSU":
        return (0.0 if np.array_equal(result, reference) else math.inf), 0.0
    if np.shape(result) != np.shape(reference):
        return math.inf, 0.0
    with np.errstate(invalid="ignore"):
        got, wanted = np.asarray(result, np.float64).ravel(), np.asarray(reference, np.float64).ravel()
    if not (finite := np.isfinite(wanted)).all():
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return math.inf, 0.0
        got, wanted = got[finite], wanted[finite]
    error = float(np.square(got - wanted).sum())
    return math.inf if math.isnan(error) else error, float(np.square(wanted).sum())


def relative_error(result: Any, reference: Any) -> float:
    error, size = squared_norms(result, reference)
    return math.sqrt(error / (size or 1.0))


def _rows(reference_outputs: Outputs, outputs: Outputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for pair in zip(reference_outputs, outputs, strict=True):
        a, b = (np.atleast_1d(np.asarray(next(iter(each.values())), np.float64)) for each in pair)
        yield a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])


def _unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths == 0, 1, lengths)
