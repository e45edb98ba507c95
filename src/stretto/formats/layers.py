"""A graph's layers as its file names and declares them. Reading renames some, and spells others out in several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stretto.formats.interface import declared_shape
from stretto.graph import Graph


class LayerOutput(NamedTuple):
    """A layer without a name has its operator's, with a number if that is taken."""

    layer: str
    op: str
    slot: int
    declared: Sequence[int | str | None] | None


def layer_outputs(graph: Graph) -> dict[str, LayerOutput]:
    """By the names of their values, in an order in which they can be computed."""
    made = {value.name: (node, slot) for node in graph.nodes for slot, value in enumerate(node.outputs)}
    if (source := graph.attrs.get("source")) is None:
        return {
            name: LayerOutput(node.name or node.op, node.op, slot, graph.attrs.get("declared", {}).get(name))
            for name, (node, slot) in made.items()
        }
    proto = source.skeleton.graph
    shapes = ((info.name, declared_shape(info.type)) for info in (*proto.value_info, *proto.output))
    declared = {name: shape for name, shape in shapes if shape is not None}
    own = {
        name: LayerOutput(node.name or made[name][0].name, node.op_type, slot, declared.get(name))
        for node in proto.node
        for slot, name in enumerate(node.output)
        if name in made
    }
    return {name: own[name] for name in made if name in own}
