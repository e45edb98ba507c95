"""Random numbers. A seed fixes the series that a loaded model draws over its calls."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.registry import Array, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.unifier import Unifier, same_shape

_seeded: WeakKeyDictionary[Node, np.random.Generator] = WeakKeyDictionary()


def _generator(node: Node) -> np.random.Generator:
    if (seed := node.attrs.get("seed")) is None:
        return np.random.default_rng()  # A kept one would repeat itself in forked processes.
    if node not in _seeded:
        _seeded[node] = np.random.default_rng(int(np.float32(seed).view(np.uint32)))
    return _seeded[node]


def _drawn_type(node: Node, types: list[Any]) -> Any:
    return numpy_type(code) if (code := node.attrs.get("dtype")) else types[0]


def _drawn_shape(node: Node, unifier: Unifier, like: Shape | None = None) -> Shape:
    return tuple(node.attrs["shape"]) if like is None else like


@operator("RandomNormal", _drawn_shape, dtype=_drawn_type)
@operator("RandomNormalLike", _drawn_shape, dtype=_drawn_type)
def normal(like: Array | None = None, *, shape: tuple[int, ...], mean: float, scale: float, node: Node) -> Array:
    return _generator(node).normal(mean, scale, shape if like is None else like.shape)


@operator("RandomUniform", _drawn_shape, dtype=_drawn_type)
@operator("RandomUniformLike", _drawn_shape, dtype=_drawn_type)
def uniform(like: Array | None = None, *, shape: tuple[int, ...], low: float, high: float, node: Node) -> Array:
    return low + (high - low) * _generator(node).random(shape if like is None else like.shape)


@operator("Multinomial", lambda node, unifier, x: (x[0], node.attrs["sample_size"]), dtype=_drawn_type)
def multinomial(logits: Array, *, sample_size: int, node: Node) -> Array:
    bounds = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
    draws = _generator(node).random((len(logits), sample_size)) * bounds[:, -1:]
    if np.isnan(draws).any():
        raise ValueError("a row's log-probabilities give no distribution")
    return np.array([row.searchsorted(own, "right") for row, own in zip(bounds, draws)]).reshape(draws.shape)


@operator("Bernoulli", same_shape, dtype=_drawn_type)
def bernoulli(chance: Array, *, node: Node) -> Array:
    """The body that ONNX gives it draws with the opposite chance."""
    return _generator(node).random(chance.shape) < chance
