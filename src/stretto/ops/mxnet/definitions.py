"""The table of MXNet's operators, and the shape rules and references that follow from their lowerings."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stretto.errors import ModelError
from stretto.graph import Graph, Node, Shape, Value, dims
from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.evaluation import run_graph
from stretto.ops.registry import OPERATORS, Operator, describe
from stretto.ops.unifier import Unifier, of_rank
from stretto.system import cached_property

MXNET = "mxnet"
Ints: TypeAlias = tuple[int, ...]
Bounds: TypeAlias = tuple[int | None, ...]
Attributes: TypeAlias = SimpleNamespace
Partial: TypeAlias = tuple[Any, ...] | None
"""A shape of which sizes, or even the rank, may be unknown."""
Lowering = TypeVar("Lowering", bound=Callable[..., Any])


def _integer(text: str) -> int:
    if abs(number := int(text.strip().removesuffix("L"))) >= 2**62:  # Python 2 wrote long integers with an L.
        raise ValueError(text)
    return number


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[] ").split(",") if item.strip()]


_PARSERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": _integer,
    "float": float,
    "bool": lambda text: {"true": True, "1": True, "false": False, "0": False}[text.lower()],
    "Ints": lambda text: tuple(map(_integer, _items(text))),
    "Bounds": lambda text: tuple(None if item == "None" else _integer(item) for item in _items(text)),
}


def merged(shapes: Iterable[Partial]) -> Partial:
    """All that is known of shapes that must be equal."""
    known = [shape for shape in shapes if shape is not None]
    columns = [[size for size in sizes if size is not None] for sizes in zip(*known)]
    if len({*map(len, known)}) > 1 or any(len({n for n in sizes if isinstance(n, int)}) > 1 for sizes in columns):
        raise ValueError(f"the shapes {' and '.join(str(list(shape)) for shape in dict.fromkeys(known))} must be equal")
    return tuple(min(sizes, key=lambda n: not isinstance(n, int), default=None) for sizes in columns) if known else None


def alike(a: Attributes, y: Partial, *inputs: Partial) -> list[Partial]:
    return [merged((y, *inputs))] * len(inputs)


def like_output(a: Attributes, y: Partial, *inputs: Partial) -> list[Partial]:
    return [y]


def same_rank(a: Attributes, y: Partial, *inputs: Partial) -> list[Partial]:
    return [of_rank(next((len(shape) for shape in (y, *inputs) if shape is not None), None))] * len(inputs)


def nothing(a: Attributes, y: Partial, *inputs: Partial) -> list[Partial]:
    return []


@dataclass(frozen=True)
class Definition:
    """``lower(builder, *inputs, **attributes)`` computes the outputs. Its parameters have MXNet's names and defaults,
    and annotations that say how to parse the attributes. ``expects(attributes, output's shape, *inputs' shapes)`` gives
    the first inputs' ranks, and the sizes that attributes state. Inference solves the lowering for the others.
    """

    lower: Callable[..., Any]
    expects: Callable[..., Sequence[Partial]]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        _, *parameters = inspect.signature(self.lower).parameters.values()
        return [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]

    @cached_property
    def required(self) -> list[str]:
        return [
            item.name for item in self.inputs if item.default is item.empty and item.kind is not item.VAR_POSITIONAL
        ]

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.lower).parameters
        return {name: parameter for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}

    def attributes(self, node: Node) -> dict[str, Any]:
        """Parsed, and with the defaults. This also checks the number of inputs."""
        most = math.inf if self.inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL else len(self.inputs)
        if not len(self.required) <= len(node.inputs) <= most or None in node.inputs:
            raise ModelError(f"{describe(node)} has the wrong number of inputs")
        return {name: self._parsed(node, name) for name in self.keywords}

    def count_outputs(self, node: Node) -> int:
        return self._parsed(node, "num_outputs") if "num_outputs" in self.keywords else 1

    def _parsed(self, node: Node, name: str) -> Any:
        parameter, text = self.keywords[name], str(node.attrs.get(name)).strip()
        if text == "None" and parameter.default is parameter.empty:
            raise ModelError(f"{describe(node)} lacks the attribute {name!r}")
        try:
            return parameter.default if text == "None" else _PARSERS[parameter.annotation.removesuffix(" | None")](text)
        except (ValueError, KeyError):
            raise ModelError(f"{describe(node)} has the invalid attribute {name}={text!r:.80}") from None

    def write(self, builder: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Add ONNX nodes that compute a node's outputs from these inputs."""
        try:
            results = self.lower(builder, *(Tensor(builder, value) for value in inputs), **self.attributes(node))
        except Unsupported as error:
            raise ModelError(f"{describe(node)} has {error}, which Stretto does not support") from None
        except (ValueError, IndexError, ArithmeticError) as error:
            raise ModelError(f"the attributes of {describe(node)} do not suit its inputs: {error}") from error
        return [result.value for result in (results if isinstance(results, list) else [results])]

    def backward(self, node: Node) -> list[Partial]:
        shapes = [value.shape for value in node.reads]
        return [*self.expects(SimpleNamespace(**self.attributes(node)), node.output.shape, *shapes)][: len(shapes)]

    def rule(self, node: Node, unifier: Unifier, *shapes: Shape) -> list[Any]:
        """The shapes that the lowering gives. To it, unknown sizes are ordinary symbols, which keeps them related."""
        for value, expected in zip(node.reads, self.backward(node)):
            merged((value.shape, expected))
        names = {name for shape in shapes for size in shape for name in dims.symbols_of(size)}
        inward, outward = {name: dims.symbol(f"_{name}") for name in names}, {f"_{n}": dims.symbol(n) for n in names}
        twins = [Value("", np.dtype(np.float32), tuple(dims.evaluate(n, inward) for n in shape)) for shape in shapes]
        inner = Unifier(f"_{name}" for name in unifier.symbols)
        results = self.write(Builder(node.name, str, inner), node, twins)
        for guard in inner.guards:
            (unifier.same if guard.relation == "==" else unifier.at_least)(dims.evaluate(guard.size, outward), 0)
        return [
            y.shape and tuple(unifier.unknown() if n is None else dims.evaluate(n, outward) for n in y.shape)
            for y in results
        ]

    def reference(self, *arrays: np.ndarray, node: Node) -> tuple[np.ndarray, ...]:
        builder = Builder(node.name, str, Unifier())
        results = self.write(builder, node, [builder.constant(array, None).value for array in arrays])
        return tuple(run_graph(Graph([], results, builder.nodes), [], {}))


DEFINITIONS: dict[str, Definition] = {}


def define(
    *ops: str, expects: Callable[..., Sequence[Partial]] = like_output, **traits: Any
) -> Callable[[Lowering], Lowering]:
    """Register the decorated function as the lowering of an operator with these names."""

    def register(lower: Lowering) -> Lowering:
        definition = Definition(lower, expects)
        for op in ops:
            DEFINITIONS[op] = definition
            OPERATORS[MXNET, op] = Operator(
                definition.rule, definition.reference, backward=definition.backward, **traits
            )
        return lower

    return register


def chosen(name: str, value: str | None, choices: Iterable[str | None]) -> Any:
    """An attribute's value, which must be one of the choices."""
    if value not in choices:
        raise Unsupported(f"{name}={value}")
    return value
