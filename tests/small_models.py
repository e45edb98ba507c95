"""Models that compile in a moment, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], output, **attributes)


def build(nodes, inputs, outputs, **weights):
    """``inputs`` and ``outputs`` map names to an element type and a shape."""
    ends = [[helper.make_tensor_value_info(name, *kind) for name, kind in side.items()] for side in (inputs, outputs)]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", *ends, initializers)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def classifier(shape=(1, 3, 8, 8), seed=0):
    """Its outputs are not in alphabetical order."""
    nodes = [
        node("Conv", "image w b", "conv", pads=[1] * 4),
        node("Relu", "conv", "relu"),
        node("GlobalAveragePool", "relu", "pool"),
        node("Flatten", "pool", "features"),
        node("MatMul", "features head", "scores"),
    ]
    outputs = {"scores": (FLOAT, [shape[0], 5]), "features": (FLOAT, [shape[0], 16])}
    weights = {"w": normal(16, 3, 3, 3, seed=seed), "b": normal(16), "head": normal(16, 5)}
    return build(nodes, {"image": (FLOAT, shape)}, outputs, **weights)


def chain(layers):
    """Matrix products and Softmaxes in turn, none of which fuse."""
    nodes = [
        node("Softmax", f"v{i}", f"v{i + 1}") if i % 2 else node("MatMul", f"v{i} w", f"v{i + 1}")
        for i in range(layers)
    ]
    return build(nodes, {"v0": (FLOAT, [4, 20])}, {f"v{layers}": (FLOAT, [4, 20])}, w=normal(20, 20))


def embedding():
    nodes = [node("Gather", "table ids", "rows"), node("Mul", "rows scale", "y")]
    inputs = {"ids": (INT64, ["batch", "length"]), "scale": (FLOAT, [8])}
    return build(nodes, inputs, {"y": (FLOAT, ["batch", "length", 8])}, table=normal(10, 8))


def unknown_operators():
    return build([node("Warp", "x", "t"), node("Weft", "t", "y")], {"x": (FLOAT, [2])}, {"y": (FLOAT, [2])})


def save(model, path, weight_file=None):
    onnx.save(model, path, save_as_external_data=bool(weight_file), location=weight_file, size_threshold=0)
    return path


def onnxruntime_outputs(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    dense = {name: np.array(array, order="C") for name, array in feed.items()}
    return dict(zip([output.name for output in model.graph.output], session.run(None, dense)))


def assert_close(outputs, expected, rtol=1e-4, atol=1e-4):
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], wanted, rtol, atol, equal_nan=True, err_msg=name)
        else:
            np.testing.assert_array_equal(outputs[name], wanted, err_msg=name)


def assert_right(model, source, feed):
    assert_close(model.run(feed), onnxruntime_outputs(source, feed))
