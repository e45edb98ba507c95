"""What a plan is checked against, in a model that rounds or compares its activations."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from stretto.graph import Graph, Node, Value
from stretto.metrics import relative_error
from stretto.ops.evaluation import evaluate, run_graph
from stretto.options import FLOAT32_ERROR
from stretto.passes.half_precision import widen_halves
from stretto.passes.inference import inferred_copy
from stretto.tuning.contender import Expected, judged
from stretto.tuning.preparation import Sample

# The input whose last bits decide which way each rounds.
_DECISIVE = {"QuantizeLinear": 0, "DynamicQuantizeLinear": 0, "QLinearConv": 6, "QLinearMatMul": 6}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_PRODUCT_SHARE = 0.01  # Of the error that a whole float32 plan may have, what one product usually has.


def reference_of(source: Graph) -> Graph:
    """The inferred source, with its float16 layers in float32, as every plan has them."""
    widen_halves(graph := inferred_copy(source))
    return graph


def tie_errors(source: Graph, expected: Expected) -> dict[str, float]:
    """The error that ties explain, for each output that they reach: twice as far as those outputs move if whatever is
    rounded was first off by what float32 plans may be. A number near a tie then lands a whole step away, and upsets
    more ties in later layers.

    A comparison, such as a gradient makes for each ReLU, is likewise upset by the errors of the products before it.
    """
    reference = reference_of(source)
    comparisons = _comparisons(reference)
    upset = _downstream(reference, {*filter(_rounded, reference.nodes), *comparisons})
    if not (reached := [value.name for value in judged(reference) if value in upset]):
        return {}
    errors = (
        relative_error(array, outputs[value.name])
        for sample, outputs in expected
        for size in (FLOAT32_ERROR, -FLOAT32_ERROR)
        for value, array in zip(judged(reference), _nudged_run(reference, sample, size, bool(comparisons)))
        if value in upset and value.name in outputs
    )
    return dict.fromkeys(reached, 2 * max(errors, default=0.0))


def without_noise(source: Graph, expected: Expected) -> Expected:
    """Without the outputs that are zero but for rounding, such as the gradient of the bias of attention's keys."""
    reference = reference_of(source)

    def meaningful(sample: Sample, outputs: Mapping[str, Any]) -> dict[str, Any]:
        exact = dict(zip((value.name for value in reference.outputs), run_graph(reference, *sample, wide=True)))
        return {
            name: y for name, y in outputs.items() if not 1 / FLOAT32_ERROR < relative_error(y, exact[name]) < np.inf
        }

    return [(sample, meaningful(sample, outputs)) for sample, outputs in expected]


def _comparisons(graph: Graph) -> list[Node]:
    """Those of numbers that follow from a product. The likes of a mask's come out the same under any plan."""
    inexact = _downstream(graph, {node for node in graph.nodes if node.op in _PRODUCTS})
    return [
        node
        for node in graph.nodes
        if node.op in _COMPARISONS or (node.op == "MaxPool" and len(node.outputs) > 1)
        if any(value in inexact and value.dtype == "float32" for value in node.reads)
    ]


def _downstream(graph: Graph, starts: Container[Node]) -> set[Value]:
    """The results of these nodes, and all whose elements follow from them."""
    values: set[Value] = set()
    for node in graph.nodes:
        if node in starts or (node.op not in ("Shape", "Size") and not values.isdisjoint(node.reads)):
            values.update(node.outputs)
    return values


def _rounded(node: Node) -> Value | None:
    is_narrowing = node.op == "Cast" and node.output.dtype == "float16"
    value = node.input(_DECISIVE.get(node.op, 0)) if is_narrowing or node.op in _DECISIVE else None
    is_weight = value is not None and value.constant is not None and value is node.input(0)
    return value if value is not None and value.dtype == "float32" and not is_weight else None


def _nudged_run(graph: Graph, sample: Sample, size: float, compares: bool) -> list[Any]:
    arrays, rng = dict(zip(graph.inputs, sample.inputs)), np.random.default_rng(0)
    last_reader = {value: node for node in graph.nodes for value in node.reads if value not in graph.outputs}

    def nudged(x: Any, by: float) -> np.ndarray:
        return (x * (1 + rng.choice([by, -by], np.shape(x)))).astype(np.float32)

    for node in graph.nodes:
        given: dict[Value, Any] = {value: arrays.get(value, value.constant) for value in node.reads}
        if value := _rounded(node):
            given[value] = nudged(given[value], size)
        elif compares and node.op in _PRODUCTS and (value := node.input(0)).dtype == "float32":
            given[value] = nudged(given[value], size * _PRODUCT_SHARE)
        arrays.update(zip(node.outputs, evaluate(node, given, sample.sizes)))
        for value in given:
            if last_reader.get(value) is node:
                arrays.pop(value, None)
    return [arrays.get(value, value.constant) for value in graph.outputs]
