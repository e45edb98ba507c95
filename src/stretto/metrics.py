"""Measures of how far outputs are from the reference. Each takes one dict of arrays for each sample, in two lists."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Outputs = Sequence[Mapping[str, Any]]
Metric = Callable[[Outputs, Outputs], float]


def top1(reference_outputs: Outputs, outputs: Outputs) -> float:
    """The share of rows, along the first output's last axis, whose largest entry is at another place."""

    def has_moved(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.argmax(1) != b.argmax(1)) | (np.isnan(a).any(1) != np.isnan(b).any(1))

    return _mean_over_rows(has_moved, reference_outputs, outputs)


def cosine(reference_outputs: Outputs, outputs: Outputs) -> float:
    """One less the mean cosine between rows, along the first output's last axis."""
    return _mean_over_rows(lambda a, b: np.sum(np.square(_unit(a) - _unit(b)), 1) / 2, reference_outputs, outputs)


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


def _mean_over_rows(
    distances: Callable[[np.ndarray, np.ndarray], np.ndarray], reference_outputs: Outputs, outputs: Outputs
) -> float:
    """If an output's shape depends on the data and has changed, all its rows are at the distance 1."""
    found = []
    for pair in zip(reference_outputs, outputs, strict=True):
        a, b = (np.atleast_1d(np.asarray(next(iter(each.values())), np.float64)) for each in pair)
        if a.shape != b.shape:
            found += [1.0] * max(math.prod(a.shape[:-1]), math.prod(b.shape[:-1]))
        elif a.size:
            found += distances(a.reshape(-1, a.shape[-1]), b.reshape(-1, a.shape[-1])).tolist()
    return sum(found) / max(len(found), 1)


def _unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths == 0, 1, lengths)
