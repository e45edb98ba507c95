"""Small, valid ONNX models of the kinds that inference engines get wrong.

``CASES[name]()`` returns ``(model, feeds)``. Weights and feeds are seeded from
the case name, so each call returns the same values. Needs only onnx and numpy.

Compare every output for shape and dtype. Integers and booleans must be equal.
Floats must be within ``TOLERANCE.get(name, DEFAULT_TOLERANCE)``, an
``(rtol, atol)`` pair meant for fp32 plans, with NaNs in the same places.

``ORACLE`` lists the cases on which onnxruntime (optimizations off) and
``onnx.reference`` disagree, and names the one that follows the specification.
For all other cases either can supply the expected values.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]

CASES: dict[str, Callable[[], Case]] = {}

DEFAULT_TOLERANCE = (1e-4, 1e-4)
TOLERANCE: dict[str, tuple[float, float]] = {
    # Float32 resolves a mean of 2000 only to about 1e-4, before any summing.
    "norm_large_mean": (1e-3, 5e-3),
}

# Name -> (who is right, why). Checked with onnx 1.24.0 and onnxruntime 1.32.0.
ORACLE: dict[str, tuple[str, str]] = {
    "conv_same_dilated": (
        "reference",
        "The spec allows SAME padding with dilation; onnxruntime refuses to run it. "
        "With the equivalent explicit pads, onnxruntime matches the reference.",
    ),
    "int8_pair_saturation": ("reference", "Without VNNI, onnxruntime's own products saturate."),
    "pool_ceil_mode_divisor": (
        "onnxruntime",
        "count_include_pad adds pad cells only, and the ceil_mode overhang is not "
        "padding, so edge windows divide by 6 or 4. The reference divides by 9.",
    ),
    "softmax_before_opset_13": (
        "onnxruntime",
        "Softmax-11 flattens its input to 2-D at `axis`. The reference does not.",
    ),
}

_INT64 = np.iinfo(np.int64)


class _Graph:
    """Collects nodes, weights and feeds. ``g.Relu(x)`` adds a Relu node."""

    def __init__(self, name: str, opset: int) -> None:
        self.name = name
        self.opset = opset
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.feeds: dict[str, np.ndarray] = {}

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape).astype(np.float32)

    def feed(self, value: np.ndarray, dims: list[int | str] | None = None) -> str:
        """Declare an input; ``dims`` may name symbolic dimensions."""
        name = f"x{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims or value.shape))
        self.feeds[name] = value
        return name

    def input(self, *shape: int) -> str:
        return self.feed(self.normal(*shape))

    def const(self, value, dtype=np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values: int) -> str:
        return self.const(values, np.int64)

    def weight(self, *shape: int) -> str:
        """Random constant, scaled so that activations stay near one."""
        return self.const(self.normal(*shape) / np.sqrt(np.prod(shape[1:])))

    def op(self, kind: str, *inputs: str, results: int = 1, **attributes):
        node = f"{kind.lower()}{len(self.nodes)}"
        names = [f"{node}_{i}" for i in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, names, node, **attributes))
        return names[0] if results == 1 else names

    def __getattr__(self, kind: str):
        if not kind[0].isupper():
            raise AttributeError(kind)
        return lambda *inputs, **attributes: self.op(kind, *inputs, **attributes)

    def conv(self, x: str, cin: int, cout: int, k: int = 3, **attributes) -> str:
        """Square convolution with bias, padded to keep its size by default."""
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [k // 2] * 4)
        w = self.weight(cout, cin // attributes.get("group", 1), k, k)
        return self.Conv(x, w, self.weight(cout), kernel_shape=[k, k], **attributes)

    def batch_norm(self, x: str, channels: int) -> str:
        """Scales of both signs, one dead channel and a non-default epsilon."""
        scale = self.normal(channels)
        variance = self.rng.uniform(0.3, 2.0, channels)
        scale[0], variance[0] = 0.05, 0.0
        shift, mean = self.weight(channels), self.weight(channels)
        return self.BatchNormalization(x, self.const(scale), shift, mean, self.const(variance), epsilon=1e-2)

    def finish(self, outputs: list[str]) -> Case:
        graph = helper.make_graph(self.nodes, self.name, self.inputs, [], self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        known = {v.name: v for v in [*inferred.value_info, *self.inputs]}
        for c in self.constants:
            known[c.name] = helper.make_tensor_value_info(c.name, c.data_type, c.dims)
        model.graph.output.extend(known[name] for name in outputs)
        return model, self.feeds


def _case(opset: int = 17):
    """Register a function that fills a _Graph and returns its output names."""

    def register(fill: Callable[[_Graph], list[str]]) -> Callable[[], Case]:
        def build() -> Case:
            graph = _Graph(fill.__name__, opset)
            return graph.finish(fill(graph))

        build.__name__, build.__doc__ = fill.__name__, fill.__doc__
        CASES[fill.__name__] = build
        return build

    return register


# Folding and fusion


@_case()
def bn_shared_weights(g):
    """Three Convs share a weight and bias; folding one BatchNorm must not alter the others."""
    x, w, b = g.input(1, 24, 10, 10), g.weight(33, 24, 3, 3), g.weight(33)
    other = g.input(1, 24, 5, 5)
    first, second, plain = (g.Conv(v, w, b, pads=[1] * 4) for v in (x, other, g.Neg(x)))
    return [g.batch_norm(first, 33), g.batch_norm(second, 33), plain]


@_case()
def bn_after_grouped_deconv(g):
    """BatchNorm after a grouped ConvTranspose, whose weights keep output channels on axis 1."""
    x, w = g.input(1, 16, 5, 7), g.weight(16, 8, 3, 3)
    y = g.ConvTranspose(x, w, group=2, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0])
    return [g.batch_norm(y, 16)]


@_case()
def gemm_alpha_beta_bn(g):
    """Gemm with alpha, beta, both transposes and a per-row bias, then BatchNorm."""
    a, w = g.input(33, 5), g.weight(17, 33)
    options = {"alpha": 0.5, "beta": -2.0, "transA": 1, "transB": 1}
    biases = (g.weight(17), g.weight(5, 1))
    return [g.batch_norm(g.Gemm(a, w, c, **options), 17) for c in biases]


@_case()
def conv_operand_is_not_bias(g):
    """With C == H == W, constants that broadcast along H or W only look per-channel."""
    x = g.input(1, 16, 16, 16)
    return [
        g.Add(g.conv(x, 16, 16), g.weight(16)),
        g.Mul(g.conv(x, 16, 16), g.weight(16, 1)),
        g.Sub(g.weight(16, 1, 1), g.conv(x, 16, 16, 1)),
        g.Add(g.conv(x, 16, 16, 1), g.weight(1, 1, 16, 1, 1)),
    ]


@_case()
def fused_value_still_needed(g):
    """Values inside Conv-BN-Relu chains are also graph outputs or have a second reader."""
    raw = g.conv(g.input(1, 24, 9, 9), 24, 33)
    normed = g.batch_norm(raw, 33)
    deeper = g.conv(g.Relu(normed), 33, 33)
    return [raw, g.Add(g.Relu(deeper), deeper), g.Mul(normed, normed)]


@_case()
def pad_before_pool(g):
    """Explicit zeros win a MaxPool over negative data and count in an AveragePool's divisor."""

    def padded():  # Separate inputs: merged Pads would have several readers and never fuse.
        x = g.feed(-1 - np.abs(g.normal(1, 17, 9, 9)))
        return g.Pad(x, g.ints(0, 0, 1, 1, 0, 0, 1, 1))

    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    return [
        g.MaxPool(padded(), **window),
        g.AveragePool(padded(), **window),
        g.AveragePool(padded(), pads=[1] * 4, count_include_pad=0, **window),
    ]


