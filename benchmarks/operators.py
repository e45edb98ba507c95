"""Single operators against ONNX Runtime, with default plans on two threads. It prints a Markdown table.

python operators.py [PATTERN] [--open]        # --open leaves the sizes that are written as strings open
"""

import argparse
import os
import re
import statistics
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import stretto
from stretto.cli.stopwatch import time_calls

os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
rng = np.random.default_rng(0)


def fed(*shape, below=None):
    """An input: normal floats, or indices."""
    sizes = [*map(int, shape)]
    return rng.standard_normal(sizes, np.float32) if below is None else rng.integers(0, below, sizes), shape


def weights(*shape):
    return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))


def layer(op, *inputs, **attrs):
    return op, inputs, attrs


def recurrent(op, shape, directions=1, **attrs):
    """The shape is steps, batch and units."""
    matrices = [weights(directions, {"LSTM": 4, "GRU": 3}[op] * shape[2], shape[2]) for _ in range(2)]
    direction = "bidirectional" if directions > 1 else "forward"
    return layer(op, fed(*shape), *matrices, hidden_size=shape[2], direction=direction, **attrs)


def norm(op, shape, **attrs):
    return layer(op, fed(*shape), weights(shape[1]), weights(shape[1]), **attrs)


def convolution(op, shape, *kernel, **attrs):
    return layer(op, fed(*shape), weights(shape[1], shape[1], *kernel), **attrs)


ints = np.array
MATRICES = ("16", "80"), ("1000", "1000")
IMAGES = (1, 8, "32", "32"), (1, 64, "128", "128")
VOLUMES = (1, 16, "8", "16", "16"), (1, 64, "16", "32", "32")
CUBE = {"kernel_shape": [3] * 3, "pads": [1] * 6}
# A label, a small and a large shape, and the layer for a shape.
CASES = [
    ("LSTM", [("1", "1", 128), ("200", "1", 512)], lambda n: recurrent("LSTM", n)),
    ("LSTM, both ways", [("50", "1", 64), ("100", "32", 256)], lambda n: recurrent("LSTM", n, 2)),
    ("GRU", [("50", "1", 64), ("100", "32", 256)], lambda n: recurrent("GRU", n, linear_before_reset=1)),
    ("Pad, reflecting 3", IMAGES, lambda n: layer("Pad", fed(*n), ints([0, 0, 3, 3] * 2), mode="reflect")),
    ("Tile, twice", MATRICES, lambda n: layer("Tile", fed(*n), ints([1, 2]))),
    ("Trilu", MATRICES, lambda n: layer("Trilu", fed(*n))),
    ("CumSum, last axis", MATRICES, lambda n: layer("CumSum", fed(*n), ints(1))),
    ("CumSum, first axis", MATRICES, lambda n: layer("CumSum", fed(*n), ints(0))),
    ("GatherElements", MATRICES, lambda n: layer("GatherElements", fed(*n), fed(*n, below=80), axis=1)),
    ("GatherND of elements", MATRICES, lambda n: layer("GatherND", fed(*n), fed(*n, 2, below=16))),
    ("ScatterElements", MATRICES, lambda n: layer("ScatterElements", fed(*n), fed(*n, below=80), fed(*n), axis=1)),
    ("ScatterND of a row", MATRICES, lambda n: layer("ScatterND", fed(*n), fed(1, 1, below=16), fed(1, n[1]))),
    ("OneHot of 80", [("16",), ("10000",)], lambda n: layer("OneHot", fed(*n, below=80), ints(80), weights(2))),
    ("Cast to float16", MATRICES, lambda n: layer("Cast", fed(*n), to=onnx.TensorProto.FLOAT16)),
    ("Sin", MATRICES, lambda n: layer("Sin", fed(*n))),
    ("Div, int64", MATRICES, lambda n: layer("Div", fed(*n, below=999), ints(7))),
    ("RandomNormalLike", MATRICES, lambda n: layer("RandomNormalLike", fed(*n))),
    ("ReduceSum, axes 1 and 3", IMAGES, lambda n: layer("ReduceSum", fed(*n), ints([1, 3]))),
    ("ArgMax", [(1, "50257"), ("10000", 80)], lambda n: layer("ArgMax", fed(*n), axis=1)),
    ("TopK of 5", [(1, "1000"), ("10000", 80)], lambda n: layer("TopK", fed(*n), ints([5]))),
    ("TopK of 300", [(1, "24000"), ("32", 50257)], lambda n: layer("TopK", fed(*n), ints([300]))),
    ("Einsum", [(2, "16", 32), (12, "256", 64)], lambda n: layer("Einsum", fed(*n), fed(*n), equation="bid,bjd->bij")),
    ("Conv, 5 taps", [(1, 32, "50"), (1, 192, "2000")], lambda n: convolution("Conv", n, 5)),
    ("Conv, 3×3×3", VOLUMES, lambda n: convolution("Conv", n, 3, 3, 3, **CUBE)),
    ("ConvTranspose, 2×2×2", VOLUMES, lambda n: convolution("ConvTranspose", n, 2, 2, 2, strides=[2] * 3)),
    ("MaxPool, 3×3×3", VOLUMES, lambda n: layer("MaxPool", fed(*n), strides=[2] * 3, **CUBE)),
    ("GridSample", IMAGES, lambda n: layer("GridSample", fed(*n), fed(1, *n[2:], 2))),
    ("Resize, cubic", IMAGES, lambda n: layer("Resize", fed(*n), None, np.float32([1, 1, 2, 2]), mode="cubic")),
    ("Instance norm", IMAGES, lambda n: norm("InstanceNormalization", n)),
    ("Group norm", IMAGES, lambda n: norm("GroupNormalization", n, num_groups=4)),
    ("RMS norm", [("1", 768), ("512", 2048)], lambda n: layer("RMSNormalization", fed(*n), weights(n[1]))),
]


