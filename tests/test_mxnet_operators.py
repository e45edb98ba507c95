"""MXNet's operators: what they compute, and what follows for shapes and types."""

import json

import numpy as np
import pytest
from mxnet_cases import CASES, RESULTS, feed_of, graph_json, name_of
from mxnet_files import symbol

import stretto
from stretto.formats.onnx_export import as_onnx
from stretto.ops import run_reference
from stretto.passes import IndexedGraph, infer_shape, infer_type, load_json, lower_mxnet
from stretto.passes.inference import inferred_copy
from stretto.passes.runnable import runnable


@pytest.fixture(scope="module")
def results():
    return np.load(RESULTS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: name_of(*case))
def test_operator_gives_what_mxnet_does(case, results):
    graph, feed, expected = load_json(graph_json(*case)), feed_of(*case), results[name_of(*case)]
    assert [(y.shape, y.dtype) for y in infer_type(infer_shape(graph), [0]).outputs] == [
        (y.shape, y.dtype) for y in expected
    ]
    for form in (graph, inferred_copy(as_onnx(runnable(graph)))):
        outputs = run_reference(form, {value.name: feed[value.name] for value in form.inputs})
        np.testing.assert_allclose([*outputs.values()], expected, rtol=1e-4, atol=1e-5, strict=True)


def shapes(*nodes, **given):
    graph = infer_shape(load_json(symbol(*nodes)), given)
    return {value.name: shape for value, shape in zip(IndexedGraph(graph).entries, graph.attrs["shape"])}


def dense(name, source, size):
    return name, "FullyConnected", [source, f"{name}_weight", f"{name}_bias"], {"num_hidden": size}


def plus(a, b):
    return "sum", "elemwise_add", [a, b], {}


def test_weights_follow_from_the_data():
    layers = dense("fc1", "data", 1000), dense("fc2", "fc1", 10)
    found = shapes(*layers, data=(100, 100))
    assert (found["fc1_weight"], found["fc2_weight"], found["fc2_bias"]) == ((1000, 100), (10, 1000), (10,))
    with pytest.raises(stretto.ModelError, match="'fc1'"):
        shapes(*layers, data=(100, 100), fc1_weight=(1, 100))
    with pytest.raises(stretto.ModelError, match="'fc1'"):
        shapes(layers[0], data=(100, 100), fc1_weight=(1, 100), fc1_bias=(1,))


def test_partial_shapes_complete_each_other():
    found = shapes(plus("a", "b"), a="(0, 10)", b="(12, 0)")
    assert found["a"] == found["b"] == (12, 10)


def test_shapes_flow_back_through_a_dense_layer():
    found = shapes(dense("fc", "a", 21), plus("fc", "b"), a="(0, 10)", b="(5, 0)")
    assert (found["a"], found["b"]) == ((5, 10), (5, 21))


def test_shapes_flow_back_through_a_convolution():
    conv = "conv", "Convolution", ["a", "w", "bias"], {"kernel": (3, 3), "pad": (1, 1), "num_filter": 21}
    found = shapes(conv, plus("conv", "b"), a="(0, 10, 0, 0)", b=(5, 21, 32, 32))
    assert (found["a"], found["w"]) == ((5, 10, 32, 32), (21, 10, 3, 3))


def test_shapes_flow_back_through_a_concat():
    found = shapes(("both", "Concat", ["a", "b"], {}), plus("both", "c"), a="(0, 10)", b="(0, 5)", c="(2, 0)")
    assert (found["a"], found["b"], found["c"]) == ((2, 10), (2, 5), (2, 15))


def test_types_reach_the_weights_but_not_through_a_cast():
    text = symbol(("half", "Cast", ["data"], {"dtype": "float16"}), dense("fc", "half", 3))
    types = {value.name: value.dtype for value in infer_type(load_json(text)).inputs}
    assert types == {"data": None, "fc_weight": np.float16, "fc_bias": np.float16}


def test_the_rank_of_an_input_is_found_behind_a_broadcast():
    conv = "conv", "Convolution", ["centred", "w"], {"kernel": (3, 3), "num_filter": 2, "no_bias": True}
    graph = infer_shape(
        load_json(symbol(("centred", "broadcast_sub", ["data", "mean"], {}), conv)), {"mean": (3, 1, 1)}
    )
    assert str(lower_mxnet(graph).inputs[0].shape) == "(batch, 3, height, width)"


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Pooling", {"kernel": (2, 2), "layout": "NHWC"}, "'y' .Pooling. has layout=NHWC"),
        ("Dropout", {"mode": "always"}, "mode=always"),
        ("Activation", {"act_type": "mish"}, "act_type=mish"),
        ("Activation", {}, "lacks the attribute 'act_type'"),
        ("Pooling", {"kernel": "(2, two)"}, "invalid attribute kernel"),
        ("Convolution", {}, "wrong number of inputs"),
    ],
)
def test_other_forms_are_refused(op, attrs, message):
    with pytest.raises(stretto.ModelError, match=message):
        lower_mxnet(load_json(symbol(("y", op, ["x"], attrs))))


def test_lowering_keeps_notes_and_control_dependencies():
    data = json.loads(symbol(("a", "relu", ["x"], {}), ("b", "rsqrt", ["x"], {"__ctx_group__": "one"})))
    data["nodes"][2]["control_deps"] = [1]
    first, *steps = lower_mxnet(load_json(json.dumps(data))).nodes
    assert [(x.op, x.control_deps, x.notes) for x in steps] == [
        (op, [first], {"__ctx_group__": "one"}) for op in ("Sqrt", "Div")
    ]
