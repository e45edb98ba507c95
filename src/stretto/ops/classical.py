"""Classical machine learning: the small operators of ai.onnx.ml that onnx.reference lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from stretto.containers import Container
from stretto.graph import Node, Shape
from stretto.ops.normalization import softmax
from stretto.ops.registry import Array, fixed_type, operator
from stretto.ops.sequences import packs
from stretto.ops.unifier import Unifier, same_shape

ML = "ai.onnx.ml"
STRING, INTEGER, FLOAT = map(np.dtype, (object, np.int64, np.float32))


def class_labels(node: Node) -> Array:
    if strings := node.attrs.get("classlabels_strings"):
        return np.array(strings, STRING)
    return np.array(node.attrs.get("classlabels_int64s") or node.attrs.get("classlabels_ints", ()), INTEGER)


def transformed(scores: Array, node: Node) -> Array:
    match transform := node.attrs.get("post_transform", "NONE"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return 1 / (1 + np.exp(-scores))
        case "SOFTMAX":
            return softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            return softmax(np.where(scores == 0, -np.inf, scores), axis=1)
        case "PROBIT":
            return np.vectorize(lambda p: NormalDist().inv_cdf(p) if 0 < p < 1 else np.nan, [float])(scores)
    raise ValueError(f"the transform {transform!r} is unknown")


def rows_of(x: Shape) -> Any:
    return x[0] if len(x) > 1 else 1


@operator("Normalizer", same_shape, ML, dtype=fixed_type(FLOAT))
def normalizer(x: Array, *, norm: str) -> Array:
    """The standard divides by the largest element, not by the largest magnitude."""
    x = x.astype(np.float64)
    size = x.max(-1, keepdims=True) if norm == "MAX" else np.linalg.norm(x, 1 if norm == "L1" else 2, -1, keepdims=True)
    return x / np.where(size == 0, 1, size)


def _zipped_type(node: Node) -> Container:
    return Container("sequence", Container("map", FLOAT, frozenset([0]), class_labels(node).dtype))


@packs("ZipMap", _zipped_type, ML)
def zip_map(x: Array, *, node: Node) -> list[dict[Any, float]]:
    if x.shape[-1] != len(labels := class_labels(node).tolist()):
        raise ValueError(f"{x.shape[-1]} scores do not suit {len(labels)} labels")
    return [dict(zip(labels, row)) for row in x.reshape(-1, len(labels)).tolist()]


def _cast_type(node: Node, types: list[Any]) -> np.dtype:
    return {"TO_STRING": STRING, "TO_INT64": INTEGER}.get(node.attrs.get("cast_to", ""), FLOAT)


def _cast_shape(node: Node, unifier: Unifier, _: None) -> Shape:
    return 1, node.attrs["max_map"] if node.attrs["map_form"] == "SPARSE" else unifier.unknown()


@operator("CastMap", _cast_shape, ML, dtype=_cast_type, any_rank=True)
def cast_map(x: Mapping[int, Array], *, cast_to: str, map_form: str, max_map: int) -> Array:
    keys = range(max_map) if map_form == "SPARSE" else sorted(x)
    items = [x[key].item() if key in x else "0.f" if cast_to == "TO_STRING" else 0 for key in keys]
    if cast_to == "TO_STRING":
        return np.array([[item if isinstance(item, str) else f"{item:f}" for item in items]], STRING)
    return np.array([[*map(int if cast_to == "TO_INT64" else float, items)]])


def _vocabulary(node: Node) -> tuple[Any, ...]:
    return node.attrs.get("string_vocabulary") or node.attrs.get("int64_vocabulary", ())


def _item_type(node: Node, types: list[Any]) -> Any:
    return container.item if (container := node.input(0).container) else None


@operator("DictVectorizer", lambda node, *_: (1, len(_vocabulary(node))), ML, dtype=_item_type, any_rank=True)
def dict_vectorizer(x: Mapping[Any, Array], *, node: Node) -> Array:
    absent = "" if _item_type(node, []) == STRING else 0
    return np.array([[x[word].item() if word in x else absent for word in _vocabulary(node)]])


def _mapped_type(node: Node, types: list[Any]) -> Any:
    return None if types[0] is None else INTEGER if types[0] == STRING else STRING


@operator("CategoryMapper", same_shape, ML, dtype=_mapped_type)
def category_mapper(
    x: Array, *, cats_int64s: tuple[int, ...], cats_strings: tuple[str, ...], default_int64: int, default_string: str
) -> Array:
    pairs = zip(cats_strings or (), cats_int64s or (), strict=True)
    table: Any = dict(pairs) if x.dtype == STRING else {number: name for name, number in pairs}
    default = default_int64 if x.dtype == STRING else default_string
    return np.array([table.get(key, default) for key in x.ravel().tolist()], object).reshape(x.shape)
