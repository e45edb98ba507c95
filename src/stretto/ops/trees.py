"""The tree ensembles of ai.onnx.ml. All rows descend all trees together."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.classical import FLOAT, ML, class_labels, rows_of, transformed
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.unifier import Unifier

_DESCENTS_AT_ONCE = 1 << 16

# Whether a test holds for a feature that is below its threshold, equal, above, and NaN.
_TESTS = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "LEAF": (0, 0, 0, 0),
}
_AGGREGATES: dict[str, np.ufunc] = {"SUM": np.add, "AVERAGE": np.add, "MIN": np.fmin, "MAX": np.fmax}


def _numbers(node: Node, name: str) -> Array:
    return node.attrs.get(f"{name}_as_tensor", np.array(node.attrs.get(name, ()), FLOAT))


class _Forest:
    """Each vertex has a feature, a threshold, a successor for each of the four outcomes, and its votes."""

    def __init__(self, node: Node, prefix: str, width: int) -> None:
        def column(name: str) -> Any:
            return node.attrs.get(name, ())

        def vertices(trees: str, ids: str) -> list[int]:
            return [index[key] for key in zip(column(trees), column(ids), strict=True)]

        index = {key: at for at, key in enumerate(zip(column("nodes_treeids"), column("nodes_nodeids"), strict=True))}
        self.is_leaf = np.array(column("nodes_modes")) == "LEAF"
        holds = np.array([_TESTS[mode] for mode in column("nodes_modes")], bool)
        holds[:, 3] |= np.array(column("nodes_missing_value_tracks_true") or False, bool)
        branches = zip(column("nodes_treeids"), column("nodes_truenodeids"), column("nodes_falsenodeids"), strict=True)
        children = np.array(
            [
                (at, at) if self.is_leaf[at] else (index[tree, a], index[tree, b])
                for at, (tree, a, b) in enumerate(branches)
            ]
        )
        self.successors = np.where(holds, children[:, :1], children[:, 1:]).ravel()
        self.roots = np.setdiff1d(np.arange(len(children)), children[~self.is_leaf])
        self.features = np.where(self.is_leaf, 0, column("nodes_featureids"))
        self.thresholds = _numbers(node, "nodes_values")
        self.aggregate = _AGGREGATES[node.attrs.get("aggregate_function", "SUM")]
        weights = _numbers(node, f"{prefix}_weights")
        self.votes = np.full((len(children), width), 0 if self.aggregate is np.add else np.nan, weights.dtype)
        leaves, targets = np.array([vertices(f"{prefix}_treeids", f"{prefix}_nodeids"), column(f"{prefix}_ids")], int)
        self.aggregate.at(self.votes, (leaves, targets), weights)
        self.targets, self.has_negative_votes = np.unique(targets), bool((weights < 0).any())

    def scores(self, x: Array) -> Array:
        x = np.atleast_2d(x)
        if not 0 <= self.features.min() <= self.features.max() < x.shape[1]:
            raise IndexError(f"the trees read feature {self.features.max()}, but there are {x.shape[1]}")
        parts = np.array_split(x, len(x) * len(self.roots) // _DESCENTS_AT_ONCE + 1)
        scores = np.concatenate([self.aggregate.reduce(self.votes[self._leaves(rows)], axis=1) for rows in parts])
        return np.where(np.isnan(scores), 0, scores)

    def _leaves(self, x: Array) -> Array:
        at, starts = np.tile(self.roots, (len(x), 1)), np.arange(len(x))[:, None] * x.shape[1]
        for _ in range(len(self.is_leaf)):
            if self.is_leaf[at].all():
                return at
            value, threshold = x.take(starts + self.features[at]), self.thresholds[at]
            at = self.successors[4 * at + (value >= threshold) + (value > threshold) + 3 * (value != value)]
        raise ValueError("a tree has a cycle")


_forests: WeakKeyDictionary[Node, _Forest] = WeakKeyDictionary()


def _forest(node: Node, prefix: str, width: int) -> _Forest:
    if node not in _forests:
        try:
            _forests[node] = _Forest(node, prefix, width)
        except KeyError as error:
            raise ValueError(f"its trees refer to the unknown vertex or mode {error}") from error
    return _forests[node]


def _regressor_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    return rows_of(x), node.attrs.get("n_targets", 1)


@operator("TreeEnsembleRegressor", _regressor_shape, ML, dtype=fixed_type(FLOAT))
def tree_regressor(x: Array, *, aggregate_function: str, n_targets: int, node: Node) -> Array:
    forest, base = _forest(node, "target", n_targets or 1), _numbers(node, "base_values")
    scores = forest.scores(x) / (len(forest.roots) if aggregate_function == "AVERAGE" else 1)
    return transformed(scores + base if base.size else scores, node)


def _classifier_shapes(node: Node, unifier: Unifier, x: Shape) -> list[Shape]:
    return [(rows_of(x),), (rows_of(x), len(class_labels(node)))]


@operator("TreeEnsembleClassifier", _classifier_shapes, ML, dtype=lambda node, _: [class_labels(node).dtype, FLOAT])
def tree_classifier(x: Array, *, post_transform: str, node: Node) -> tuple[Array, Array]:
    labels, base = class_labels(node), _numbers(node, "base_values")
    forest = _forest(node, "class", len(labels))
    scores = forest.scores(x) + (base if base.size else 0)
    if len(labels) == 2 and len(forest.targets) == 1:  # The one score speaks for the second class.
        score = scores[:, forest.targets]
        is_probability = post_transform != "LOGISTIC" and not forest.has_negative_votes
        scores = np.hstack([1 - score if is_probability else -score, score])
    return labels[scores.argmax(axis=1)], transformed(scores, node)
