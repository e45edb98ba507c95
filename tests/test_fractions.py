"""Sizes that pass through floating point are followed exactly, or not at all."""

import numpy as np
import pytest
from hard_cases import _Graph
from onnx import TensorProto

import stretto
from stretto import ops
from stretto.passes.inference import inferred_copy

FORMULAS = {
    "scaled": (True, lambda g, n: g.Floor(g.Mul(n, g.const(0.75)))),
    "truncated": (True, lambda g, n: g.Add(g.Mul(n, g.const(1.5)), g.const(0.25))),
    "divided": (True, lambda g, n: g.Ceil(g.Div(g.Sub(n, g.const(0.5)), g.const(3)))),
    "moved": (True, lambda g, n: g.Gather(g.Concat(g.const([0.5]), g.Mul(n, n), axis=0), g.ints(1))),
    "inexact factor": (False, lambda g, n: g.Floor(g.Mul(n, g.const(0.7)))),
    "rounded quotient": (False, lambda g, n: g.Mul(g.Div(n, g.const(41)), g.const(41))),
}


def counted(make):
    """Whether the length of the result is inferred. If so, it must be right."""
    g = _Graph("fractions", opset=17)
    model, _ = g.finish([make(g, g.Cast(g.Shape(g.feed(g.normal(5), ["n"])), to=TensorProto.FLOAT))])
    graph = inferred_copy(stretto.read(model))
    for n in range(1, 50) if graph.outputs[0].is_sized else ():
        (result,) = ops.run_reference(graph, {"x0": np.zeros(n, np.float32)}).values()
        assert result.shape == (stretto.graph.dims.evaluate(graph.outputs[0].dims[0], {"n": n}),)
    return graph.outputs[0].is_sized


@pytest.mark.parametrize("name", FORMULAS)
def test_a_size_computed_in_floats(name):
    is_exact, formula = FORMULAS[name]
    assert counted(lambda g, n: g.ConstantOfShape(g.Cast(formula(g, n), to=TensorProto.INT64))) == is_exact


@pytest.mark.parametrize(("step", "is_whole"), [(1, True), (3, True), (0.3, False)])
def test_a_range_of_floats(step, is_whole):
    assert counted(lambda g, n: g.Range(g.const(0), g.Squeeze(n), g.const(step))) == is_whole
