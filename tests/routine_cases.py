"""Small models at sizes around the routines' tiles, each with fixed shapes and with open ones."""

import numpy as np
from hard_cases import _Graph
from onnx import TensorProto

CASES = {}


class Builder(_Graph):
    def __init__(self, name, is_open):
        super().__init__(name, 21)
        self.is_open = is_open

    def tensor(self, *shape, open_axes=(0,), value=None):
        names = [f"d{axis}" if self.is_open and axis in open_axes else size for axis, size in enumerate(shape)]
        return self.feed(self.normal(*shape) if value is None else value, names)

    def image(self, *shape):
        return self.tensor(*shape, open_axes=(0, *range(2, len(shape))))

    def rectified(self, *shape, density=0.4, open_axes=(0, 2, 3)):
        value = np.abs(self.normal(*shape)) * (self.rng.random(shape) < density)
        return self.tensor(*shape, open_axes=open_axes, value=value.astype(np.float32))

    def linear(self, x, depth, columns):
        return self.Add(self.MatMul(x, self.weight(depth, columns)), self.weight(columns))


def case(*variants):
    def register(fill):
        for args in variants or [()]:
            CASES["-".join([fill.__name__, *map(str, args)])] = lambda g, args=args: fill(g, *args)

    return register


def build(name, is_open):
    builder = Builder(name, is_open)
    outputs = CASES[name](builder)
    return builder.finish(outputs if isinstance(outputs, list) else [outputs])


@case((1, 1, 1), (1, 130, 403), (5, 7, 15), (6, 64, 64), (13, 66, 65), (25, 256, 49), (50, 34, 24), (3, 1024, 17))
def linear(g, rows, depth, columns):
    return g.linear(g.tensor(rows, depth), depth, columns)


@case((1, "float16"), (10, "bfloat16"), (11, "float16"))
def linear_with_short_weights(g, rows, dtype):
    return g.MatMul(g.tensor(rows, 34), g.const(g.normal(34, 70).astype(dtype)))


@case(("Gelu",), ("Relu",), ("HardSwish",))
def linear_with_residual(g, activation):
    y = g.op(activation, g.linear(g.tensor(2, 9, 96, open_axes=(0, 1)), 96, 100))
    return g.Add(y, g.tensor(2, 9, 100, open_axes=(0, 1)))


@case(
    (1, 192, 200, 0.3), (7, 128, 129, 0.1), (7, 100, 64, 0.5), (9, 128, 128, 1.0), (2, 64, 80, 0.0), (142, 64, 128, 1.0)
)
def sparse_linear(g, rows, depth, columns, density):
    return g.Relu(g.linear(g.rectified(rows, depth, density=density, open_axes=(0,)), depth, columns))


@case()
def scaled_pointwise(g):
    x = g.Mul(g.rectified(2, 72, 5, 3), g.tensor(2, 72, 1, 1))
    return g.Add(g.conv(x, 72, 70, 1), g.tensor(2, 1, 5, 3, open_axes=(0, 2, 3)))


@case((17, 33, 3, 2, 1), (16, 16, 1, 2, 1), (24, 36, 3, 1, 3), (8, 16, 2, 1, 8), (64, 72, 3, 2, 1))
def convolution(g, inputs, outputs, size, stride, group):
    return g.Relu(g.conv(g.rectified(2, inputs, 7, 6), inputs, outputs, size, strides=[stride] * 2, group=group))


@case((11,), (3, 4, 5))
def convolution_of_other_rank(g, *sizes):
    rank = len(sizes)
    return g.Conv(
        g.image(2, 9, *sizes), g.weight(20, 9, *[3] * rank), pads=[1] * 2 * rank, dilations=[2] + [1] * (rank - 1)
    )


@case((1, 8, 1, 1, 1), (2, 17, 7, 11, 24), (1, 64, 12, 13, 96))
def three_by_three(g, images, inputs, height, width, outputs):
    y = g.conv(g.image(images, inputs, height, width), inputs, outputs)
    return g.Relu(g.Add(y, g.image(images, outputs, height, width)))


@case((7, 3, 77))
def filter_along_a_sequence(g, taps, gap, length):
    x = g.image(2, 18, length)
    y = g.Conv(g.LeakyRelu(x), g.weight(18, 18, taps), dilations=[gap], pads=[taps // 2 * gap] * 2)
    return g.Add(y, x)


@case((8, 1, 1, 1), (2, 5, 2, 3))
def oblong_filter(g, down, across, *gaps):
    return g.Conv(g.image(2, 8, 9, 14), g.weight(10, 8, down, across), dilations=gaps, pads=[1, 0, 2, 1])


@case()
def upsampled_sequence(g):
    return g.ConvTranspose(g.image(2, 12, 23), g.weight(12, 20, 8), g.weight(20), strides=[4], pads=[2, 2])


@case((9, 14), (12, 12), (7, 13))
def three_by_three_pooled(g, height, width):
    y = g.Relu(g.conv(g.image(2, 16, height, width), 16, 20))
    return g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])