def model_of(op, inputs, attrs, is_open):
    names = ["" if given is None else f"x{number}" for number, given in enumerate(inputs)]
    results = ["y", "indices"] if op == "TopK" else ["y"]
    graph = helper.make_graph([helper.make_node(op, names, results, **attrs)], op, [], [])
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    feed = {}
    for name, given in zip(names, inputs):
        if isinstance(given, tuple):
            feed[name], shape = given
            sizes = [f"n{axis}" if is_open and isinstance(n, str) else int(n) for axis, n in enumerate(shape)]
            kind = helper.np_dtype_to_tensor_dtype(feed[name].dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, sizes))
        elif given is not None:
            graph.initializer.append(numpy_helper.from_array(given, name))
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 23 if op == "RMSNormalization" else 21)], ir_version=10
    )
    return onnx.shape_inference.infer_shapes(model), feed


def race(model, feed):
    """Median microseconds of ONNX Runtime and of Stretto."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    session, own = onnxruntime.InferenceSession(model.SerializeToString(), options), stretto.load(model, threads=2)
    if not model.graph.node[0].op_type.startswith("Random"):
        for result, expected in zip(own.run(feed).values(), session.run(None, feed)):
            np.testing.assert_allclose(result, expected, 1e-3, 1e-4 * abs(expected).max())
    times = [], []
    for _ in range(3):
        for run, seconds in zip((lambda feed: session.run(None, feed), own.run), times):
            seconds += time_calls(run, [feed], 0.04)
            time.sleep(0.04)  # Its idle threads stop spinning.
    return [1e6 * statistics.median(seconds) for seconds in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--open", action="store_true")
    args = parser.parse_args()
    print("| Layer | Small | µs | Speed-up | Large | µs | Speed-up |\n| --- |" + " --: |" * 6)
    for label, shapes, make in CASES:
        if re.search(args.pattern, label):
            times = {"×".join(map(str, shape)): race(*model_of(*make(shape), args.open)) for shape in shapes}
            cells = (f"{shape} | {own:.1f} | {peer / own:.1f}× |" for shape, (peer, own) in times.items())
            print(f"| {label} |", *cells, flush=True)


if __name__ == "__main__":
    main()