@_case()
def layer_norm_lookalikes(g):
    """Spelled-out norms over channels, without keepdims, or scaled along another axis."""

    def normalize(x, axis, keepdims):
        centred = g.Sub(x, g.ReduceMean(x, axes=[axis], keepdims=keepdims))
        variance = g.ReduceMean(g.Pow(centred, g.const(2)), axes=[axis], keepdims=keepdims)
        return g.Div(centred, g.Sqrt(g.Add(variance, g.const(1e-5))))

    cube, square = g.input(2, 17, 17), g.input(17, 17)
    return [
        g.Add(g.Mul(normalize(cube, 1, 1), g.weight(17)), g.weight(17)),
        g.Add(g.Mul(normalize(square, -1, 0), g.weight(17)), g.weight(17)),
        g.Add(g.Mul(normalize(cube, -1, 1), g.weight(17, 1)), g.weight(17, 1)),
    ]


@_case()
def false_no_ops(g):
    """Lossy Cast round trips, and adding zeros or multiplying by ones that changes the shape."""
    x = g.feed(g.normal(3, 1) * 40)
    wide = g.feed(g.normal(4, 17) * 40)
    kinds = (TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16)
    return [
        *(g.Cast(g.Cast(wide, to=kind), to=TensorProto.FLOAT) for kind in kinds),
        g.Relu(g.Add(x, g.const(np.zeros((3, 5))))),
        g.Relu(g.Mul(x, g.const(np.ones((1, 1, 1))))),
        g.Relu(g.Sub(g.const(0), x)),
    ]


