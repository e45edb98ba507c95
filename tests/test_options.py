"""``Options`` itself, declared shapes, and ``model_options``."""

import dataclasses
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper
from small_models import FLOAT, assert_close, assert_right, build, classifier, node, normal, save

import stretto
import stretto.onnxruntime as ort
from stretto.signature import TensorInfo

TEN = {
    "reduce_fp32_to_fp16": False,
    "reduce_fp32_to_bf16": False,
    "debug": False,
    "debug_to_file": None,
    "shape_inference_method": "infer_and_validate",
    "allow_expanded_dims": False,
    "import_enabled": False,
    "export_enabled": False,
    "profiling_enabled": False,
    "model_options": {},
}
EXACT = {"cpu": {"fast_math": False}}


def tune_at_once(source, *samples, **options):
    return stretto.tune(source, *samples, time_budget=0, **options)


both_ways = pytest.mark.parametrize("make", [stretto.load, tune_at_once])


def test_options_are_listed_copied_and_passed_whole():
    assert all(f"  {name}: {default!r}" in str(stretto.Options()).splitlines() for name, default in TEN.items())
    groups = {"cpu": {"fast_math": False}}
    options = stretto.Options(threads=1, model_options=groups)
    groups["cpu"]["fast_math"] = True
    copy = dataclasses.replace(options, import_enabled=True)
    assert (copy.threads, copy.model_options, copy.import_enabled, options.import_enabled) == (1, EXACT, True, False)
    assert {pickle.loads(pickle.dumps(copy))} == {copy}
    assert stretto.load(classifier(), options=options, import_enabled=True).options == copy
    assert tune_at_once(classifier(), options=copy).options == dataclasses.replace(copy, time_budget=0)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"reduce_fp32_to_fp16": True, "reduce_fp32_to_bf16": True}, "exclude each other"),
        ({"reduce_fp32_to_fp16": True, "tolerance": 0.1}, "does not go with"),
        ({"debug": "no"}, "debug must be True or False"),
        ({"debug_to_file": True}, "path of a folder"),
        ({"shape_inference_method": "validate"}, "did you mean 'validate_only'"),
        ({"model_options": {"cpu": {"fastmath": False}}}, "did you mean 'fast_math'"),
        ({"model_options": {"cpu": {"FastMathEnabled": False}}}, "did you mean 'fast_math'"),
        ({"model_options": {"CpuAcc": {}}}, "did you mean 'cpu'"),
        ({"model_options": {"cpu": {"fast_math": "false"}}}, "fast_math must be True or False"),
        ({"model_options": {"fast_math": False}}, "grouped by back end"),
        ({"options": {"threads": 1}}, "must be a stretto.Options"),
    ],
)
def test_bad_options_are_refused(keywords, cause):
    with pytest.raises(stretto.OptionError, match=cause):
        stretto.tune(classifier(), **keywords)


def declaring(hidden=None, output=("n", 3)):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "dense"), helper.make_node("Relu", ["h"], ["y"], "last")]
    model = build(nodes, {"x": (FLOAT, ["n", 4])}, {"y": (FLOAT, output)}, w=normal(4, 3))
    model.graph.value_info.extend([helper.make_tensor_value_info("h", FLOAT, hidden)] if hidden else [])
    return model


@both_ways
@pytest.mark.parametrize("method", ["infer_and_validate", "validate_only"])
def test_a_contradiction_names_its_layer(make, method):
    with pytest.raises(stretto.ModelError, match=r"'dense' \(MatMul\) gives 'h' the shape \[n, 3\].*\[n, 5\]"):
        make(declaring(["n", 5]), shape_inference_method=method)
    with pytest.raises(stretto.ModelError, match=r"'last' \(Relu\).*allow_expanded_dims accepts"):
        make(declaring(["n", 3], ["n", 1, 3]), shape_inference_method=method)


@both_ways
def test_only_validate_only_demands_declarations(make):
    assert make(declaring(["n", 3]), shape_inference_method="validate_only").outputs[0].shape == ("n", 3)
    for source, layer in [(declaring(), "dense"), (declaring([None, 3]), "dense"), (declaring(["n", 3], None), "last")]:
        assert stretto.load(source).outputs[0].shape == ("n", 3)
        with pytest.raises(stretto.ModelError, match=f"'{layer}'.*fills no gaps"):
            make(source, shape_inference_method="validate_only")


