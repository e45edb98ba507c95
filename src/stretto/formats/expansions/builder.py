"""Writing an operator as a Python function of tensors."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx.helper import np_dtype_to_tensor_dtype

from stretto.errors import ModelError
from stretto.graph import Node, Value
from stretto.ops.inference import infer_outputs
from stretto.ops.registry import describe
from stretto.ops.schemas import defaults, schema_of
from stretto.ops.unifier import Unifier

MICROSOFT = "com.microsoft"
Size: TypeAlias = "int | Tensor"
Expansion = TypeVar("Expansion", bound=Callable[..., Any])
EXPANSIONS: dict[tuple[str, str], Callable[..., Any]] = {}


class Unsupported(Exception):
    """A form of an operator that its expansion does not cover. The message completes "it has ..."."""


def expansion(op: str, domain: str = MICROSOFT) -> Callable[[Expansion], Expansion]:
    """Register ``function(builder, *inputs, **attributes)``. It returns the outputs, None for any it lacks."""

    def register(function: Expansion) -> Expansion:
        EXPANSIONS[domain, op] = function
        return function

    return register


def expand(
    node: Node, opset: int, fresh: Callable[[str], str], read: Container[str], unifier: Unifier
) -> list[Node] | None:
    """The inferred nodes that compute those outputs of a node that are ``read``.

    None for other operators, and for an unusual form of a standard one, which is left to its reference.
    """
    if (function := EXPANSIONS.get((node.domain, node.op))) is None:
        return None
    builder = Builder(node, opset, fresh, unifier)
    try:
        inputs, attributes = _arguments(builder, node, function)
        results = function(builder, *inputs, **attributes)
        results = [results] if isinstance(results, Tensor) else list(results)
        wanted = [(index, value) for index, value in enumerate(node.outputs) if value.name in read]
        if missing := [index for index, _ in wanted if index >= len(results) or results[index] is None]:
            raise Unsupported(f"output {missing[0]}")
    except Unsupported as error:
        if schema_of(node.op, node.domain):
            return None
        raise ModelError(f"{describe(node)} has {error}, which Stretto does not support") from None
    for index, value in wanted:
        builder.add("Identity", [results[index].value], [value], {})
    return builder.nodes


def _arguments(builder: Builder, node: Node, function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
    """What the function does not name must be absent or switched off."""
    _, *parameters = inspect.signature(function).parameters.values()
    inputs = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    keywords = {parameter.name: parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    known = node.attrs if parameters[-1].kind is parameters[-1].VAR_KEYWORD else keywords
    for index, parameter in enumerate(inputs):
        if node.optional(index) is None and "None" not in parameter.annotation:
            raise ModelError(f"{describe(node)} lacks input {index}")
    for name, parameter in keywords.items():
        if name not in node.attrs and parameter.default is parameter.empty:
            raise ModelError(f"{describe(node)} lacks the attribute {name!r}")
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    count = max(len(inputs), len(node.inputs) if is_variadic else 0)
    if extra := [index for index in range(count, len(node.inputs)) if node.inputs[index]]:
        raise Unsupported(f"input {extra[0]}")
    if extra_names := [name for name, value in node.attrs.items() if name not in known and value not in (0, "NONE")]:
        raise Unsupported(f"the attribute {extra_names[0]}={node.attrs[extra_names[0]]}")
    given = [(value := node.optional(index)) and Tensor(builder, value) for index in range(count)]
    return given, {name: value for name, value in node.attrs.items() if name in known}


class Builder:
    """``builder.Add(x, 1)`` adds a node in the newest form. A number takes the type of the last tensor beside it, and
    a list stands for a vector of sizes."""

    def __init__(self, node: Node, opset: int, fresh: Callable[[str], str], unifier: Unifier) -> None:
        self.opset, self._name, self._fresh, self._unifier = opset, node.name, fresh, unifier
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        return partial(self.apply, op)

    def apply(self, op: str, *inputs: Tensor | float | Sequence[Size] | None, **attrs: Any) -> Tensor:
        def tensor(item: Any) -> Tensor:
            if isinstance(item, Tensor):
                return item
            if isinstance(item, Sequence):
                return self.vector(item)
            return self.constant(item, [other for other in inputs if isinstance(other, Tensor)][-1].dtype)

        values = [None if item is None else tensor(item).value for item in inputs]
        while values[-1] is None:
            values.pop()
        return Tensor(self, self.add(op, values, [Value(self._fresh(f"{self._name}/{op}"))], attrs))

    def several(self, count: int, op: str, *inputs: Tensor) -> list[Tensor]:
        """The results of a node that has that many."""
        outputs = [Value(self._fresh(f"{self._name}/{op}")) for _ in range(count)]
        self.add(op, [tensor.value for tensor in inputs], outputs, {})
        return [Tensor(self, value) for value in outputs]

    def add(self, op: str, inputs: list[Value | None], outputs: list[Value], attrs: dict[str, Any]) -> Value:
        self.nodes.append(node := Node(op, inputs, outputs, {**defaults(op), **attrs}, f"{self._name}/{op}"))
        infer_outputs(node, self._unifier)
        return node.output

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = np.int64) -> Tensor:
        array = np.asarray(content, dtype)
        return Tensor(self, Value(self._fresh(f"{self._name}/constant"), array.dtype, array.shape, array))

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        if not any(isinstance(size, Tensor) for size in sizes):
            return self.constant([size for size in sizes if not isinstance(size, Tensor)])
        return self.Concat(*(size.unsqueeze(0) if isinstance(size, Tensor) else [size] for size in sizes), axis=0)

    def count(self, size: Tensor) -> Tensor:
        """0, 1, … up to but without ``size``."""
        return self.Range(0, size, 1)


def _infix(op: str, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self.builder.apply(op, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    """Only its type and rank are sure here. Open sizes are computed by nodes, which the passes fold."""

    builder: Builder
    value: Value

    __add__ = __radd__ = _infix("Add")
    __mul__ = __rmul__ = _infix("Mul")
    __sub__, __truediv__, __matmul__, __and__ = map(_infix, ("Sub", "Div", "MatMul", "And"))
    __lt__, __le__, __gt__, __ge__ = map(_infix, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __rtruediv__ = _infix("Div", swapped=True)

    @property
    def dtype(self) -> np.dtype:
        if self.value.dtype is None:
            raise Unsupported("an input of unknown type")
        return self.value.dtype

    @property
    def rank(self) -> int:
        if self.value.shape is None:
            raise Unsupported("an input of unknown rank")
        return len(self.value.shape)

    def fixed(self, axis: int) -> int | None:
        size = None if self.value.shape is None else self.value.shape[axis]
        return size if isinstance(size, int) else None

    def size(self, axis: int) -> Tensor:
        return self.builder.Gather(self.builder.Shape(self), self.builder.constant(axis))

    def to(self, dtype: DTypeLike) -> Tensor:
        return self.builder.Cast(self, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: Size) -> Tensor:
        """A 0 keeps the size of that axis. A -1 is worked out here if it can be: an empty batch would hide it."""
        kept = len([*itertools.takewhile(lambda size: isinstance(size, int) and size == 0, sizes)])
        old: Any = (self.value.shape or ())[kept:]
        new: Any = sizes[kept:]
        if kept and old and all(isinstance(size, int) and size for size in (*old, *new)) and -1 in new:
            missing = math.prod(old) // -math.prod(new)
            sizes = tuple(missing if size == -1 else size for size in sizes)
        return self.builder.Reshape(self, sizes)

    def transpose(self, *axes: int) -> Tensor:
        return self.builder.Transpose(self, perm=axes)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.builder.Unsqueeze(self, axes)

    def part(self, axis: int, start: Size, stop: Size = 2**62) -> Tensor:
        return self.builder.Slice(self, [start], [stop], [axis])

    def pick(self, axis: int, index: int) -> Tensor:
        return self.builder.Gather(self, self.builder.constant(index), axis=axis)

    def plus(self, other: Tensor | None) -> Tensor:
        return self if other is None else self + other