# Convolution, pooling and resizing


@_case()
def winograd_ragged_tiles(g):
    """3x3 stride-1 Convs with batch 2, partial tiles, channel tails and one-sided pads."""
    y = g.Relu(g.conv(g.input(2, 64, 13, 11), 64, 33))
    return [g.conv(y, 33, 64, pads=[0, 2, 1, 0]), g.conv(g.input(1, 64, 1, 2), 64, 64)]


@_case()
def conv_auto_pad(g):
    """SAME_UPPER and SAME_LOWER with odd total padding, and VALID with a stride."""
    x = g.input(1, 17, 10, 7)
    modes = ("SAME_UPPER", "SAME_LOWER", "VALID")
    return [g.conv(x, 17, 24, k, auto_pad=m, strides=[2, 2]) for m in modes for k in (2, 3)]


@_case()
def conv_same_dilated(g):
    """SAME padding must be sized from the dilated kernel."""
    return [g.conv(g.input(1, 17, 11, 12), 17, 24, auto_pad="SAME_UPPER", dilations=[2, 3])]


@_case()
def conv_groups_and_dilation(g):
    """Groups that straddle channel blocks, a depthwise multiplier, and unequal dilations."""
    x = g.input(1, 24, 11, 13)
    return [
        g.conv(x, 24, 33, group=3, strides=[1, 2], pads=[0, 1, 2, 0]),
        g.conv(x, 24, 48, group=24),
        g.conv(x, 24, 24, group=24, dilations=[2, 3], pads=[2, 3, 2, 3]),
        g.conv(x, 24, 24, 5, group=24, strides=[2, 2], pads=[1, 1, 2, 2]),
    ]


@_case(opset=19)
def pool_ceil_mode_divisor(g):
    """The part of a ceil_mode window that overhangs the padding never counts in the average."""
    x = g.feed(g.normal(1, 17, 6, 8) - 3)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    averages = [g.AveragePool(x, count_include_pad=flag, **window) for flag in (0, 1)]
    return [*averages, g.MaxPool(x, **window)]


@_case(opset=22)
def pool_ceil_mode_last_window(g):
    """A ceil_mode window that would start in the trailing padding is dropped: 5 gives 3, not 4."""
    x = g.feed(g.normal(1, 17, 5, 5) - 3)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    return [g.MaxPool(x, **window), g.AveragePool(x, **window)]


@_case()
def resize_nearest_rounding(g):
    """Each nearest_mode on exact ties, and floor with half_pixel stepping before index 0."""
    x = g.input(1, 17, 4, 6)
    down, up = g.const([1, 1, 0.5, 0.5]), g.const([1, 1, 2, 2])
    modes = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    tiny = g.input(1, 2, 3, 3)
    return [
        *(g.Resize(x, "", down, mode="nearest", nearest_mode=m) for m in modes),
        *(g.Resize(tiny, "", up, mode="nearest", nearest_mode=m) for m in modes[2:]),
    ]


# Numerics


@_case()
def attention_fully_masked(g):
    """A fully masked row is uniform with float-min and NaN with -inf; other rows stay finite."""
    q, k, v = (g.input(1, 2, 17, 24) for _ in range(3))
    keep = np.tril(np.ones((17, 17), bool))
    keep[3] = False
    keep[5, :5] = False
    keep[16, :16] = False  # An online softmax sees a whole masked block first.

    def attend(fill):
        scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.const(24**-0.5))
        mask = g.feed(np.where(keep, 0, fill).astype(np.float32))
        return g.Softmax(g.Add(scores, mask), axis=-1)

    strict = attend(-np.inf)
    guarded = g.Where(g.IsNaN(strict), g.const(0), strict)
    return [g.MatMul(p, v) for p in (attend(np.finfo(np.float32).min), strict, guarded)]


@_case(opset=11)
def softmax_before_opset_13(g):
    """Before opset 13, Softmax defaults to axis 1 and spans every axis from there on."""
    x = g.input(2, 3, 4, 5)
    return [g.Softmax(x), g.Softmax(x, axis=2), g.LogSoftmax(x, axis=1)]


@_case()
def norm_large_mean(g):
    """Mean 2000 with unit spread, and a constant row, break variance as E[x^2] - E[x]^2."""
    rows, planes = g.normal(2, 2, 3, 64) + 2000
    rows[0, 0] = 2048
    return [
        g.LayerNormalization(g.feed(rows), g.const(np.ones(64)), g.weight(64)),
        g.InstanceNormalization(g.feed(planes), g.const(np.ones(3)), g.weight(3)),
    ]


