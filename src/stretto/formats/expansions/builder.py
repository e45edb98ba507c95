"""Writing an operator as a Python function of tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from typing import Any, TypeVar

from stretto.errors import ModelError
from stretto.graph import Node
from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.registry import describe
from stretto.ops.schemas import schema_of
from stretto.ops.unifier import Unifier

MICROSOFT = "com.microsoft"
Expansion = TypeVar("Expansion", bound=Callable[..., Any])
EXPANSIONS: dict[tuple[str, str], Callable[..., Any]] = {}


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
    builder = Builder(node.name, fresh, unifier, opset)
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
