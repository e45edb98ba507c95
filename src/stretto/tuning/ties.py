"""What a plan is checked against, in a model that rounds its activations to integers or to float16."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.graph import Graph, Node, Value
from stretto.metrics import relative_error
from stretto.ops.evaluation import evaluate
from stretto.options import FLOAT32_ERROR
from stretto.passes.half_precision import widen_halves
from stretto.passes.inference import inferred_copy
from stretto.tuning.contender import Expected, judged
from stretto.tuning.preparation import Sample

# The input whose last bits decide which way each rounds.
_DECISIVE = {"QuantizeLinear": 0, "DynamicQuantizeLinear": 0, "QLinearConv": 6, "QLinearMatMul": 6}


def reference_of(source: Graph) -> Graph:
    """The inferred source, with its float16 layers in float32, as every plan has them."""
    widen_halves(graph := inferred_copy(source))
    return graph


def tie_error(source: Graph, expected: Expected) -> float:
    """The error that ties explain: twice as far as the outputs move if whatever is rounded was first off by what
    float32 plans may be. A number near a tie then lands a whole step away, and upsets more ties in later layers."""
    reference = reference_of(source)
    if not any(map(_rounded, reference.nodes)):
        return 0.0
    return 2 * max(
        relative_error(array, outputs[value.name])
        for sample, outputs in expected
        for size in (FLOAT32_ERROR, -FLOAT32_ERROR)
        for value, array in zip(judged(reference), _nudged_run(reference, sample, size))
    )


def _rounded(node: Node) -> Value | None:
    is_narrowing = node.op == "Cast" and node.output.dtype == "float16"
    value = node.input(_DECISIVE.get(node.op, 0)) if is_narrowing or node.op in _DECISIVE else None
    is_weight = value is not None and value.constant is not None and value is node.input(0)
    return value if value is not None and value.dtype == "float32" and not is_weight else None


def _nudged_run(graph: Graph, sample: Sample, size: float) -> list[Any]:
    arrays, rng = dict(zip(graph.inputs, sample.inputs)), np.random.default_rng(0)
    last_reader = {value: node for node in graph.nodes for value in node.reads if value not in graph.outputs}
    for node in graph.nodes:
        given: dict[Value, Any] = {value: arrays.get(value, value.constant) for value in node.reads}
        if value := _rounded(node):
            given[value] = (given[value] * (1 + rng.choice([size, -size], np.shape(given[value])))).astype(np.float32)
        arrays.update(zip(node.outputs, evaluate(node, given, sample.sizes)))
        for value in given:
            if last_reader.get(value) is node:
                arrays.pop(value, None)
    return [arrays.get(value, value.constant) for value in graph.outputs]
