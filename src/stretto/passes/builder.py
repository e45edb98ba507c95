"""Writing a graph by hand, or adding to one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stretto.errors import InputError, ModelError
from stretto.graph import Graph, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.core import symbols_in
from stretto.graph.indexing import value_named
from stretto.graph.names import Names
from stretto.ops.builder import Builder, Operand, Tensor
from stretto.ops.inference import forget_shapes, infer_outputs
from stretto.ops.registry import FUSED, OPERATORS, describe, find
from stretto.ops.schemas import schema_of
from stretto.ops.unifier import Unifier


class GraphBuilder(Builder):
    """``b.Relu(x)`` adds any ONNX operator, and tensors have Python's arithmetic. The calls mean what they would if
    they ran in order: a variable that is read after ``assign`` has the new content.

    Given a graph, it adds to a copy, whose values are ``b[name]``.
    """

    def __init__(self, graph: Graph | None = None) -> None:
        self._base = base = Graph([], [], []) if graph is None else copy_graph(graph)
        self._values = {value.name: value for value in base.values()}
        self._names = Names([*self._values, *(node.name for node in base.nodes)])
        self._find = value_named(base)
        self._versions: dict[Value, int] = {}
        super().__init__("", lambda name: self._names.fresh(name.lstrip("/")), Unifier.of(base))
        for node in base.nodes:
            infer_outputs(node, self._unifier)
            for position in node.mutates:
                variable = node.input(position)
                self._versions[variable] = max(self._versions.get(variable, 0), node.versions.get(position, 0))
        self.nodes = base.nodes

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self, self._values.get(name) or self._find(name))

    def variable(
        self,
        name: str,
        shape: Sequence[int | str | None] | None = None,
        dtype: DTypeLike | None = np.float32,
        value: ArrayLike | None = None,
        notes: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """An input. A size is a number, the name of an open size, or ``None`` if it is unknown, as may be the shape and
        the type. ``value`` is its content until it is fed or assigned."""
        if value is not None:
            self._base.defaults[name] = content = np.array(value, dtype)
            content.flags.writeable = False
            shape, dtype = content.shape if shape is None else shape, content.dtype
        sizes = None if shape is None else tuple(dims.symbol(n) if isinstance(n, str) else n for n in shape)
        self._base.inputs.append(variable := self._named(name))
        variable.dtype, variable.shape, variable.notes = None if dtype is None else np.dtype(dtype), sizes, notes or {}
        return Tensor(self, variable)

    def assign(self, variable: Tensor, content: Operand, **keywords: Any) -> Tensor:
        """Overwrite a variable, and give the new content. A constant becomes an input that starts with its value."""
        return self.apply("Assign", variable, content, domain=FUSED, **keywords)

    def apply(self, op: str, *inputs: Operand, **keywords: Any) -> Tensor:
        return self.several(1, op, *inputs, **keywords)[0]

    def several(
        self,
        count: int,
        op: str,
        *inputs: Operand,
        name: str | None = None,
        domain: str = "",
        notes: Mapping[str, Any] | None = None,
        after: Sequence[Tensor] = (),
        **attrs: Any,
    ) -> list[Tensor]:
        """The results of a node that has that many. It runs ``after`` the nodes that make those tensors."""
        if (domain, op) not in OPERATORS and not schema_of(op, domain):
            raise ModelError(f"Stretto does not know the operator {op!r}")
        if any(isinstance(tensor, Tensor) and tensor.builder is not self for tensor in (*inputs, *after)):
            raise InputError(f"an input of {op} comes from another builder")
        first = self._named(self._fresh(op), is_fresh=True) if name is None else self._named(name)
        outputs = [first, *(self._named(self._fresh(first.name), is_fresh=True) for _ in range(1, count))]
        attrs = {key: tuple(item) if isinstance(item, list) else item for key, item in attrs.items()}
        node = Node(op, self._operands(inputs), outputs, attrs, first.name, domain, notes=notes or {})
        node.control_deps = [tensor.value.producer for tensor in after if tensor.value.producer]
        self._compose(node)
        return [Tensor(self, value) for value in outputs]

    def graph(self, *outputs: Tensor | str) -> Graph:
        """The graph so far, with these outputs. Assignments take effect whether or not they are among them."""
        base, results = self._base, [(self[y] if isinstance(y, str) else y).value for y in outputs]
        symbols = base.symbols | symbols_in(base.inputs)
        graph = copy_graph(Graph(base.inputs, results, self.nodes, base.defaults, base.guards, {}, symbols))
        forget_shapes(graph)  # They may rest on guards that the graph does not have.
        return graph

    def _named(self, name: str, is_fresh: bool = False) -> Value:
        if not is_fresh and self._names.fresh(name) != name:
            raise InputError(f"the graph already has a value or node named {name!r}")
        return self._values.setdefault(name, Value(name))

    def _compose(self, node: Node) -> None:
        node.mutates = operator.mutates if (operator := find(node)) else ()
        written = [node.input(position) for position in node.mutates]
        if computed := [value.name for value in written if value.producer]:
            raise ModelError(f"{describe(node)} can only write to a variable, and {computed[0]!r} is computed")
        infer_outputs(node, self._unifier)
        versions = {index: self._versions[x] for index, x in enumerate(node.inputs) if x in self._versions}
        for position, variable in zip(node.mutates, written):
            versions[position] = self._versions[variable] = self._versions.get(variable, 0) + 1
            if variable.constant is not None:
                self._base.defaults[variable.name], variable.constant = variable.constant, None
                self._base.inputs.append(variable)
        node.versions = versions
        self.nodes.append(node)
