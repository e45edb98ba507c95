"""Routine cases for recurrent layers, indexing, selection and sampling. ONNX Runtime can run every one."""

import numpy as np
from onnx import TensorProto, numpy_helper
from routine_cases import case


def recurrent(g, op, steps, batch, units, lengths=None, has_state=True, **options):
    directions, rows = 1 + (options.get("direction") == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * units
    w, r = (g.const(g.normal(directions, rows, depth) / np.sqrt(depth)) for depth in (5, units))
    inputs = [g.tensor(steps, batch, 5, open_axes=(0, 1)), w, r]
    if has_state:
        inputs += [g.const(g.normal(directions, 2 * rows)), "" if lengths is None else g.feed(np.int32(lengths))]
        inputs += [g.tensor(directions, batch, units, open_axes=(1,)) for _ in range(1 + (op == "LSTM"))]
        inputs += [g.const(g.normal(directions, 3 * units))] * (op == "LSTM")
    return g.op(op, *inputs, results=2 + (op == "LSTM"), hidden_size=units, **options)


@case((1, 1, 64, "forward"), (3, 7, 19, "bidirectional"), (2, 101, 3, "reverse"))
def lstm(g, steps, batch, units, direction):
    return recurrent(g, "LSTM", steps, batch, units, has_state=batch < 100, direction=direction)


@case((0,), (1,))
def gru(g, linear):
    return recurrent(g, "GRU", 4, 3, 64 + linear, [4, 0, 2], direction="bidirectional", linear_before_reset=linear)


@case()
def recurrent_options(g):
    unusual = {"activations": ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Affine", "Elu"], "clip": 1.5}
    unusual |= {"activation_alpha": [0.3, 1.2, 0.7, 0.9], "activation_beta": [0.4, 0.8, 0.1]}
    return [
        *recurrent(g, "LSTM", 3, 2, 17, [1, 3], direction="bidirectional", input_forget=1, **unusual),
        *recurrent(g, "RNN", 3, 2, 9, [3, 2], direction="reverse", activations=["Relu"]),
    ]


@case(("constant",), ("edge",), ("reflect",), ("wrap",))
def pad(g, mode):
    x, line = g.image(2, 3, 5, 19), g.tensor(2, 21, open_axes=(0, 1))
    missing = g.Mod(g.Sub(g.ints(160), g.Shape(line, start=1)), g.ints(16))
    return [
        g.Pad(x, g.ints(0, 0, 2, 3, 0, 0, 4, 18), g.feed(np.array(1.5, np.float32)), mode=mode),
        g.Pad(x, g.ints(0, 1, -1, 0, 1, 2, 1, 0), mode=mode),
        g.Pad(line, g.Concat(g.ints(1), missing, axis=0), "", g.ints(-1), mode=mode),
    ]


def whole_numbers(g, *shape, low=-9, high=10, dtype=np.int64, open_axes=(0,)):
    return g.tensor(*shape, open_axes=open_axes, value=g.rng.integers(low, high, shape).astype(dtype))


@case()
def made_from_shapes(g):
    x = g.tensor(2, 7, 19, open_axes=(1, 2))
    count, one = g.Gather(g.Shape(x), g.const(2, np.int64)), g.const(1, np.int64)
    return [
        g.Range(count, g.Neg(count), g.const(-3, np.int64)),
        g.ConstantOfShape(g.Shape(x), value=numpy_helper.from_array(np.int32([7]))),
        g.Tile(x, g.ints(2, 1, 3)),
        g.Trilu(x),
        g.Trilu(x, g.feed(np.array(-2)), upper=0),
        *(g.OneHot(whole_numbers(g, 5, 3), g.Add(one, g.ints(7)), g.const([-1, 2]), axis=axis) for axis in (1, -1)),
    ]


@case()
def gathers(g):
    x = g.input(9, 10, 19)
    return [
        *(g.GatherElements(x, whole_numbers(g, 3, 10, 5, high=9), axis=axis) for axis in (0, -1)),
        g.GatherND(x, whole_numbers(g, 4, 3, 2, high=9)),
        g.GatherND(x, whole_numbers(g, 9, 5, 2, open_axes=(1,)), batch_dims=1),
    ]


@case(("none",), ("add",), ("max",))
def scatters(g, reduction):
    x = g.input(9, 10, 19)
    return [
        g.ScatterElements(x, whole_numbers(g, 3, 25, 5), g.tensor(3, 25, 5), axis=1, reduction=reduction),
        g.ScatterND(x, whole_numbers(g, 4, 2, high=9), g.tensor(4, 19), reduction=reduction),
    ]


@case((1, 0, 0), (-1, 1, 1))
def running_sums(g, axis, exclusive, reverse):
    options = {"exclusive": exclusive, "reverse": reverse}
    return [g.CumSum(x, g.const(axis, np.int32), **options) for x in (g.image(2, 5, 19), whole_numbers(g, 3, 7))]


@case()
def more_reductions(g):
    x, numbers = g.image(2, 3, 4, 19), whole_numbers(g, 3, 37)
    return [
        *(g.op(op, numbers, g.ints(1)) for op in ("ReduceSum", "ReduceMax", "ReduceMean")),
        g.ReduceProd(numbers, g.ints(0)),
        g.ReduceMin(g.Greater(numbers, g.const(-8, np.int64)), g.ints(0)),
        g.ReduceMean(x, g.ints(0, 2), keepdims=0),
        g.ReduceLogSumExp(x, g.ints(1, 3)),
    ]


@case(("ArgMax", 0, "float32"), ("ArgMin", 1, "int32"))
def position_of_extreme(g, op, is_last, dtype):
    x = whole_numbers(g, 3, 5, 83, dtype=dtype, open_axes=(0, 2))
    return [g.op(op, x, axis=axis, keepdims=is_last, select_last_index=is_last) for axis in (1, 2)]


@case((83, 1, 1, "float32"), (300, 40, 0, "float32"), (19, 19, 1, "int64"), (35, 6, 0, "int32"))
def top_k(g, length, k, largest, dtype):
    x = whole_numbers(g, 3, length, dtype=dtype, open_axes=(0, 1))
    return [*g.op("TopK", x, g.ints(k), results=2, largest=largest), *g.op("TopK", x, g.ints(2), results=2, axis=0)]


@case(("int32",), ("int64",))
def integer_arithmetic(g, dtype):
    a, b = whole_numbers(g, 19, low=-99, high=99, dtype=dtype), g.feed(np.array([*range(-9, 0), *range(1, 11)], dtype))
    unsigned = [whole_numbers(g, 19, low=0, high=high, dtype=f"u{dtype}") for high in (2**31, 31)]
    return [
        g.Div(a, b),
        *(g.Mod(a, b, fmod=fmod) for fmod in (0, 1)),
        g.Pow(b, whole_numbers(g, 19, low=-1, high=8)),
        *(g.BitShift(*unsigned, direction=direction) for direction in ("LEFT", "RIGHT")),
    ]


@case()
def more_functions(g):
    x, within = g.tensor(37, value=4 * g.normal(37)), g.tensor(37, value=np.tanh(g.normal(37)))
    half, double = (g.Cast(x, to=kind) for kind in (TensorProto.FLOAT16, TensorProto.DOUBLE))
    return [
        *(g.op(op, x) for op in ("Tan", "Atan", "Sinh", "Cosh", "Asinh", "Shrink")),
        *(g.op(op, within) for op in ("Asin", "Acos", "Atanh")),
        g.Acosh(g.Add(g.Abs(x), g.const(1))),
        g.IsInf(g.Div(x, g.Relu(x))),
        g.Mod(x, within, fmod=1),
        g.Pow(x, whole_numbers(g, 37, low=-2, high=3)),
        half,
        g.Cast(g.Exp(double), to=TensorProto.FLOAT),
        g.Where(g.Less(x, within), g.feed(g.normal(37).astype(np.float16)), g.const(0.1, np.float16)),
    ]


EQUATIONS = "bik,bjk->bij k...,ik->i... ii->i bii ij,ij->i i,j bik,kj,bj->ib ...k,...jk->j... Bk,1k->"


@case()
def einsum(g):
    def operand(term):
        sizes = [{"b": 2, "B": 2, "i": 5, "j": 5, "k": 7, ".": 3, "1": 1}[label] for label in term.replace("...", ".")]
        return g.weight(*sizes) if term == "kj" else g.tensor(*sizes, open_axes=[0] * term.startswith(("b", "B")))

    equations = [(text.replace("1", "B"), text.split("-")[0].split(",")) for text in EQUATIONS.split()]
    return [g.Einsum(*map(operand, terms), equation=equation) for equation, terms in equations]


@case(
    ("linear", "zeros", 0, 2),
    ("nearest", "border", 1, 2),
    ("cubic", "reflection", 0, 2),
    ("linear", "reflection", 1, 3),
)
def grid_sample(g, mode, padding, is_aligned, rank):
    x, grid = g.image(2, 19, *(3, 5, 4)[:rank]), g.tensor(2, *(3, 7, 1)[:rank], rank, open_axes=(0, 1))
    return g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=is_aligned)


@case((0,), (1,))
def cubic_resize(g, excludes):
    return g.Resize(g.image(2, 5, 4, 6), "", g.const([1, 1, 2, 1.5]), mode="cubic", exclude_outside=excludes)


@case(("MaxPool",), ("AveragePool",))
def volume_pool(g, op):
    return g.op(
        op, g.image(2, 5, 6, 5, 7), kernel_shape=[3, 2, 3], strides=[2, 1, 2], pads=[1, 0, 1, 0, 1, 1], ceil_mode=1
    )


@case()
def pools_of_open_channels(g):
    x = g.tensor(2, 19, 45, open_axes=(1, 2))
    average = g.AveragePool(x, kernel_shape=[6], strides=[5], auto_pad="SAME_LOWER", count_include_pad=1)
    return [average, g.MaxPool(g.tensor(1, 3, 4, 40, open_axes=(1,)), kernel_shape=[2, 3], dilations=[2, 3])]


@case()
def volume_upsampling(g):
    return g.ConvTranspose(g.image(1, 5, 2, 3, 2), g.weight(5, 6, 3, 2, 3), strides=[2, 2, 1], pads=[1, 0, 1] * 2)


@case()
def few_long_rows_turned(g):
    return g.Transpose(g.tensor(19, 2100, open_axes=(1,)))