@case((3, 16, 3, 2, 31), (3, 70, 7, 2, 20), (1, 5, 5, 1, 3), (4, 33, 4, 4, 32))
def first_layer(g, inputs, outputs, size, stride, width):
    return g.HardSwish(g.conv(g.image(2, inputs, 9, width), inputs, outputs, size, strides=[stride] * 2))


@case((16, 64, 2, 2, 0, 1), (10, 5, 2, 2, 0, 1), (9, 17, 3, 2, 1, 1), (8, 3, 4, 3, 1, 2), (5, 1, 3, 1, 1, 1))
def transposed(g, inputs, outputs, size, stride, pad, group):
    options = {"strides": [stride] * 2, "pads": [pad] * 4, "group": group, "output_padding": [0, pad * (stride > 1)]}
    w, b = g.weight(inputs, outputs, size, size), g.weight(outputs * group)
    return g.Sigmoid(g.ConvTranspose(g.image(2, inputs, 3, 5), w, b, **options))


@case((1, 3, 1, 5, 1), (15, 3, 1, 33, 1), (32, 3, 2, 35, 1), (33, 5, 1, 2, 1), (64, 7, 1, 19, 1), (17, 3, 2, 21, 2))
def depthwise(g, channels, size, stride, width, gap):
    options = {"group": channels, "strides": [stride] * 2, "dilations": [gap] * 2}
    return g.HardSwish(g.conv(g.image(2, channels, 6, width), channels, channels, size, **options))


@case((2, 1), (4, 2), (8, 1), (16, 1))
def narrow_groups(g, width, stride):
    return g.conv(g.image(1, 5 * width, 5, 11), 5 * width, 5 * width, group=5, strides=[stride] * 2)


@case()
def windows_along_a_sequence(g):
    y = g.Conv(g.image(2, 20, 45), g.weight(20, 1, 9), group=20, pads=[8, 0])
    y = g.MaxPool(g.Relu(y), kernel_shape=[3], strides=[2], ceil_mode=1)
    return g.AveragePool(y, kernel_shape=[4], pads=[1, 2])


@case(("MaxPool", 0), ("MaxPool", 1), ("AveragePool", 0), ("AveragePool", 1))
def pool(g, op, variant):
    options = {"count_include_pad": variant} if op == "AveragePool" else {"dilations": [1, 1 + variant]}
    x = g.image(2, 19, 8, 36)
    return g.op(op, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 1], ceil_mode=variant, **options)


@case(*((mode, at) for mode in ("nearest", "linear") for at in ("half_pixel", "align_corners", "asymmetric")))
def resize(g, mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    return g.Relu(g.Resize(g.image(2, 17, 4, 6), "", g.const([1, 1, 2, 1.5]), **options))


@case()
def inverted_residual(g):
    x = g.Relu(g.conv(g.image(2, 3, 37, 30), 3, 8, strides=[2, 2]))
    y = g.Relu(g.conv(g.Relu(g.conv(x, 8, 40, 1)), 40, 40, 3, group=40))
    y = g.HardSwish(g.conv(g.Add(g.conv(y, 40, 8, 1), x), 8, 24, 1))
    return g.conv(g.conv(y, 24, 24, 5, group=24, strides=[2, 2]), 24, 5, 1)


@case()
def resampling_chain(g):
    y = g.Resize(g.Relu(g.conv(g.image(1, 9, 9, 10), 9, 20, 1)), "", g.const([1, 1, 2, 2]), mode="linear")
    y = g.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)
    return g.conv(g.Relu(g.ConvTranspose(y, g.weight(20, 6, 2, 2), strides=[2, 2])), 6, 2, 1)


@case(((2, 3, 7, 5), (3, 5, 65)), ((13, 17), (2, 17, 16)), ((9,), (4, 9, 3)), ((2, 7, 9), (9,)))
def matmul(g, left, right):
    a, b = g.tensor(*left, open_axes=(len(left) - 2,)), g.tensor(*right, open_axes=(len(right) - 1,))
    return g.Relu(g.MatMul(a, b))


@case((1, 1, 8, None), (13, 17, 24, (2, 1, 1, 17)), (70, 65, 16, (70, 65)), (7, 130, 64, (2, 3, 7, 1)))
def attention(g, queries, keys, depth, mask):
    q, k, v = (g.tensor(2, rows, 3, depth, open_axes=(0, 1)) for rows in (queries, keys, keys))
    scores = g.Mul(g.MatMul(g.Transpose(q, perm=[0, 2, 1, 3]), g.Transpose(k, perm=[0, 2, 3, 1])), g.const(0.25))
    weights = g.Softmax(g.Add(scores, g.input(*mask)) if mask else scores, axis=-1)
    return g.Transpose(g.MatMul(weights, g.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])


