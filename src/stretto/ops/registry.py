"""The table of operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from stretto.graph import Node, Shape
from stretto.ops.schemas import defaults
from stretto.ops.unifier import Unifier
from stretto.system import cached_property

FUSED = "stretto"
MISUSE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What rules and references raise for operands or attributes that their operator does not take."""

Array: TypeAlias = np.ndarray
Rule: TypeAlias = "Callable[..., Shape | list[Shape] | None]"
TypeRule: TypeAlias = Callable[[Node, list[Any]], Any]
Reference = TypeVar("Reference", bound=Callable[..., Any])


def first_type(node: Node, types: list[Any]) -> Any:
    return types[0]


def fixed_type(dtype: DTypeLike) -> TypeRule:
    return lambda node, types: np.dtype(dtype)


@dataclass(frozen=True)
class Operator:
    """The meaning of an operator.

    ``rule(node, unifier, *input shapes)`` gives the outputs' shapes, or ``None``. It runs once the inputs' ranks
    are known, or at once if ``any_rank``. ``dtype(node, input types)`` gives their types. Either returns a list
    if the outputs differ. ``backward(node)`` suggests what it can of each input's shape, from whatever is known of the
    others and the outputs. Ranks are enough, since ``rule`` is then solved for the sizes.

    ``reference(*arrays, **attributes)`` gets the attributes that it names as keyword-only parameters, and
    likewise ``node``, ``symbols`` and ``wide``. Its results are cast to their types. If it is absent or returns
    ``NotImplemented``, ``onnx.reference`` computes them. One that ``moves`` only copies elements, so it works on
    any type, symbolic sizes included. The first outputs of one that ``mutates`` inputs are their new contents.
    The first output may overwrite an input of its type and size whose position is ``in_place``.
    """

    rule: Rule
    reference: Callable[..., Any] | None = None
    dtype: TypeRule = first_type
    backward: Callable[[Node], list[Any]] | None = None
    moves: bool = False
    any_rank: bool = False
    mutates: tuple[int, ...] = ()
    in_place: Container[int] = ()

    @cached_property
    def keywords(self) -> list[str]:
        parameters = inspect.signature(self.reference).parameters.values() if self.reference else ()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    def shapes(self, node: Node, unifier: Unifier, given: list[Shape | None]) -> list[Shape | None]:
        is_ready = self.any_rank or all(value is None or value.shape is not None for value in node.inputs)
        return per_output(node, self.rule(node, unifier, *given) if is_ready else None)

    def call(self, node: Node, arrays: list[Any], context: Mapping[str, Any]) -> Any:
        if self.reference is None:
            return NotImplemented
        known = {**defaults(node.op, node.domain), **node.attrs, **context, "node": node}
        return self.reference(*arrays, **{name: known.get(name) for name in self.keywords})


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(op: str, rule: Rule, domain: str = "", **traits: Any) -> Callable[[Reference], Reference]:
    """Register the decorated function as the reference of ``op``."""

    def register(reference: Reference) -> Reference:
        OPERATORS[domain, op] = Operator(rule, reference, **traits)
        return reference

    return register


def declare(op: str, rule: Rule, **traits: Any) -> None:
    """Register a rule for an operator that ``onnx.reference`` computes."""
    OPERATORS["", op] = Operator(rule, **traits)


def find(node: Node) -> Operator | None:
    return OPERATORS.get((node.domain, node.op)) if node.opset is None else None


def per_output(node: Node, result: Any) -> list[Any]:
    return result[: len(node.outputs)] if isinstance(result, list) else [result] * len(node.outputs)


def describe(node: Node) -> str:
    return f"node {node.name!r} ({node.op})"
