"""Lowering MXNet's operators to ONNX's."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from stretto.graph import Graph, Node, Value, dims
from stretto.graph.core import symbols_in
from stretto.graph.names import Names
from stretto.ops.backward import complete_shapes
from stretto.ops.builder import Builder, Tensor
from stretto.ops.inference import forget_shapes, infer_graph
from stretto.ops.mxnet import DEFINITIONS, MXNET
from stretto.ops.mxnet.definitions import nothing
from stretto.ops.unifier import Unifier, of_rank
from stretto.passes.annotation import infer_type
from stretto.passes.registry import register_pass

_IMAGE_AXES = "batch", "channels", "height", "width"


@register_pass(changes_structure=True)
def lower_mxnet(graph: Graph) -> Graph:
    """The same computation in ONNX's operators, with the same names for values.

    Inputs get the types and sizes that follow from the graph, and their other sizes are open. Those that inference
    does not read, such as labels, are gone.
    """
    if not any(node.domain == MXNET for node in graph.nodes):
        return graph
    graph = _with_types(graph)
    _infer_ranks_and_sizes(graph)
    names = Names([*(value.name for value in graph.values()), *(node.name for node in graph.nodes)])
    unifier, was_read = Unifier.of(graph), set(graph.consumers())
    lowered: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        before = [lowered[other][-1] for other in node.control_deps]
        lowered[node] = _lowered(node, names, unifier) if node.domain == MXNET else [node]
        for step in lowered[node]:
            step.control_deps = [*before]
    graph.nodes = [step for steps in lowered.values() for step in steps]
    dropped = was_read - {*graph.consumers(), *graph.outputs}
    graph.inputs = [value for value in graph.inputs if value not in dropped]
    _open_sizes(graph)
    forget_shapes(graph)
    return replace(graph, guards=[], attrs={"metadata": graph.attrs.get("metadata", {})})


def _with_types(graph: Graph) -> Graph:
    graph = infer_type(graph)
    untyped = {value.name: np.float32 for value in graph.inputs if value.dtype is None and value.container is None}
    return infer_type(graph, untyped) if untyped else graph


def _infer_ranks_and_sizes(graph: Graph) -> None:
    """The sizes in MXNet's hints are those of training, and any others may be bound, so only their number counts."""
    for value in graph.inputs:
        if value.shape is None and (rank := len(re.findall(r"\d+", str(value.notes.get("__shape__"))))):
            value.shape = of_rank(rank)
    infer_graph(graph, complete_shapes)
    while unranked := [value for value in graph.inputs if value.shape is None and value.container is None]:
        readers = graph.consumers()
        for value in [x for x in unranked if any(node.inputs[0] is x for node in readers.get(x, ()))] or unranked:
            value.shape = of_rank(_likely_rank(value, readers))
        infer_graph(graph, complete_shapes)


def _likely_rank(value: Value, readers: dict[Value, list[Node]]) -> int:
    """Broadcasting hides an input's rank, but rarely raises it. What is reshaped at once is taken to be rows."""
    while value.shape is None and value in readers:
        node = readers[value][0]
        if node.domain != MXNET or (DEFINITIONS[node.op].expects is nothing and not node.op.startswith("broadcast_")):
            break
        value = node.output
    return 2 if value.shape is None else len(value.shape)


def _lowered(node: Node, names: Names, unifier: Unifier) -> list[Node]:
    builder = Builder(node.name, names.fresh, unifier)
    results = DEFINITIONS[node.op].write(builder, node, node.reads)
    computed = [builder.Identity(Tensor(builder, y)).value if y in node.inputs else y for y in results]
    twins = dict(zip(computed, node.outputs))
    versions = {node.inputs[at]: version for at, version in node.versions.items() if at not in node.mutates}
    for step in builder.nodes:
        step.versions = {at: versions[value] for at, value in enumerate(step.inputs) if value in versions}
        step.name = node.name if step is builder.nodes[-1] else names.fresh(step.name)
        step.outputs, step.origins, step.notes = [twins.get(y, y) for y in step.outputs], (step.name,), node.notes
        for value in step.outputs:
            value.producer = step
    return builder.nodes


def _open_sizes(graph: Graph) -> None:
    names = Names(graph.symbols)
    for value in graph.inputs:
        if value.shape is not None:
            axes = (
                _IMAGE_AXES if len(value.shape) == 4 else ["batch", *map("size_{}".format, range(1, len(value.shape)))]
            )
            value.shape = tuple(
                dims.symbol(names.fresh(axis)) if n is None else n for n, axis in zip(value.shape, axes)
            )
    graph.symbols = symbols_in(graph.inputs)
