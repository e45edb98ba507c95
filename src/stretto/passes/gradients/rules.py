"""The table of gradient rules, and the builder that they write with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stretto.errors import OptionError
from stretto.graph import Dim, Expr, Graph, Node, Shape, Value, dims
from stretto.graph.names import Names
from stretto.ops.builder import Builder, Size, Tensor
from stretto.ops.inference import infer_outputs
from stretto.ops.schemas import defaults
from stretto.ops.unifier import Unifier
from stretto.passes.queries import aligned

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = Tensor | Sequence[Tensor | None]


class Rule(NamedTuple):
    function: Callable[..., Gradients]
    all_outputs: bool


RULES: dict[tuple[str, str], Rule] = {}


def register_gradient(*ops: str, domain: str = "", all_outputs: bool = False) -> Callable[[Function], Function]:
    """Register ``rule(b, dy, *inputs)``, which gives the gradients of the first inputs, with ``None`` for zero.

    ``dy`` is the gradient of the first output, or with ``all_outputs`` a list with that of each.
    """

    def register(function: Function) -> Function:
        if taken := [op for op in ops if (domain, op) in RULES]:
            raise OptionError(f"{taken[0]} already has a gradient rule; unregister that first")
        RULES.update({(domain, op): Rule(function, all_outputs) for op in ops})
        return function

    return register


def unregister_gradient(op: str, domain: str = "") -> Callable[..., Gradients]:
    """Remove a rule, and give its function."""
    if (domain, op) not in RULES:
        raise OptionError(f"{op} has no gradient rule")
    return RULES.pop((domain, op)).function


def shape_of(x: Tensor) -> Shape:
    return x.value.dims


class Backward(Builder):
    """Writes the nodes of a gradient. A rule finds the ``node`` that it differentiates here, and its ``outputs``.

    Open sizes are computed from the shapes of the graph's inputs, so they keep no other tensor alive.
    """

    node: Node
    outputs: list[Tensor]

    def __init__(self, graph: Graph) -> None:
        self.names = Names([*(value.name for value in graph.values()), *(node.name for node in graph.nodes)])
        super().__init__("", self.names.fresh, Unifier.of(graph))
        self._inputs, self._sources = graph.inputs, {name: at for name, at in graph.symbols.items() if at}
        self._sizes: dict[Dim, Tensor] = {}
        self._vectors: dict[Shape, Tensor] = {}

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    @property
    def attrs(self) -> dict[str, Any]:
        return self.node.attrs

    def follow(self, origin: Node | Value) -> None:
        """Name the next nodes after a node or a value, and give them the node's notes, such as its device group."""
        self._name, node = f"{origin.name}_backward", origin if isinstance(origin, Node) else origin.producer
        self._notes = node.notes if node else {}

    def add(self, op: str, inputs: list[Value | None], outputs: list[Value], attrs: dict[str, Any]) -> Value:
        """The keywords ``name`` and ``domain`` are the node's own."""
        attrs = {key: tuple(item) if isinstance(item, list) else item for key, item in attrs.items()}
        name, domain = attrs.pop("name", None), attrs.pop("domain", "")
        name = outputs[0].name if name is None else self.names.fresh(name)
        node = Node(op, inputs, outputs, {**defaults(op, domain), **attrs}, name, domain, notes=self._notes)
        self.nodes.append(node)
        infer_outputs(node, self._unifier)
        return node.output

    def size(self, size: Dim) -> Size:
        if not isinstance(size, Expr):
            return int(size)
        if size not in self._sizes:
            if dims.is_symbol(size):
                index, axis = self._sources[str(size)]
                self._sizes[size] = Tensor(self, self._inputs[index]).size(axis)
            else:
                symbols = {name: self.size(dims.symbol(name)) for name in sorted(dims.symbols_of(size))}
                functions = {"floordiv": self.Div, "min": self.Min, "max": self.Max}
                self._sizes[size] = dims.evaluate(size, symbols, functions)
        return self._sizes[size]

    def sizes(self, sizes: Sequence[Dim]) -> Tensor:
        if (key := tuple(sizes)) not in self._vectors:
            self._vectors[key] = self.vector([*map(self.size, key)])
        return self._vectors[key]

    def number(self, size: Dim, like: Tensor) -> Tensor:
        """A size as a scalar of another tensor's type."""
        count = self.size(size)
        return count.to(like.dtype) if isinstance(count, Tensor) else self.constant(count, like.dtype)

    def positions(self, size: Dim) -> Tensor:
        count = self.size(size)
        return self.count(count) if isinstance(count, Tensor) else self.constant(np.arange(count))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if x.value.shape == tuple(shape) else self.Reshape(x, self.sizes(shape), allowzero=1)

    def expand(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if x.value.shape == tuple(shape) else self.Expand(x, self.sizes(shape))

    def pad(self, x: Tensor, before: Sequence[Dim], after: Sequence[Dim]) -> Tensor:
        """With so many zeros around each of its last axes. Negative numbers crop."""
        rest = [0] * (x.rank - len(before))
        is_same = all(size == 0 for size in (*before, *after))
        return x if is_same else self.Pad(x, self.sizes([*rest, *before, *rest, *after]))

    def fill(self, shape: Sequence[Dim], number: float, like: Tensor) -> Tensor:
        return self.ConstantOfShape(self.sizes(shape), value=np.full(1, number, like.dtype))

    def shape(self, x: Tensor) -> Tensor:
        return self.sizes(shape_of(x)) if x.value.is_sized else self.Shape(x)

    def zeros_like(self, x: Tensor) -> Tensor:
        return self.ConstantOfShape(self.shape(x), value=np.zeros(1, x.dtype), name="zeros_like")

    def total(self, x: Tensor, axes: Sequence[int], keepdims: int = 1) -> Tensor:
        return self.ReduceSum(x, list(axes), keepdims=keepdims) if axes else x

    def unbroadcast(self, dy: Tensor, x: Tensor) -> Tensor:
        """The gradient of ``x``, from that of its broadcast. Unknown shapes must agree, which the run checks."""
        if not (dy.value.is_sized and x.value.is_sized):
            return self.Reshape(self.ReduceSum(dy) if x.value.shape == () else dy, self.shape(x), allowzero=1)
        pairs = enumerate(zip(aligned(shape_of(x), dy.rank), shape_of(dy)))
        return self.reshape(self.total(dy, [axis for axis, (own, full) in pairs if own == 1 != full]), shape_of(x))