@case((2, 40, "Where"), (15, 300, "Add"), (5, 37, "weights"))
def grouped_attention(g, queries, keys, form):
    """Two heads share keys and values, and the keys from some point on are hidden from each query."""
    q = g.feed(g.normal(1, 4, queries, 20), [1, 4, "queries" if g.is_open else queries, 20])
    k, v = (g.tensor(1, 2, 1, keys, 20, open_axes=(3,)) for _ in range(2))
    k, v = (g.Reshape(g.Expand(x, g.ints(2, 1, 1)), g.ints(1, 4, -1, 20)) for x in (k, v))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.const(0.25))
    keep, lowest = np.arange(keys) < g.rng.integers(0, keys // 2, (queries, 1)), np.finfo(np.float32).min
    sizes = ["queries", "d3"] if g.is_open else None
    if form == "Add":
        logits = g.Add(scores, g.feed(np.where(keep | (np.arange(keys) == 0), 0, lowest).astype(np.float32), sizes))
    else:
        logits = g.Where(g.feed(keep, sizes), scores, g.const(lowest))
    return g.Softmax(logits) if form == "weights" else g.MatMul(g.Softmax(logits), v)


@case()
def every_function(g):
    x, y = g.tensor(3, 37, value=4 * g.normal(3, 37)), g.input(37)
    unary = "Neg Abs Sign Relu Reciprocal Floor Ceil Round LeakyRelu ThresholdedRelu HardSigmoid HardSwish Softsign"
    costly = "Exp Erf Tanh Sigmoid Gelu Softplus Mish Elu Celu Selu Sin Cos IsNaN"
    binary = "Add Sub Mul Div Max Min PRelu Less LessOrEqual Greater GreaterOrEqual Equal"
    low, high = g.Less(x, y), g.Greater(x, g.const(1))
    return [
        *(g.op(op, x) for op in f"{unary} {costly}".split()),
        *(g.op(op, x, y) for op in binary.split()),
        *(g.op(op, g.Abs(y)) for op in ("Log", "Sqrt")),
        *(g.op(op, low, high) for op in ("And", "Or", "Xor")),
        *(g.Cast(x, to=kind) for kind in (TensorProto.INT64, TensorProto.INT8, TensorProto.BOOL)),
        g.Gelu(x, approximate="tanh"),
        g.Pow(g.Abs(x), y),
        g.Where(g.Not(low), x, y),
        g.Clip(x, g.const(-1), g.const(2)),
    ]


@case()
def broadcasts(g):
    x = g.image(2, 17, 3, 5)
    long = g.tensor(3, 9000, open_axes=(0, 1))
    return [g.Add(g.Mul(x, g.input(17, 1, 1)), g.input(3, 1)), g.Sub(g.input(2, 17, 1, 5), x), g.Neg(long)]


@case(*((op, axes) for op in ("ReduceMean", "ReduceMax") for axes in ((2, 3), (1,), (3,), (0, 1, 2, 3))))
def reduce(g, op, axes):
    return [g.op(op, g.image(2, 19, 23, 17), g.ints(*axes), keepdims=keep) for keep in (0, 1)]


@case()
def other_reductions(g):
    ops = ("ReduceSum", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    return [g.op(op, g.image(2, 3, 21), g.ints(-1)) for op in ops] + [g.ReduceL1(g.tensor(9000))]


@case((1,), (-1,), (0,))
def softmax(g, axis):
    return [g.op(op, g.image(3, 17, 2, 67), axis=axis) for op in ("Softmax", "LogSoftmax")]


@case()
def norms(g):
    x = g.image(2, 18, 3, 7)
    return [
        g.LayerNormalization(g.tensor(5, 65), g.weight(65), g.weight(65)),
        g.LayerNormalization(g.tensor(2, 3, 7), g.weight(3, 7), axis=1),
        g.InstanceNormalization(x, g.weight(18), g.weight(18)),
        g.GroupNormalization(x, g.weight(18), g.weight(18), num_groups=3),
    ]


@case()
def movement(g):
    x, wide = g.image(2, 20, 6, 18), g.tensor(70, 300, open_axes=(0, 1))
    return [
        g.Transpose(wide),
        g.Transpose(x, perm=[0, 2, 3, 1]),
        g.Transpose(x, perm=[2, 0, 1, 3]),
        g.Slice(x, g.ints(1, -1), g.ints(18, 0), g.ints(1, 3), g.ints(1, -2)),
        *g.op("Split", x, g.ints(3, 17), results=2, axis=1),
        g.Expand(g.tensor(3, 1), g.ints(2, 1, 19)),
        g.Reshape(x, g.ints(0, 20, -1)),
        g.Concat(x, g.image(2, 3, 6, 18), x, axis=1),
        g.Concat(x, x, axis=3),
        g.Pad(x, g.ints(0, 1, 2, 0, 0, 0, 1, 3), g.const(1.5)),
        *(g.DepthToSpace(x, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        g.SpaceToDepth(x, blocksize=2),
        g.Shape(x),
    ]


@case((0,), (1,), (2,))
def gather(g, axis):
    return g.Gather(g.input(5, 6, 19), g.tensor(2, 3, value=g.rng.integers(-5, 5, (2, 3))), axis=axis)