def test_what_exporters_write_for_the_unknown_is_no_contradiction():
    squeeze = build([node("Squeeze", "x", "y")], {"x": (FLOAT, ["n", 4])}, {"y": (FLOAT, [4])})
    for source in (declaring([1, 3], []), declaring([-1, 3], [0, 0]), squeeze):
        assert_right(stretto.load(source), source, {"x": normal(1, 4)})


def test_a_cached_program_does_not_hide_a_refusal(tmp_path):
    path = save(declaring(["n", 1, 3]), tmp_path / "stale.onnx")
    stretto.load(path, allow_expanded_dims=True)
    stretto.load(path, shape_inference_method="infer_only")
    assert ort.InferenceSession(path).run(None, {"x": normal(2, 4)})[0].shape == (2, 3)
    with pytest.raises(stretto.ModelError, match="'dense'"):
        stretto.load(path)


@both_ways
def test_expanded_dims_are_accepted_in_declarations_feeds_and_buffers(make):
    source, x = declaring([1, "n", 3, 1], ["n", 1, 3]), normal(2, 4)
    model = make(source, allow_expanded_dims=True, import_enabled=True, export_enabled=True)
    expected, y = stretto.load(declaring()).run({"x": x}), np.zeros((2, 1, 3), np.float32)
    assert_close(model.run({"x": x.reshape(1, 2, 1, 4)}), expected)
    assert_close(model.run({"x": x[0]}), {"y": expected["y"][:1]})
    assert model.run({"x": x}, {"y": y})["y"] is y and np.allclose(y[:, 0], expected["y"])
    with pytest.raises(stretto.InputError, match=r"has shape \[4, 2\]"):
        model.run({"x": normal(4, 2)})
    with pytest.raises(stretto.InputError, match=r"has shape \[4\]"):
        stretto.load(declaring()).run({"x": x[0]})
    with pytest.raises(stretto.ModelError, match="'dense'"):
        make(declaring([1, "n", 5]), allow_expanded_dims=True)


def test_expanded_dims_are_accepted_in_samples(tmp_path):
    np.save(tmp_path / "x.npy", normal(1, 5, 1, 4))
    for samples in ({"x": normal(5, 1, 4)}, tmp_path / "x.npy"):
        assert tune_at_once(declaring(), samples, allow_expanded_dims=True).plan.sizes == {"n": 5}


@pytest.mark.parametrize(
    ("declared", "given", "fitted"),
    [
        (("n", 3, "h", "w"), (3, 8, 9), (1, 3, 8, 9)),
        (("n", "length"), (7,), (1, 7)),
        ((5, 1), (5,), (5, 1)),
        ((), (1, 1), ()),
        ((1, 1), (), (1, 1)),
        (("a", "b", 2), (7, 2, 1), (7, 2, 1)),  # Either of two places would do, so it is left to be refused.
    ],
)
def test_where_sizes_of_one_go(declared, given, fitted):
    assert TensorInfo("x", np.dtype(np.float32), declared).expanded(given) == fitted


def test_saving_a_default_plan_drops_the_one_in_the_source(tmp_path):
    stretto.load(classifier(), reduce_fp32_to_bf16=True).save(path := tmp_path / "net.onnx")
    stretto.load(path, stretto.load(classifier()).plan).save(path)
    assert stretto.load(path).plan.reduced_type is None


def levels(model):
    return {step.routine.split("/")[1] for step in model.plan.walk()}


@both_ways
def test_without_fast_math_nothing_rounds_differently(make, tmp_path):
    shape = [1, 32, 16, 16]
    conv = node("Conv", "x w", "y", pads=[1] * 4)
    source = build([conv], {"x": (FLOAT, shape)}, {"y": (FLOAT, shape)}, w=normal(32, 32, 3, 3) / 17)
    path = save(source, tmp_path / "conv.onnx")
    fast, exact = make(path), make(path, model_options=EXACT)
    assert (levels(fast), levels(exact)) == ({"fast", "faster"}, {"fast"})
    assert_right(exact, source, {"x": normal(*shape)})
    fast.save(tmp_path / "fast.onnx")
    exact.save(tmp_path / "exact.onnx")
    assert levels(stretto.load(tmp_path / "fast.onnx", model_options=EXACT)) == {"fast"}
    assert levels(stretto.load(tmp_path / "exact.onnx")) == {"fast"}
    onnx.checker.check_model(tmp_path / "exact.onnx")
