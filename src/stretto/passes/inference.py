"""Shape and type inference for passes."""

from __future__ import annotations

from collections.abc import Mapping

from stretto.errors import InputError
from stretto.graph import Graph, Node
from stretto.graph.copying import copy_graph
from stretto.ops.inference import infer_graph, infer_outputs
from stretto.ops.unifier import Unifier


def infer_node(graph: Graph, node: Node) -> None:
    """Infer one node's outputs from its inputs. The node need not be in the graph yet."""
    unifier = Unifier.of(graph)
    infer_outputs(node, unifier)
    graph.guards[:] = unifier.guards


def inferred_copy(graph: Graph, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Graph:
    graph = copy_graph(graph)
    _fix_shapes(graph, shapes or {})
    infer_graph(graph)
    return graph


def _fix_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"The model has no input {name!r}; its inputs are {', '.join(inputs)}.")
        declared = inputs[name].shape
        if declared is not None and (
            len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape))
        ):
            raise InputError(f"Input {name!r} has the shape {list(declared)}, which {list(shape)} does not fit.")
        inputs[name].shape = tuple(map(int, shape))
