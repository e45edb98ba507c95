"""The support vector machines of ai.onnx.ml. Those without support vectors are left to onnx.reference."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.classical import FLOAT, ML, class_labels, rows_of, transformed
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier

_MOST_SWEEPS = 100  # This and the two below are libsvm's, which trained the models.
_LEAST_CHANCE = 1e-7
_COUPLING_ERROR = 0.005


def _similarities(node: Node, x: Array) -> Array:
    """The kernel between each row and each support vector."""
    x = np.atleast_2d(x).astype(np.float64)
    vectors = np.reshape(node.attrs["support_vectors"], (-1, x.shape[1]))
    (gamma, offset, degree), products = node.attrs.get("kernel_params") or (0, 0, 0), x @ vectors.T
    match kernel := node.attrs.get("kernel_type", "LINEAR"):
        case "LINEAR":
            return products
        case "POLY":
            return (gamma * products + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * products + offset)
        case "RBF":
            return np.exp(-gamma * ((x * x).sum(1)[:, None] - 2 * products + (vectors * vectors).sum(1)))
    raise ValueError(f"the kernel {kernel!r} is unknown")


@operator("SVMRegressor", lambda node, unifier, x: (rows_of(x), 1), ML, dtype=fixed_type(FLOAT))
def svm_regressor(x: Array, *, coefficients: Any, n_supports: int, one_class: int, rho: Any, node: Node) -> Any:
    if not n_supports:
        return NotImplemented
    scores = _similarities(node, x) @ np.array(coefficients)[:, None] + rho[0]
    return np.where(scores > 0, 1, -1) if one_class else transformed(scores, node)


def _classifier_shapes(node: Node, unifier: Unifier, x: Shape) -> list[Shape]:
    """There is a score for each pair of classes, unless they are turned into probabilities."""
    classes = len(class_labels(node))
    if not node.attrs.get("vectors_per_class"):
        return [(rows_of(x),), (rows_of(x), unifier.unknown())]
    return [(rows_of(x),), (rows_of(x), classes if node.attrs.get("prob_a") else max(classes * (classes - 1) // 2, 2))]


@operator("SVMClassifier", _classifier_shapes, ML, dtype=lambda node, _: [class_labels(node).dtype, FLOAT])
def svm_classifier(
    x: Array, *, coefficients: Any, prob_a: Any, prob_b: Any, rho: Any, vectors_per_class: Any, node: Node
) -> Any:
    if not vectors_per_class:
        return NotImplemented
    labels = class_labels(node)
    first, second = np.array([*combinations(range(len(labels)), 2)]).T
    owners, duals = np.repeat(range(len(labels)), vectors_per_class), np.reshape(coefficients, (len(labels) - 1, -1))
    weights = duals[second - 1] * (owners == first[:, None]) + duals[first] * (owners == second[:, None])
    scores = _similarities(node, x) @ weights.T + rho
    votes = np.equal.outer(np.where(scores > 0, first, second), range(len(labels))).sum(axis=1)
    if prob_a:
        wins = np.zeros((len(scores), len(labels), len(labels)))
        wins[:, first, second] = np.clip(1 / (1 + np.exp(scores * prob_a + prob_b)), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        wins[:, second, first] = 1 - wins[:, first, second]
        scores = _coupled(wins)
    elif len(labels) == 2:
        scores = np.hstack([-scores, scores])
    return labels[votes.argmax(axis=1)], transformed(scores, node)


def _coupled(wins: Array) -> Array:
    """Each class's probability, from those with which it beats each other class: Wu, Lin and Weng's second method."""
    classes = wins.shape[1]
    q = (wins * wins).sum(axis=1)[:, None] * np.eye(classes) - wins * wins.mT
    p = np.full(wins.shape[:2], 1 / classes)

    def gaps() -> Array:
        pull = (q * p[:, None]).sum(axis=2)
        return (p * pull).sum(axis=1, keepdims=True) - pull

    for _ in range(_MOST_SWEEPS):
        if not (is_unsettled := np.abs(gaps()).max(axis=1) >= _COUPLING_ERROR / classes).any():
            break
        for index in range(classes):
            p[:, index] += is_unsettled * gaps()[:, index] / q[:, index, index]
            p /= p.sum(axis=1, keepdims=True)
    return p
