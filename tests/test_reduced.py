"""``reduce_fp32_to_fp16`` and ``reduce_fp32_to_bf16``."""

import math
from dataclasses import replace

import numpy as np
import pytest
from routine_cases import Builder
from routine_harness import candidates, catalog_of, run_alone, wide_reference
from small_models import FLOAT, build, classifier, node, normal, onnxruntime_outputs, save
from test_control import BRANCHES

import stretto
from stretto import ops
from stretto.metrics import relative_error
from stretto.routines.forward import STORES
from stretto.tuning.catalog import Catalog
from stretto.tuning.preparation import prepare
from stretto.tuning.ranges import _bounds

FP16, BF16 = {"reduce_fp32_to_fp16": True}, {"reduce_fp32_to_bf16": True}
OPTIONS = {"float16": FP16, "bfloat16": BF16}
ERRORS = {"float16": (2e-5, 2e-3), "bfloat16": (2e-4, 2e-2)}
FEED = {"image": normal(1, 3, 8, 8)}


def error_of(model, source, feed):
    outputs = model.run(feed)
    assert all(array.dtype == np.float32 for array in outputs.values())
    return relative_error(outputs, onnxruntime_outputs(source, feed))


def types(model):
    return [step.narrow_type for step in model.plan.walk() if step.op.startswith(("Conv", "Linear"))]


def stored(model):
    return {name: step.params[STORES] for step in model.plan.steps if STORES in step.params for name in step.values}


def rows(*nodes, **weights):
    return build([*nodes], {"x": (FLOAT, [4, 32])}, {"y": (FLOAT, [4, 32])}, **weights)


@pytest.mark.parametrize("make", [stretto.load, stretto.tune])
@pytest.mark.parametrize("dtype", OPTIONS)
def test_layers_use_the_type_also_after_saving(make, dtype, tmp_path):
    path, (least, most) = save(classifier(), tmp_path / "net.onnx"), ERRORS[dtype]
    assert types(stretto.load(path)) == [None, None]
    model = make(path, threads=1, **OPTIONS[dtype])
    assert types(model) == [dtype] * 2 and least < error_of(model, classifier(), FEED) < most
    model.save(path)
    np.testing.assert_equal(stretto.load(path, threads=1).run(FEED), model.run(FEED))
    assert error_of(stretto.load(path, routines=["cpu:float32"]), classifier(), FEED) < 1e-6
    (other,) = OPTIONS.keys() - {dtype}
    assert types(stretto.load(path, **OPTIONS[other])) == [other] * 2


def test_bodies_and_programs_for_unusual_shapes_use_it_too():
    assert types(stretto.load(BRANCHES, **BF16)) == ["bfloat16"]
    nodes, open_rows = [node("Add", "a b", "s"), node("MatMul", "s w", "y")], (FLOAT, ["n", 32])
    source = build(nodes, {"a": open_rows, "b": (FLOAT, ["m", 32])}, {"y": open_rows}, w=normal(32, 32))
    model = stretto.load(source, stretto.load(source, **BF16).plan)
    assert error_of(model, source, {"a": normal(3, 32), "b": normal(1, 32)}) > ERRORS["bfloat16"][0]


def test_weights_that_the_type_cannot_hold_stay_float32():
    huge, tiny = normal(32, 32) * 1e5, normal(32, 32, seed=1) * 1e-9
    source = rows(node("MatMul", "x huge", "h"), node("Relu", "h", "r"), node("MatMul", "r tiny", "y"), **locals())
    model = stretto.load(source, **FP16)
    assert types(model) == [None, "float16"] and error_of(model, source, {"x": normal(4, 32)}) < 1e-3


def test_activations_are_stored_in_float16_only_where_they_are_sure_to_fit():
    source = rows(
        node("Relu", "x", "any"),
        node("Softmax", "any", "unit"),
        node("Mul", "unit large", "scaled"),
        node("LayerNormalization", "scaled ones", "normed"),
        node("Softmax", "normed", "faint"),
        node("Log", "faint", "y"),
        large=np.float32(1e6),
        ones=np.full(32, 8, np.float32),
    )
    model = stretto.load(source, **FP16)
    assert stored(model) == {} and error_of(model, source, {"x": 1e6 * normal(4, 32)}) < 1e-4
    bounded = rows(node("Tanh", "x", "t"), node("LayerNormalization", "t ones", "y"), ones=np.ones(32, np.float32))
    model = stretto.load(bounded, **FP16)
    assert stored(model) == {"t": "float16"} and 2e-5 < error_of(model, bounded, {"x": normal(4, 32)}) < 1e-3


def test_positions_and_angles_stay_float32():
    nodes = [node("MatMul", "x rates", "angles"), node("Concat", "angles angles", "both", axis=0)]
    source = rows(*nodes, node("Sin", "both", "y"), rates=normal(32, 32))
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 8
    assert error_of(stretto.load(source, **BF16), source, {"x": 100 * normal(4, 32)}) < 1e-3


def test_storage_in_bfloat16_neither_makes_nor_hides_infinities():
    source = rows(node("Neg", "x", "n"), node("Concat", "n n", "c", axis=0), node("Abs", "c", "y"))
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 8
    x = normal(4, 32)
    x[0, :4] = np.finfo(np.float32).max, np.finfo(np.float32).min, np.inf, np.nan
    model = stretto.load(source, **BF16)
    assert stored(model)["n"] == "bfloat16"
    np.testing.assert_allclose(model.run({"x": x})["y"][:4], abs(x), 4e-3)


def test_no_value_exceeds_its_bound():
    g = Builder("bounds", is_open=False)
    x = g.conv(g.Tanh(g.image(1, 4, 6, 6)), 4, 8)
    x = g.Concat(g.HardSwish(x), g.Mul(x, g.Sigmoid(x)), g.MaxPool(x, kernel_shape=[1, 1]), axis=1)
    x = g.LayerNormalization(g.conv(x, 24, 24, group=24), g.weight(6), g.weight(6))
    model, feeds = g.finish([g.MatMul(x, g.weight(6, 5))])
    graph = prepare(stretto.read(model))
    bounds, arrays = _bounds(graph), ops.trace_reference(graph, {name: 1e6 * x for name, x in feeds.items()})
    assert all(abs(arrays[value]).max() <= bound < math.inf for value, bound in bounds.items())


@pytest.mark.parametrize(("isa", "is_open"), [("avx512", False), ("generic", True)])
@pytest.mark.parametrize("dtype", OPTIONS)
def test_every_candidate_keeps_to_its_error(dtype, isa, is_open):
    g = Builder("reduced", is_open)
    hidden = g.Relu(g.MatMul(g.tensor(7, 9), g.weight(9, 35)))
    model, feeds = g.finish([g.conv(g.image(1, 6, 5, 4), 6, 10, group=2), g.MatMul(hidden, g.weight(35, 130))])
    wide = catalog_of(model, feeds, isa)
    catalog, arrays = (
        Catalog(wide.graph, replace(wide.machine, reduced_type=dtype)),
        ops.trace_reference(wide.graph, feeds),
    )
    offers = [offer for offers in catalog.offers.values() for offer in offers if "reduced" in offer.routine.name]
    assert {offer.routine.name for offer in offers} == {"reduced", "reduced_sparse"}
    for routine in (routine for offer in offers for routine in candidates(offer)):
        results = run_alone(routine, arrays)
        for value, expected in wide_reference(routine, arrays).items():
            assert relative_error(results[value], expected) < 2 * routine.noises()[0].size, routine.params