@_case()
def int8_pair_saturation(g):
    """Pairs of 255 x 127 products overflow the int16 step of AVX2 integer dot products."""
    a = g.rng.integers(230, 256, (5, 66), dtype=np.uint8)
    w = g.rng.integers(110, 128, (66, 17)) * np.where(np.arange(17) % 2, 1, -1)
    w[:, 0] = -128
    image = g.feed(g.rng.integers(230, 256, (1, 24, 5, 5), dtype=np.uint8))
    kernel = g.const(g.rng.integers(230, 256, (17, 24, 3, 3)), np.uint8)
    zero_points = g.const(3, np.uint8), g.const(128, np.uint8)
    return [
        g.MatMulInteger(g.feed(a), g.const(w, np.int8)),
        g.ConvInteger(image, kernel, *zero_points, pads=[1] * 4),
    ]


@_case(opset=19)
def qdq_rounding_and_relu(g):
    """Ties round to even; neither a Relu nor a coarser Q/DQ pair before a quantizer may vanish."""
    scale, zero = g.const(0.5), g.const(3, np.int8)
    x = g.feed(np.array([-1e3, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 1e3], np.float32))

    def round_trip(value, step):
        return g.DequantizeLinear(g.QuantizeLinear(value, step, zero), step, zero)

    return [
        g.QuantizeLinear(x, scale, zero),
        round_trip(g.Relu(x), scale),
        round_trip(round_trip(x, g.const(2)), scale),
    ]


@_case()
def int64_stays_exact(g):
    """Int64 beyond 2^31 and 2^53 survives; Div truncates and Mod takes the divisor's sign."""
    a = g.feed(np.array([2**53 + 1, -(2**40) - 7, 2**31, -7, 7, 2**24 + 1], np.int64))
    b = g.feed(np.array([3, 5, 2**20, 2, -2, 13], np.int64))
    return [
        g.Add(a, b),
        g.Mul(a, b),
        g.Div(a, b),
        g.Mod(a, b),
        g.Abs(a),
        g.Clip(a, g.const(-100, np.int64), g.const(100, np.int64)),
        g.Equal(a, g.const(2**53, np.int64)),
    ]


# Shapes, indexing and the graph boundary


@_case()
def zero_size_tensors(g):
    """No detections: empty rows pass through MatMul, Concat and sums, and K = 0 gives zeros."""
    rows = g.feed(g.normal(0, 24), ["n", 24])
    projected = g.Relu(g.Add(g.MatMul(rows, g.weight(24, 17)), g.weight(17)))
    return [
        projected,
        g.Concat(projected, g.input(2, 17), projected, axis=0),
        g.ReduceSum(projected, g.ints(0), keepdims=0),
        g.MatMul(g.Transpose(rows), projected),
    ]


@_case()
def outputs_that_alias(g):
    """Outputs that are an input, a weight, a view or a twin; mutate them and run again."""
    x, w = g.input(2, 17), g.weight(2, 17)
    y = g.Add(x, w)
    flat = g.Reshape(x, g.ints(-1))
    return [x, w, y, g.Identity(y), g.Add(x, w), flat, g.Relu(flat), g.Neg(w)]


@_case()
def initializer_overridden_by_feed(g):
    """An initializer listed as an input is only a default, so it must not be folded away."""
    x = g.input(1, 17, 5, 5)
    fed, unfed = g.input(24, 1, 1), g.input(24, 1, 1)
    for name in (fed, unfed):
        g.constants.append(numpy_helper.from_array(g.normal(24, 1, 1), name))
    del g.feeds[unfed]
    return [g.Add(g.Mul(g.conv(x, 17, 24), fed), unfed)]


@_case()
def strided_feeds(g):
    """Feeds that are transposed, reversed, Fortran-ordered, read-only broadcasts or 0-d."""
    image = g.feed(g.normal(1, 9, 11, 17).transpose(0, 3, 1, 2), ["n", 17, "h", "w"])
    flipped = g.feed(g.normal(5, 48)[::-1, ::2])
    fortran = g.feed(np.asfortranarray(g.normal(24, 17)))
    repeated = g.feed(np.broadcast_to(g.normal(17), (5, 17)))
    scalar = g.feed(np.array(1.5, np.float32))
    return [
        g.conv(image, 17, 24),
        g.Mul(g.Add(g.MatMul(flipped, fortran), repeated), scalar),
        g.Neg(scalar),
    ]
