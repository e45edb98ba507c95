"""Writing to a variable, and copying a value to another device."""

from __future__ import annotations

from typing import Any

from stretto.graph import Node, Shape
from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.unifier import Unifier, keeps_rank, same_shape


def _assigned_shape(node: Node, unifier: Unifier, variable: Shape | None, content: Shape | None) -> Shape | None:
    if variable is None or content is None:
        return content if variable is None else variable
    return unifier.same_shapes(variable, content)


def _assigned_type(node: Node, types: list[Any]) -> Any:
    variable, content = types
    if variable is not None and content is not None and variable != content:
        raise ValueError(f"a variable of type {variable} cannot hold {content}")
    return content if variable is None else variable


@operator(
    "Assign",
    _assigned_shape,
    FUSED,
    dtype=_assigned_type,
    backward=lambda node: [node.output.shape] * 2,
    moves=True,
    any_rank=True,
    mutates=(0,),
)
def assign(variable: Array, content: Array) -> Array:
    return content


DEVICE_COPIES = ("cross_device_copy", "_CrossDeviceCopy")
for _op in DEVICE_COPIES:
    operator(_op, same_shape, FUSED, backward=keeps_rank(), moves=True)(lambda x: x)
