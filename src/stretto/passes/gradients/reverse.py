"""The walk from the outputs back to the inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from stretto.errors import InputError, ModelError, OptionError
from stretto.graph import Graph, Node, Value, dims
from stretto.graph.copying import copy_graph
from stretto.graph.core import symbols_in
from stretto.graph.indexing import post_order, value_named
from stretto.graph.names import Names
from stretto.ops import ELEMENTWISE
from stretto.ops.bodies import open_unknown_sizes
from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.inference import forget_shapes, infer_graph
from stretto.ops.registry import FUSED, OPERATORS, describe, find
from stretto.ops.schemas import schema_of
from stretto.passes.annotation import infer_shape, infer_type
from stretto.passes.folding import MIRROR, is_pure
from stretto.passes.gradients.rules import RULES, Backward
from stretto.passes.mxnet import lower_mxnet
from stretto.passes.queries import is_op, is_sized
from stretto.passes.registry import register_pass

Key: TypeAlias = str | Value | Tensor
Aggregate: TypeAlias = Callable[[list[Tensor]], Tensor]
Hint: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Shapes: TypeAlias = Mapping[Value, Any]
ZEROS_LIKE = "zeros_like"
_ANY_SHAPE = ELEMENTWISE | {"StopGradient", "Softmax", "LogSoftmax"}


@register_pass(changes_structure=True)
def gradient(
    graph: Graph,
    ys: Key | Sequence[Key],
    xs: Key | Sequence[Key],
    ys_out_grad: Any = None,
    aggregate_fun: Aggregate | None = None,
    mirror_fun: Callable[[Node], Any] | None = None,
    attr_hint_fun: Hint | None = None,
    zero_ops: Sequence[str] = (),
    copy_op_str: str = "",
    *,
    keep: Key | Sequence[Key] = (),
) -> Graph:
    """A graph whose outputs, named ``<x>_grad``, are the gradients by ``xs`` of Σ ``ys`` · ``ys_out_grad``, and then
    the values to ``keep``. docs/gradients.md describes the parameters."""
    graph = _completed(graph)
    declared = {value: value.shape for value in graph.inputs}
    infer_graph(graph)
    find_value = value_named(graph)
    targets, sources, kept = ([*map(find_value, _listed(keys))] for keys in (ys, xs, keep))
    seeds = [1.0] * len(targets) if ys_out_grad is None else _listed(ys_out_grad)
    if len(seeds) != len(targets):
        raise OptionError(f"ys has {len(targets)} values, but ys_out_grad has {len(seeds)}")
    for op in {*_listed(zero_ops), copy_op_str} - {"", ZEROS_LIKE}:
        _domain_of(op)
    forward = _needed(graph.nodes, targets)
    _check_values(forward, targets, sources)

    walk = _Walk(graph, aggregate_fun, attr_hint_fun, _listed(zero_ops))
    for y, seed in zip(targets, seeds):
        walk.contribute(y, walk.seed(y, seed))
    mirrors = walk.mirror([node for node in forward if mirror_fun and mirror_fun(node) and is_pure(node)])
    active = _depending_on(sources, forward)
    for node in reversed(forward):
        if not active.isdisjoint(node.reads):
            walk.differentiate(node, active)
    outputs = [*walk.results(sources, declared, copy_op_str or "Identity"), *kept]

    # A mirror is no root, so it comes just before the first node that needs it.
    nodes = _needed([*graph.nodes, *mirrors, *walk.b.nodes], outputs)
    nodes = post_order((node for node in nodes if node not in mirrors), _predecessors)
    if writer := next((node for node in (*forward, *nodes) if node.mutates or node.versions), None):
        raise ModelError(f"cannot differentiate {describe(writer)}, which uses a variable that is overwritten")
    result = Graph([*graph.inputs, *walk.new_inputs.values()], outputs, nodes, graph.defaults)
    return _uninferred(result, declared)


class _Walk:
    """Collects the contributions to each value's gradient."""

    def __init__(self, graph: Graph, aggregate: Aggregate | None, hint: Hint | None, zero_ops: Sequence[str]) -> None:
        self.b, self.new_inputs = Backward(graph), dict[str, Value]()
        self._aggregate, self._hint, self._zero_ops = aggregate, hint, zero_ops
        self._find, self._symbols = value_named(graph), Names(graph.symbols)
        self._parts: dict[Value, list[Tensor]] = {}
        self._totals: dict[Value, Tensor] = {}
        self._mirrors: dict[Value, Value] = {}

    def contribute(self, value: Value, part: Tensor) -> None:
        self._parts.setdefault(value, []).append(part)

    def seed(self, y: Value, key: Any) -> Tensor:
        """A number or an array, a value of the graph, or else a new input."""
        b, like = self.b, Tensor(self.b, y)
        b.follow(y)
        seed = Tensor(b, self._seed_value(key, y)) if isinstance(key, Key) else b.constant(key, like.dtype)
        if seed.value.shape == y.shape and seed.dtype == like.dtype:
            return seed
        fault = f"ys_out_grad does not suit {y.name!r}, which is {like.dtype} of shape {list(y.shape or ())}"
        try:
            spread = b.Expand(seed, b.shape(like))
        except ModelError as error:
            raise OptionError(fault) from error
        if seed.dtype != like.dtype or (y.is_sized and spread.value.shape != y.shape):
            raise OptionError(fault)
        return spread

    def mirror(self, nodes: list[Node]) -> dict[Node, None]:
        """Copies of these nodes, which the gradient reads instead of them."""
        copies: dict[Node, None] = {}
        for node in nodes:
            name = self.b.names.fresh(node.name + MIRROR)
            outputs = [replace(value, name=self.b.names.fresh(f"{value.name}_again")) for value in node.outputs]
            inputs = [value and self._mirrors.get(value, value) for value in node.inputs]
            attrs = dict(node.attrs)
            copies[replace(node, name=name, inputs=inputs, outputs=outputs, attrs=attrs, origins=(name,))] = None
            self._mirrors.update(zip(node.outputs, outputs))
        return copies

    def differentiate(self, node: Node, active: set[Value]) -> None:
        if not (reached := [index for index, value in enumerate(node.outputs) if value in self._parts]):
            return
        try:
            gradients = self._apply_rule(node, reached, active)
        except Unsupported as error:
            raise ModelError(f"cannot differentiate {describe(node)}: it has {error}") from None
        for index, value in enumerate(node.inputs):
            if value in active and index >= len(gradients):
                raise ModelError(f"{describe(node)} has no gradient by its input {index}, {value.name!r}")
            if value in active and (part := gradients[index]) is not None:
                self.contribute(value, self._checked(part, value, f"the gradient rule of {describe(node)}"))

    def results(self, xs: list[Value], declared: Shapes, copy_op: str) -> list[Value]:
        """Each is a value of its own. One that is not new, or is an earlier result, is copied."""
        b, results = self.b, dict[Value, None]()
        totals = [*map(self._total, xs)]
        made, copies = set(b.nodes), dict[Value, int]()
        for x, total in zip(xs, totals):
            b.follow(x)
            if declared.get(x, x.shape) != x.shape:  # Open sizes were taken to be equal; the run checks.
                total = b.Reshape(total, b.Shape(Tensor(b, x)), allowzero=1)
            elif total.value in results or total.value.producer not in made:
                copies[total.value] = number = copies.get(total.value, -1) + 1
                name = f"{(total.value.producer or total.value).name}_{number}_copy"
                total = b.apply(copy_op, total, name=name, domain=_domain_of(copy_op))
            total.value.name = b.names.fresh(f"{x.name}_grad")
            results[total.value] = None
        return list(results)

    def _seed_value(self, key: Key, y: Value) -> Value:
        """An input takes what it lacks from ``y``. Like any other, it has a symbol of its own for each open size."""
        name = key if isinstance(key, str) else (key.value if isinstance(key, Tensor) else key).name
        try:
            seed = self._find(name)
        except InputError:
            seed = self.new_inputs.get(name) or self.new_inputs.setdefault(name, Value(self.b.names.fresh(name)))
        if seed.producer is None and seed.dtype is None:
            seed.dtype = y.dtype
        if seed.producer is None and seed.shape is None and y.shape is not None:
            seed.shape = tuple(
                size if isinstance(size, int) else dims.symbol(self._symbols.fresh(f"{seed.name}_{axis}"))
                for axis, size in enumerate(y.shape)
            )
        return seed

    def _apply_rule(self, node: Node, reached: list[int], active: set[Value]) -> Sequence[Tensor | None]:
        b, rule = self.b, RULES.get((node.domain, node.op)) if node.opset is None or node.domain else None
        if rule is None:
            if not all(self._is_zero(part) for index in reached for part in self._parts[node.outputs[index]]):
                raise ModelError(f"{describe(node)} has no gradient rule; register_gradient adds one")
            return [self._zeros(value) if value in active else None for value in node.inputs]
        if not rule.all_outputs and reached != [0]:
            raise Unsupported(f"a gradient for output {reached[-1]}")
        if not is_sized(node) and find(node) and not is_op(node, _ANY_SHAPE):
            raise Unsupported("an input or output of unknown shape; give the graph's inputs their ranks")
        dy = [*map(self._total, node.outputs)] if rule.all_outputs else self._total(node.output)
        b.follow(node)
        b.node, b.outputs = node, [self._tensor(value) for value in node.outputs]
        result = rule.function(b, dy, *(value and self._tensor(value) for value in node.inputs))
        return [result] if isinstance(result, Tensor) or result is None else result

    def _tensor(self, value: Value) -> Tensor:
        return Tensor(self.b, self._mirrors.get(value, value))

    def _total(self, value: Value) -> Tensor:
        if value not in self._totals:
            self.b.follow(value)
            parts = self._parts.get(value, [])
            if not parts:
                total = self._zeros(value)
            elif self._aggregate:
                total = self._checked(self._aggregate(list(parts)), value, "aggregate_fun")
            else:
                total = parts[0] if len(parts) == 1 else self.b.Sum(*parts, name="grad_sum")
            if self._hint and not any(part.value.producer and find(part.value.producer) for part in parts):
                total = self._checked(self._hint(total, Tensor(self.b, value)), value, "attr_hint_fun")
            self._totals[value] = total
        return self._totals[value]

    def _zeros(self, like: Value) -> Tensor:
        op, x = next(iter(self._zero_ops), ZEROS_LIKE), Tensor(self.b, like)
        return self.b.zeros_like(x) if op == ZEROS_LIKE else self.b.apply(op, x, domain=_domain_of(op))

    def _is_zero(self, part: Tensor) -> bool:
        if (node := part.value.producer) is None:
            return False
        is_zeros_like = node.op == "ConstantOfShape" and not np.any(node.attrs.get("value", 0))
        return node.op in self._zero_ops or (is_zeros_like and ZEROS_LIKE in self._zero_ops)

    def _checked(self, result: Any, like: Value, culprit: str) -> Tensor:
        if not isinstance(result, Tensor) or result.builder is not self.b:
            raise OptionError(f"{culprit} must give a tensor of the builder that made its arguments")
        if (own := result.value).is_sized and like.is_sized:
            differ = any(isinstance(a - b, int) and a != b for a, b in zip(own.dims, like.dims))
            if differ or len(own.dims) != len(like.dims) or own.dtype != like.dtype:
                given, wanted = (f"{value.dtype} {list(value.dims)}" for value in (own, like))
                raise OptionError(f"{culprit} gives {given} for {like.name!r}, which is {wanted}")
        return result


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _domain_of(op: str) -> str:
    domains = [""] if schema_of(op) else [domain for domain, name in OPERATORS if name == op]
    if not domains:
        raise OptionError(f"Stretto does not know the operator {op!r}")
    return domains[0]


