"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stretto.containers import Container
from stretto.graph.dims import Dim, Shape, is_symbol
from stretto.graph.formula import Formula


@dataclass(eq=False)
class Value:
    """A tensor on an edge. ``None`` stands for an unknown type, rank or size.

    ``sizes`` is the content of a small computed integer or boolean tensor, as an object array of ``Dim``,
    where it follows from the sizes of the graph's inputs. What is not a tensor has a ``container`` instead of a type.

    A value without a producer is a *variable*: an input of the graph, or a constant. It has ``notes`` like a node.
    """

    name: str
    dtype: np.dtype | None = None
    shape: tuple[Dim | None, ...] | None = None
    constant: np.ndarray | None = field(default=None, repr=False)
    producer: Node | None = field(default=None, repr=False)
    sizes: np.ndarray | None = field(default=None, repr=False)
    container: Container | None = field(default=None, repr=False)
    notes: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_sized(self) -> bool:
        """Whether the type is known and every size follows from the sizes of the graph's inputs."""
        return self.dtype is not None and self.shape is not None and None not in self.shape

    @property
    def dims(self) -> Shape:
        """The shape of a value that ``is_sized``."""
        assert self.shape is not None and self.is_sized, self.name
        return tuple(size for size in self.shape if size is not None)


@dataclass(eq=False)
class Node:
    """A layer: an operator applied to values. An omitted optional input is ``None``.

    An ``epilogue`` is applied to the only output before anything sees it, and keeps its shape and, but for an
    integer product's, its type. Its operand 0 is the operator's own result; the others are ``extras``, broadcast to it.
    ``origins`` names the source model's nodes that this one stands for. ``opset`` is set only on a node that
    keeps the form of that operator set and is left to ``onnx.reference``; all others have the newest form.

    ``notes`` are the user's attributes, such as a device group, and do not change what is computed. ``mutates`` lists
    the positions of the inputs that the node overwrites, each a variable. ``versions`` has, by position, the version of
    a variable that the node reads or makes, if it is not 0: each write makes the next. ``control_deps`` must run first.
    """

    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    epilogue: Formula | None = None
    extras: list[Value] = field(default_factory=list)
    origins: tuple[str, ...] = ()
    control_deps: list[Node] = field(default_factory=list, repr=False)
    opset: int | None = None
    notes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    mutates: tuple[int, ...] = field(default=(), repr=False)
    versions: Mapping[int, int] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    def input(self, index: int) -> Value:
        value = self.inputs[index]
        assert value is not None, f"{self.name} lacks input {index}"
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def reads(self) -> list[Value]:
        return [value for value in self.inputs if value is not None] + self.extras


@dataclass(frozen=True)
class Guard:
    """An assumption about open sizes: ``size`` is zero, or is not negative."""

    size: Dim
    relation: Literal["==", ">="]


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run.

    ``defaults`` holds the values of inputs that a feed may omit. The shapes of values are right for those sizes
    of the inputs that satisfy every one of ``guards``. ``symbols`` has the input and axis that give each open size;
    in a body, those that it inherits come first and have none.
    """

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    defaults: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    guards: list[Guard] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict, repr=False)
    symbols: dict[str, tuple[int, int] | None] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.symbols = self.symbols or symbols_in(self.inputs)

    def __getstate__(self) -> dict[str, Any]:
        """Nodes come first, or pickling would recurse from the outputs through every producer."""
        return {"nodes": self.nodes} | vars(self)

    def values(self) -> list[Value]:
        """Every value once, constants included."""
        inner = (value for node in self.nodes for value in (*node.reads, *node.outputs))
        return list(dict.fromkeys([*self.inputs, *inner, *self.outputs]))

    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, each listed once."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.reads):
                readers.setdefault(value, []).append(node)
        return readers


def symbols_in(inputs: Sequence[Value]) -> dict[str, tuple[int, int] | None]:
    axes = ((index, axis, size) for index, value in enumerate(inputs) for axis, size in enumerate(value.shape or ()))
    return {str(size): (index, axis) for index, axis, size in axes if is_symbol(size)}
