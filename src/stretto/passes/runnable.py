"""From any graph that the toolkit can make to one like a model file's, which the pipeline takes."""

from __future__ import annotations

import json
from dataclasses import replace

from stretto.errors import ModelError
from stretto.graph import Graph
from stretto.graph.copying import copy_graph
from stretto.ops.bodies import open_unknown_sizes
from stretto.ops.inference import forget_shapes
from stretto.ops.variables import DEVICE_COPIES
from stretto.passes.annotation import infer_shape, infer_type
from stretto.passes.devices import check_devices
from stretto.passes.mutation import without_mutation
from stretto.passes.mxnet import lower_mxnet

VARIABLES_KEY = "stretto.variables"


def runnable(graph: Graph) -> Graph:
    """Without MXNet's operators, writes, device copies or unknown sizes of inputs.

    The metadata tells how outputs update variables.
    """
    has_writes = any(node.mutates for node in graph.nodes)
    if "source" in graph.attrs and not has_writes:
        return graph
    check_devices(graph)
    graph = lower_mxnet(graph)
    if any(value.dtype is None and value.container is None for value in graph.inputs):
        graph = infer_type(graph)
        if untyped := [value.name for value in graph.inputs if value.dtype is None and value.container is None]:
            raise ModelError(f"the type of the input {untyped[0]!r} is unknown; give it to infer_type")
    if any(None in (value.shape or ()) for value in graph.inputs):
        graph = infer_shape(graph)
    graph = _with_updates(graph) if has_writes else copy_graph(graph)
    for index in range(len(graph.inputs)):
        open_unknown_sizes(graph, index)
    for node in graph.nodes:
        if node.op in DEVICE_COPIES:
            node.domain, node.op = "", "Identity"
    forget_shapes(graph)  # Backward inference may have guessed a size that depends on data.
    return graph


def _with_updates(graph: Graph) -> Graph:
    pure, updates = without_mutation(graph)
    outputs = {value.name: updates.get(value.name, value.name) for value in graph.outputs}
    metadata = {VARIABLES_KEY: json.dumps({"updates": updates, "outputs": outputs})}
    return replace(pure, attrs={"metadata": graph.attrs.get("metadata", {}) | metadata})
