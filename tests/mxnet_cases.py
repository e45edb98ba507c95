"""One small graph for each form of an MXNet operator.

``mxnet_results.npz`` holds what MXNet 1.9.1 computes for them. To write it again, run this file with a Python that has
``mxnet==1.9.1`` and ``numpy==1.23``.
"""

import json
import os
from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_name("mxnet_results.npz")
IMAGE, BLOCK, ROWS = (2, 4, 5, 6), (2, 3, 4), (2, 3)


def case(op, *shapes, **attrs):
    return op, shapes, attrs


CASES = [
    case("Convolution", IMAGE, (2, 4, 3, 3), (2,), kernel=(3, 3), num_filter=2, stride=(2, 1), pad=(1, 0)),
    case("Convolution", IMAGE, (2, 2, 2, 2), kernel=(2, 2), num_filter=2, num_group=2, dilate=(2, 2), no_bias=True),
    case("Convolution", BLOCK, (2, 3, 2), (2,), kernel=(2,), num_filter=2, layout="NCW"),
    case(
        "Deconvolution", (1, 4, 2, 3), (4, 1, 3, 3), kernel=(3, 3), num_filter=2, num_group=2, stride=(2, 2), adj=(1, 0)
    ),
    case("Deconvolution", (1, 2, 2, 3), (2, 1, 4, 4), (1,), kernel=(4, 4), num_filter=1, pad=(1, 1), no_bias=False),
    case("Deconvolution", (1, 2, 2, 3), (2, 1, 3, 3), kernel=(3, 3), num_filter=1, stride=(2, 2), target_shape=(4, 5)),
    case("FullyConnected", BLOCK, (5, 12), (5,), num_hidden=5),
    case("FullyConnected", BLOCK, (5, 4), num_hidden=5, flatten=False, no_bias=True),
    case("Embedding", ROWS, (3, 4), input_dim=3, output_dim=4),
    case("BatchNorm", BLOCK, *[(3,)] * 4),
    case("BatchNorm", BLOCK, *[(4,)] * 4, axis=-1, fix_gamma=False, eps=0.1),
    case("BatchNorm_v1", (1, 3, 2, 2), *[(3,)] * 4, fix_gamma=False),
    case("InstanceNorm", BLOCK, (3,), (3,)),
    case("LayerNorm", BLOCK, (4,), (4,)),
    case("LayerNorm", BLOCK, (3,), (3,), axis=1),
    *(case("L2Normalization", BLOCK, mode=mode) for mode in ("instance", "channel", "spatial")),
    case("LRN", (1, 5, 2, 2), nsize=3, alpha=0.5),
    *(
        case(
            "Pooling",
            (1, 2, 5, 6),
            kernel=(3, 3),
            stride=(2, 2),
            pad=(pad, pad),
            pool_type=kind,
            pooling_convention=how,
        )
        for kind in ("max", "avg", "sum")
        for how, pad in (("valid", 1), ("full", 0), ("full", 1))
    ),
    case("Pooling", (1, 2, 5, 6), kernel=(2, 2), stride=(2, 2), pad=(1, 1), pooling_convention="full"),
    case("Pooling", (1, 2, 5, 6), kernel=(3, 3), pad=(1, 1), pool_type="avg", count_include_pad=False),
    case("Pooling", BLOCK, kernel=(2,), pool_type="lp", p_value=2),
    *(case("Pooling", IMAGE, global_pool=True, pool_type=kind) for kind in ("max", "avg", "sum")),
    case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=1),
    case("_contrib_BilinearResize2D", (1, 2, 2, 3), height=4, width=5),
    case("_contrib_BilinearResize2D", (1, 2, 2, 3), scale_height=2, scale_width=1.5),
    case("_contrib_BilinearResize2D", (1, 2, 2, 3), (1, 1, 3, 4), mode="like"),
    case("UpSampling", (1, 2, 2, 3), scale=2, sample_type="nearest", num_args=1),
    case("UpSampling", (1, 2, 2, 2), (2, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=2, num_args=2),
    *(case("Activation", ROWS, act_type=kind) for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign")),
    *(case("LeakyReLU", ROWS, act_type=kind) for kind in ("leaky", "elu", "selu", "gelu", "rrelu")),
    case("LeakyReLU", BLOCK, (3,), act_type="prelu"),
    case("LeakyReLU", BLOCK, (1,), act_type="prelu"),
    case("softmax", BLOCK, axis=1, temperature=2),
    case("log_softmax", BLOCK),
    *(case("SoftmaxActivation", BLOCK, mode=mode) for mode in ("instance", "channel")),
    case("SoftmaxOutput", BLOCK, ROWS),
    case("SoftmaxOutput", BLOCK, (2, 4), multi_output=True),
    case("SoftmaxOutput", BLOCK, ROWS, preserve_shape=True),
    *(case(f"{kind}RegressionOutput", ROWS, ROWS) for kind in ("Linear", "Logistic", "MAE")),
    *(
        case(op, ROWS)
        for op in ("Dropout", "BlockGrad", "MakeLoss", "_copy", "zeros_like", "ones_like", "hard_sigmoid")
    ),
    *(
        case(op, ROWS)
        for op in (
            "relu",
            "sigmoid",
            "tanh",
            "softsign",
            "exp",
            "log",
            "sqrt",
            "rsqrt",
            "square",
            "abs",
            "negative",
            "reciprocal",
        )
    ),
    *(case(op, ROWS) for op in ("sign", "floor", "ceil", "erf", "sin", "cos")),
    *(case(op, ROWS, ROWS) for op in ("elemwise_add", "_Minus", "_mul", "_Div", "_maximum", "_minimum", "_power")),
    *(case(f"broadcast_{op}", ROWS, (3,)) for op in ("add", "minus", "mul", "div", "maximum", "minimum", "power")),
    *(
        case(f"_{op}_scalar", ROWS, scalar=1.5)
        for op in ("plus", "minus", "rminus", "mul", "div", "rdiv", "maximum", "minimum")
    ),
    *(case(op, ROWS, scalar=2) for op in ("_PowerScalar", "_RPowerScalar")),
    case("ElementWiseSum", ROWS, ROWS, ROWS, num_args=3),
    case("clip", ROWS, a_min=-0.5, a_max=0.5),
    case("Cast", ROWS, dtype="int32"),
    *(case(op, BLOCK, axis=(0, 2), keepdims=True) for op in ("sum", "mean", "max", "min", "prod")),
    case("sum", BLOCK),
    case("mean", BLOCK, axis=1, exclude=True),
    case("argmax", BLOCK, axis=-1),
    case("argmin", BLOCK, axis=1, keepdims=True),
    case("argmax", BLOCK),
    case("dot", ROWS, (4, 3), transpose_b=True),
    case("batch_dot", BLOCK, (2, 3, 2), transpose_a=True),
    case("Flatten", BLOCK),
    *(
        case("Reshape", BLOCK, shape=shape)
        for shape in [(0, -1), (-1, 0), (-2, 1), (-3, -2), (0, 0, -4, -1, 2), (4, 6)]
    ),
    case("Reshape", BLOCK, shape=(-1, 0), reverse=True),
    case("Reshape", BLOCK, target_shape=(0, 6)),
    case("Reshape", BLOCK, target_shape=(1, 0), keep_highest=True),
    case("transpose", BLOCK),
    case("transpose", BLOCK, axes=(1, 2, 0)),
    case("SwapAxis", BLOCK, dim1=0, dim2=2),
    case("expand_dims", ROWS, axis=-1),
    case("squeeze", (2, 1, 3), axis=1),
    case("slice", BLOCK, begin=(None, 1, None), end=(1, None, 0), step=(None, 1, -1)),
    case("slice", BLOCK, begin=(0, -2), end=(2, 3)),
    case("slice_axis", BLOCK, axis=-1, begin=1, end=None),
    case("slice_like", BLOCK, (1, 2, 2), axes=(1, -1)),
    case("Crop", (1, 2, 5, 6), (1, 1, 2, 3), offset=(1, 2), num_args=2),
    case("Crop", (1, 2, 5, 6), h_w=(2, 3), center_crop=True, num_args=1),
    case("SliceChannel", BLOCK, axis=2, num_outputs=2),
    case("SliceChannel", BLOCK, num_outputs=3, squeeze_axis=True),
    case("Concat", BLOCK, (2, 1, 4), num_args=2),
    case("stack", ROWS, ROWS, axis=1, num_args=2),
    case("tile", ROWS, reps=(2, 1, 2)),
    case("tile", ROWS, reps=(2,)),
    *(
        case("Pad", (1, 1, 3, 3), mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 0, 1), constant_value=3)
        for mode in ("constant", "edge", "reflect")
    ),
]


