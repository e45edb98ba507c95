"""The gradient pass: its parameters, its errors, and the graphs that it makes."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stretto
from stretto import InputError, ModelError, OptionError
from stretto.formats.onnx_export import as_onnx
from stretto.graph.fingerprint import fingerprint
from stretto.ops import run_reference
from stretto.passes import (
    GraphBuilder,
    apply_passes,
    gradient,
    infer_shape,
    place_device,
    print_graph_ir,
    register_gradient,
    unregister_gradient,
)
from stretto.tuning.contender import Contender

EXAMPLES = Path(__file__).parents[1] / "examples"
X = np.float32([1, 2, 3])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def of_x(function, shape=(3,)):
    """The graph of ``y = function(b, x)``."""
    b = GraphBuilder()
    return b.graph(b.Identity(function(b, b.variable("x", shape)), name="y"))


def blocked(b, x):
    return b.StopGradient(x, domain="stretto")


def small_cnn(batch=2):
    b = GraphBuilder()
    x = b.variable("data", (batch, 3, 12, 12))
    w1, b1, w2, b2, w3, b3 = (
        b.variable(f"w{index}", value=normal(*shape) / 4)
        for index, shape in enumerate([(8, 3, 3, 3), (8,), (8, 8, 3, 3), (8,), (10, 72), (10,)])
    )
    x = b.MaxPool(b.Relu(b.Conv(x, w1, b1, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    x = b.Tanh(b.Conv(x, w2, b2, pads=[1] * 4, strides=[2, 2]))
    return b.graph(b.LogSoftmax(b.Gemm(b.Flatten(x), w3, b3, transB=1), name="y"))


def test_seeds_become_inputs():
    b = GraphBuilder()
    x, y = b.variable("x"), b.variable("y")
    graph = b.graph(x + b.Sqrt(y), b.Log(x))
    before = fingerprint(graph)
    backward = gradient(graph, graph.outputs, ["x", "y"], ["g1", "g2"])
    assert fingerprint(graph) == before
    assert [value.name for value in backward.inputs] == ["x", "y", "g1", "g2"]
    assert all(f"%{name}" in print_graph_ir(backward).partition("{")[2] for name in ("g1", "g2"))
    results = run_reference(backward, {"x": X, "y": X * X, "g1": X, "g2": 2 * X})
    assert list(results) == ["x_grad", "y_grad"]
    np.testing.assert_allclose([*results.values()], [X + 2, [0.5] * 3])


def test_a_small_cnn_has_a_gradient_like_each_input():
    graph = small_cnn()
    model = stretto.load(gradient(graph, "y", graph.inputs, "dy"))
    assert [(y.dtype, y.shape) for y in model.outputs] == [(np.float32, x.shape) for x in graph.inputs]
    assert len(model.outputs) == 7
    assert not [step.op for step in model.plan.steps if step.routine.endswith("naive")]


def test_shapes_come_from_hints_and_seeds_take_those_of_ys():
    b = GraphBuilder()
    x, w, seed = b.variable("x", notes={"shape": "(2, 3)"}), b.variable("w", (None, 4)), b.variable("dy", None, None)
    model = stretto.load(gradient(b.graph(y := x @ w), y, w, seed))
    assert [value.shape for value in (*model.inputs, *model.outputs)] == [(2, 3), (3, 4), (2, 4), (3, 4)]


def test_a_tuned_gradient_is_saved_with_its_plan(tmp_path):
    graph, feed = small_cnn("batch"), {"data": normal(2, 3, 12, 12), "dy": normal(2, 10)}
    tuned = stretto.tune(gradient(graph, "y", ["w4", "w5"], "dy"), [feed], time_budget=0.5)
    tuned.save(tmp_path / "gradient.onnx")
    loaded = stretto.load(tmp_path / "gradient.onnx")
    assert loaded.plan.time == tuned.plan.time
    np.testing.assert_array_equal(loaded.run(feed)["w4_grad"], tuned.run(feed)["w4_grad"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["kinked", "shift"])
def test_tuning_allows_for_kinks_and_for_gradients_that_are_zero_but_for_rounding(name):
    b, w = GraphBuilder(), normal(300, 40)
    x, shift = b.variable("kinked", (8, 300)), b.variable("shift", (8, 1))
    y = b.Relu(x @ w - (normal(8, 300).astype(float) @ w).astype(np.float32)) if name == "kinked" else x @ w * 0.1
    feed = {"kinked": normal(8, 300), "shift": normal(8, 1) * (name == "shift"), "dy": normal(8, 40)}
    backward = gradient(b.graph(y := b.Softmax(y + shift)), y, name, "dy", keep=y)
    assert (stretto.tune(backward, [feed], time_budget=0).plan.error > 0.01) == (name == "kinked")


def test_a_comparison_excuses_no_error_in_outputs_that_it_does_not_reach(monkeypatch):
    b, w, feed = GraphBuilder(), normal(300, 40), {"x": normal(8, 300)}
    scores = b.MatMul(b.variable("x", (8, 300)), w, name="scores")
    graph = b.graph(scores, b.Greater(scores, feed["x"] @ w, name="ties"))
    right = Contender.run
    monkeypatch.setattr(Contender, "run", lambda *call: [right(*call)[0] * 1.01, right(*call)[1]])
    with pytest.warns(stretto.PlanWarning, match="by 1.0e-02"):
        stretto.tune(graph, [feed], time_budget=0)


def test_the_gradient_crosses_devices():
    placed = place_device(
        of_x(lambda b, x: b.Exp(b.Neg(x, notes={"on": "a"}), notes={"on": "b"})), "on", {"a": 0, "b": 1}
    )
    np.testing.assert_allclose(stretto.load(gradient(placed, "y", "x")).run({"x": X})["x_grad"], -np.exp(-X), 1e-6)


def test_a_product_over_an_empty_slice_is_zero():
    model = stretto.load(of_x(lambda b, x: x.part(1, 1) @ x.part(1, 1).transpose(1, 0), (5, "n")))
    for x in (normal(5, 4), normal(5, 1)):
        result = model.run({"x": x}, out={"y": np.ones((5, 5), np.float32)})["y"]
        np.testing.assert_allclose(result, x[:, 1:] @ x[:, 1:].T, atol=1e-6)


def test_two_losses_are_summed_and_a_blocked_input_gets_zeros():
    b = GraphBuilder()
    x, other = b.variable("x", (3,)), b.variable("other", (3,))
    graph = b.graph(b.ReduceSumSquare(x), b.ReduceSum(b.Exp(x) + blocked(b, other)))
    backward = gradient(graph, graph.outputs, ["x", "other"])
    assert (backward.outputs[0].producer.name, len(backward.outputs[0].producer.inputs)) == ("grad_sum", 2)
    assert infer_shape(backward).attrs["shape_num_unknown_nodes"] == 0
    assert backward.outputs[1].producer.name == "zeros_like"
    results = run_reference(backward, {"x": X, "other": X})
    np.testing.assert_allclose([*results.values()], [2 * X + np.exp(X), 0 * X], 1e-6)


def test_a_blocked_value_still_runs():
    graph = of_x(lambda b, x: x * blocked(b, x))
    np.testing.assert_array_equal(stretto.load(graph).run({"x": X})["y"], X * X)
    np.testing.assert_array_equal(stretto.load(gradient(graph, "y", "x")).run({"x": X})["x_grad"], X)


@pytest.mark.parametrize("is_training", [False, True])
def test_dropout_passes_the_gradient_where_it_passes_the_input(is_training):
    graph = of_x(lambda b, x: b.several(2, "Dropout", x, 0.75, np.array(is_training))[0], (40,))
    results = run_reference(gradient(graph, "y", "x", "x", keep="y"), {"x": normal(40)})
    np.testing.assert_allclose(results["x_grad"], results["y"], 1e-6)


@pytest.mark.parametrize(("seed", "expected"), [(None, 1), (3, 3), (X, X), ("x", X), ("y", X * X)])
def test_kinds_of_seed(seed, expected):
    backward = gradient(of_x(lambda b, x: x * x), "y", "x", seed, keep="y")
    results = run_reference(backward, {"x": X})
    np.testing.assert_array_equal([results["x_grad"], results["y"]], [2 * X * expected, X * X])


def test_by_a_constant_and_by_a_value_in_between():
    b = GraphBuilder()
    weights = b.constant(2 * X, None)
    graph = b.graph(b.Mul(b.Exp(b.variable("x", (3,)), name="h"), weights, name="y"))
    results = run_reference(gradient(graph, "y", [weights, "h"]), {"x": X})
    np.testing.assert_allclose([*results.values()], [np.exp(X), 2 * X], 1e-6)


def test_it_applies_by_name_and_to_its_own_result():
    first = apply_passes(of_x(lambda b, x: x * x * x), "Gradient", ys=["y"], xs=["x"])
    np.testing.assert_array_equal(run_reference(gradient(first, "x_grad", "x"), {"x": X}).popitem()[1], 6 * X)


def test_open_sizes_stay_open():
    model = stretto.load(gradient(of_x(lambda b, x: b.ReduceMean(x * x, [1]), ("rows", None)), "y", "x", "dy"))
    for x in (normal(2, 3), normal(5, 1), normal(0, 4)):
        np.testing.assert_allclose(model.run({"x": x, "dy": x[:, :1]})["x_grad"], 2 * x * x[:, :1] / x.shape[1], 1e-6)


def test_open_sizes_that_were_taken_as_equal_must_be():
    b = GraphBuilder()
    graph = b.graph(b.variable("x", ("n",)) * b.variable("z", ("m",)))
    model = stretto.load(gradient(graph, graph.outputs, "z"))
    np.testing.assert_array_equal(model.run({"x": X, "z": -X})["z_grad"], X)
    with pytest.raises(InputError):
        model.run({"x": X, "z": X[:1]})


def test_aggregate_fun():
    graph = of_x(lambda b, x: x * 2 + x * 5)
    backward = gradient(graph, "y", "x", aggregate_fun=lambda parts: parts[0].builder.Max(*parts))
    np.testing.assert_array_equal(run_reference(backward, {"x": X})["x_grad"], [5] * 3)


def test_attr_hint_fun_sees_the_gradients_that_no_operator_shapes():
    hinted = []

    def hint(src, like):
        hinted.append(like.value.name)
        return src.builder.Reshape(src, src.builder.Shape(like))

    backward = gradient(of_x(lambda b, x: b.Exp(x)), "y", "x", "dy", attr_hint_fun=hint)
    assert hinted == ["y"]
    np.testing.assert_allclose(run_reference(backward, {"x": X, "dy": X[None]})["x_grad"], X * np.exp(X), 1e-6)


def test_zero_ops_let_zeros_through_an_operator_without_a_rule():
    b = GraphBuilder()
    y = b.Hardmax(b.variable("x", (3,)), name="y")
    graph = b.graph(y, b.ConstantOfShape([3], name="nothing"))
    with pytest.raises(ModelError, match=r"'y' \(Hardmax\) has no gradient rule"):
        gradient(graph, "y", "x", "nothing")
    backward = gradient(graph, "y", "x", "nothing", zero_ops=["zeros_like"])
    np.testing.assert_array_equal(run_reference(backward, {"x": X})["x_grad"], 0 * X)
    assert gradient(graph, "y", "x", "nothing", zero_ops=["Floor", "ConstantOfShape"]).nodes[-1].op == "Floor"


@pytest.mark.parametrize("copy", ["", "Sum"])
def test_repeated_results_are_copied(copy):
    b = GraphBuilder()
    graph = b.graph(b.Neg(b.variable("x", (3,)) + b.variable("z", (3,)), name="y"))
    backward = gradient(graph, "y", ["x", "z"], "dy", copy_op_str=copy)
    first, second = (value.producer for value in backward.outputs)
    assert (second.op, second.name) == (copy or "Identity", f"{first.name}_0_copy")
    results = stretto.load(backward).run({"x": X, "z": X, "dy": X})
    np.testing.assert_array_equal([results["x_grad"], results["z_grad"]], [-X, -X])


def test_mirror_fun_lowers_the_arena_even_through_onnx():
    b = GraphBuilder()
    x, w = b.variable("x", (256, 32)), normal(32, 32) / 6
    for index in range(16):
        x = b.Tanh(x @ w, name=f"kept{index}" if index % 4 == 3 else None)
    graph, feed, results, sizes = b.graph(x), {"x": normal(256, 32)}, [], []
    for mirror in (None, lambda node: not node.name.startswith("kept")):
        backward = gradient(graph, x, "x", mirror_fun=mirror)
        assert sum(node.name.endswith("_mirror") for node in backward.nodes) == (24 if mirror else 0)
        model = stretto.load(as_onnx(backward), routines=["cpu/fast"])
        results.append(model.run(feed)["x_grad"])
        sizes.append(model._program.arena_bytes)
    np.testing.assert_array_equal(*results)
    assert sizes[1] < 0.6 * sizes[0]


def test_a_chain_deeper_than_the_stack():
    b = GraphBuilder()
    y = b.variable("x", (3,))
    for _ in range(2 * sys.getrecursionlimit()):
        y = b.Abs(y)
    backward = gradient(b.graph(y), y, "x", mirror_fun=lambda node: True)
    np.testing.assert_array_equal(run_reference(backward, {"x": -X})["x_grad"], [-1] * 3)


def test_a_rule_of_the_users_own():
    graph, usual = of_x(lambda b, x: b.Round(x) * x), unregister_gradient("Round")
    register_gradient("Round")(lambda b, dy, x: dy)
    try:
        np.testing.assert_array_equal(run_reference(gradient(graph, "y", "x"), {"x": X})["x_grad"], 2 * X)
        with pytest.raises(OptionError, match="already has"):
            register_gradient("Round")(usual)
    finally:
        unregister_gradient("Round")
        register_gradient("Round")(usual)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"xs": "missing"}, InputError, "no value 'missing'"),
        ({"xs": "unused"}, OptionError, "none of ys depends on 'unused'"),
        ({"xs": "index"}, OptionError, "'index' has no gradient.*int64"),
        ({"ys_out_grad": ["a", "b"]}, OptionError, "ys has 1 values, but ys_out_grad has 2"),
        ({"ys_out_grad": normal(7)}, OptionError, "does not suit 'y'"),
        ({"ys_out_grad": "index"}, OptionError, "does not suit 'y'"),
        ({"copy_op_str": "Kopy"}, OptionError, "does not know the operator 'Kopy'"),
        ({"aggregate_fun": lambda parts: 0}, OptionError, "aggregate_fun must give a tensor"),
        ({"aggregate_fun": lambda parts: parts[0].unsqueeze(0)}, OptionError, r"gives float32 \[1, 2\] for 'y'"),
        ({"ys": "padded", "xs": "unused"}, ModelError, "no gradient by its input 2, 'unused'"),
        ({"ys": "stale"}, ModelError, "variable that is overwritten"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    b = GraphBuilder()
    x, unused = b.variable("x", (3,)), b.variable("unused", ())
    y, padded = b.Gather(x, b.variable("index", (2,), np.int64), name="y"), b.Pad(x, [1, 1], unused, name="padded")
    b.assign(x, x + 1)
    with pytest.raises(error, match=message):
        gradient(b.graph(y, padded, b.Exp(x, name="stale")), **{"ys": "y", "xs": "x"} | changes)


def run_example(name, *args):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def classifier(tmp_path):
    """A model that sees only the top half of a picture, and a folder each of reddish and of bluish pictures."""
    b = GraphBuilder()
    x = b.Relu(b.Conv(b.variable("image", (1, 3, 16, 16)).part(2, 0, 8), normal(8, 3, 1, 1)))
    stretto.load(b.graph(b.Flatten(b.GlobalAveragePool(x)) @ normal(8, 5))).save(tmp_path / "model.onnx")
    for name, colour in (("red", (200, 60, 60)), ("blue", (60, 60, 200))):
        (tmp_path / name).mkdir()
        for number, noise in enumerate(normal(3, 20, 24, 3)):
            Image.fromarray(np.uint8(colour + 10 * noise)).save(tmp_path / name / f"{number}.png")
    return tmp_path / "model.onnx"


def test_the_saliency_example_lights_what_the_model_sees(classifier, tmp_path):
    run_example("saliency", classifier, tmp_path / "red/0.png", tmp_path / "map.png", "--samples", 2)
    heat = np.asarray(Image.open(tmp_path / "map.png"))[:, 16:]
    assert heat[:8].mean() > 50 and not heat[8:].any()


def test_the_fine_tuning_example_lowers_the_loss(classifier, tmp_path):
    output = run_example("fine_tune", classifier, tmp_path, tmp_path / "tuned.onnx")
    losses = [*map(float, re.findall(r"loss (\S+)", output))]
    assert losses[-1] < losses[0] / 3
    blue = np.broadcast_to(np.float32([-1, -1, 1.7])[:, None, None], (1, 3, 16, 16))
    assert stretto.load(tmp_path / "tuned.onnx").run({"image": blue})["log_probabilities"].argmax() == 0
