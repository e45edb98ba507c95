"""Sequences and optionals. A tensor is copied as it enters one, and a list is never changed once it is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from stretto.containers import Container
from stretto.graph import Node, Shape, Value
from stretto.ops.registry import Array, Reference, fixed_type, operator
from stretto.ops.schemas import container_type, numpy_type
from stretto.ops.unifier import Unifier, axis_of, content


def packs(op: str, container: Callable[[Node], Container | None], domain: str = "") -> Callable[[Reference], Reference]:
    """Register an operator whose result is not a tensor."""

    def rule(node: Node, *_: Any) -> None:
        node.output.container = container(node)

    return operator(op, rule, domain, dtype=lambda node, types: None, moves=True, any_rank=True)


def _unpacks(op: str) -> Callable[[Reference], Reference]:
    """Register an operator whose result is an item of its first input, or its items joined."""

    def rule(node: Node, unifier: Unifier, *_: Any) -> Shape | None:
        item, container = _item(node), node.input(0).container
        node.output.container = item if isinstance(item, Container) else None
        if container is None:
            return unifier.shape(node.input(0))
        if container.rank is None or node.output.container:
            return None
        return unifier.unknowns(container.rank + node.attrs.get("new_axis", 0))

    def dtype(node: Node, types: list[Any]) -> Any:
        return item if isinstance(item := _item(node), np.dtype) else None

    return operator(op, rule, dtype=dtype, moves=True, any_rank=True)


def _item(node: Node) -> np.dtype | Container | None:
    """OptionalGetElement also takes what is no optional, and passes it on."""
    source = node.input(0)
    if source.container is None:
        return source.dtype
    is_passed_on = node.op == "OptionalGetElement" and source.container.kind != "optional"
    return source.container if is_passed_on else source.container.item


def _holding(kind: Any, *values: Value) -> Container:
    ranks = [len(value.shape) for value in values if value.shape is not None]
    item = values[0].container or values[0].dtype
    return Container(kind, item, frozenset(ranks) if len(ranks) == len(values) else None)


def _position(position: Array | None, length: int, last: int) -> int:
    """Counted from the start. It may be at most ``last``, which is also its default."""
    index = last if position is None else position.item()
    if not -length <= index <= last or last < 0:
        raise IndexError(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


def _empty_type(node: Node) -> Container:
    return Container("sequence", numpy_type(node.attrs.get("dtype") or TensorProto.FLOAT), frozenset())


@packs("SequenceEmpty", _empty_type)
def sequence_empty() -> list[Array]:
    return []


@packs("SequenceConstruct", lambda node: _holding("sequence", *node.reads))
def sequence_construct(*items: Array) -> list[Array]:
    return [item.copy() for item in items]


@packs("SequenceInsert", lambda node: _holding("sequence", node.input(1)).joined(node.input(0).container))
def sequence_insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = _position(position, len(items), len(items))
    return [*items[:index], item.copy(), *items[index:]]


@packs("SequenceErase", lambda node: node.input(0).container)
def sequence_erase(items: list[Array], position: Array | None = None) -> list[Array]:
    index = _position(position, len(items), len(items) - 1)
    return items[:index] + items[index + 1 :]


@_unpacks("SequenceAt")
def sequence_at(items: list[Array], position: Array) -> Array:
    return items[_position(position, len(items), len(items) - 1)]


@operator("SequenceLength", lambda *_: (), dtype=fixed_type(np.int64), moves=True, any_rank=True)
def sequence_length(items: list[Array]) -> int:
    return len(items)


@_unpacks("ConcatFromSequence")
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def drops_axis(split: Node) -> bool:
    return split.optional(1) is None and not split.attrs["keepdims"]


def split_lengths(size: Any, parts: Array | None) -> list[Any]:
    """The lengths into which SplitToSequence cuts an axis. A single number is the length of all but the last."""
    if parts is not None and parts.ndim:
        Unifier().same(sum(lengths := parts.tolist()), size)
        if any(isinstance(length, int) and length < 0 for length in lengths):
            raise ValueError(f"the lengths {lengths} must not be negative")
        return lengths
    if (length := 1 if parts is None else parts.item()) < 1:
        raise ValueError(f"the length {length} must be positive")
    return [min(length, size - start) for start in range(0, size, length)]


def _split_type(node: Node, unifier: Unifier, x: Shape | None, *_: Any) -> None:
    container = _holding("sequence", node.input(0))
    if x is not None:
        size, parts = x[axis_of(node.attrs["axis"], len(x))], content(node.optional(1))
        if parts is not None and parts.ndim:
            unifier.same(sum(parts.tolist()), size)
        container = replace(container, ranks=frozenset([len(x) - drops_axis(node)]))
    node.output.container = container


@operator("SplitToSequence", _split_type, dtype=lambda node, types: None, moves=True, any_rank=True)
def split_to_sequence(x: Array, parts: Array | None = None, *, axis: int, node: Node) -> list[Array]:
    pieces = np.split(x, np.cumsum(split_lengths(x.shape[axis], parts), dtype=int), axis)[:-1]
    return [(piece.squeeze(axis) if drops_axis(node) else piece).copy() for piece in pieces]


def _optional_type(node: Node) -> Container | None:
    if node.reads:
        return _holding("optional", *node.reads)
    if "type" not in node.attrs:
        raise ValueError("it needs an input or a type")
    return container_type(helper.make_optional_type_proto(node.attrs["type"]))


@packs("Optional", _optional_type)
def optional(item: Any = None) -> Any:
    return None if item is None else item.copy()


@operator("OptionalHasElement", lambda *_: (), dtype=fixed_type(bool), moves=True, any_rank=True)
def optional_has_element(item: Any = None) -> bool:
    return item is not None


@_unpacks("OptionalGetElement")
def optional_get_element(item: Any) -> Any:
    if item is None:
        raise ValueError("the optional is empty")
    return item