def _completed(graph: Graph) -> Graph:
    """A copy in ONNX's operators. What its inputs leave unknown is inferred, and any size that is left is open."""
    graph = lower_mxnet(graph)
    graph = copy_graph(graph) if all(value.is_sized for value in graph.inputs) else infer_shape(infer_type(graph))
    for index, value in enumerate(graph.inputs):
        if value.shape is not None:
            open_unknown_sizes(graph, index)
    forget_shapes(graph)
    return graph


def _check_values(forward: list[Node], ys: list[Value], xs: list[Value]) -> None:
    reachable = {*ys, *(value for node in forward for value in node.reads)}
    for value in (*ys, *xs):
        if value.dtype is None or not _is_real(value):
            raise OptionError(f"{value.name!r} has no gradient, since its type is {value.dtype or 'unknown'}")
        if value not in reachable:
            raise OptionError(f"none of ys depends on {value.name!r}")


def _is_real(value: Value) -> bool:
    return value.dtype is None or "float" in value.dtype.name


def _predecessors(node: Node) -> list[Node]:
    return [*(value.producer for value in node.reads if value.producer), *node.control_deps]


def _needed(nodes: list[Node], values: list[Value]) -> list[Node]:
    needed = set(post_order((value.producer for value in values if value.producer), _predecessors))
    return [node for node in nodes if node in needed]


def _depending_on(xs: list[Value], nodes: list[Node]) -> set[Value]:
    """Whole numbers, such as sizes and indices, carry no gradient."""
    active = set(xs)
    for node in nodes:
        if not active.isdisjoint(node.reads):
            active.update(filter(_is_real, node.outputs))
    return active


def _uninferred(graph: Graph, declared: Shapes) -> Graph:
    """Without what rests on the guards of inference, and in ONNX's operators alone."""
    forget_shapes(graph)
    for value, shape in declared.items():
        value.shape = value.shape if shape is None else shape
    for node in graph.nodes:
        if (node.domain, node.op) == (FUSED, "StopGradient"):
            node.domain, node.op = "", "Identity"
    return replace(graph, symbols=symbols_in(graph.inputs))