def name_of(op, shapes, attrs):
    return "-".join([op, *("x".join(map(str, shape)) for shape in shapes), *(f"{k}={v}" for k, v in attrs.items())])


def graph_json(op, shapes, attrs):
    nodes = [
        {"op": "null", "name": f"x{at}", "attrs": {"__shape__": str(s)}, "inputs": []} for at, s in enumerate(shapes)
    ]
    inputs = [[at, 0, 0] for at in range(len(shapes))]
    nodes.append({"op": op, "name": "y", "attrs": {key: str(value) for key, value in attrs.items()}, "inputs": inputs})
    heads = [[len(shapes), index, 0] for index in range(attrs.get("num_outputs", 1))]
    version = {"mxnet_version": ["int", 10901]}
    return json.dumps({"nodes": nodes, "arg_nodes": [*range(len(shapes))], "heads": heads, "attrs": version})


def feed_of(op, shapes, attrs):
    """Variances, and what is raised to a power or rooted, are positive."""
    rng = np.random.RandomState(0)
    arrays = [rng.uniform(-3, 3, shape).astype(np.float32) for shape in shapes]
    is_positive = op in ("log", "sqrt", "rsqrt", "_power", "broadcast_power")
    return {f"x{at}": abs(x) if is_positive or at == 4 else x for at, x in enumerate(arrays)}


if __name__ == "__main__":
    os.environ["MXNET_MKLDNN_ENABLED"], os.environ["MXNET_SUBGRAPH_BACKEND"] = "0", "NONE"
    import mxnet

    results = {}
    for each in CASES:
        symbol = mxnet.sym.load_json(graph_json(*each))
        feed = {name: mxnet.nd.array(array) for name, array in feed_of(*each).items()}
        outputs = symbol.bind(mxnet.cpu(), feed, aux_states=feed, grad_req="null").forward()
        results[name_of(*each)] = np.stack([output.asnumpy() for output in outputs])
    np.savez_compressed(RESULTS, **results)
