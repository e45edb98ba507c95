"""Small graphs that reach every gradient rule. A negative size is one that the tests also leave open."""

import zlib

import numpy as np

from stretto.passes import GraphBuilder

CASES = {}
IMAGE = (-2, 4, -7, -6)


def case(name, function, *shapes, low=None, high=None):
    """``function(b, *variables)``, on normal numbers, or on uniform ones between the bounds."""
    CASES[name] = function, shapes, low, high


def op(name, *shapes, given=(), low=None, high=None, **attrs):
    """One operator, on the variables and then the ``given`` inputs."""
    label = f"{name}-{sum(known.split('-')[0] == name for known in CASES)}"
    case(label, lambda b, *xs: b.apply(name, *xs, *given, **attrs), *shapes, low=low, high=high)


def build(name, is_open):
    """The graph and a feed."""
    function, shapes, low, high = CASES[name]
    b, rng, feed = GraphBuilder(), np.random.default_rng(zlib.crc32(name.encode())), {}
    for index, shape in enumerate(shapes):
        b.variable(f"x{index}", [f"n{-size}" if size < 0 and is_open else abs(size) for size in shape])
        sizes = np.abs(np.array(shape, int))
        feed[f"x{index}"] = np.float32(2 * rng.standard_normal(sizes) if low is None else rng.uniform(low, high, sizes))
    results = function(b, *(b[key] for key in feed))
    return b.graph(*results if isinstance(results, list) else [results]), feed


UNARY = (
    "Identity Neg Abs Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh Relu LeakyRelu ThresholdedRelu Shrink Elu Celu "
    "Selu Sigmoid HardSigmoid HardSwish Softplus Softsign Gelu Swish Mish Sign Ceil Floor Round"
)
for name in UNARY.split():
    op(name, (-3, 20))
for name in ("Reciprocal", "Sqrt", "Log", "Log1p", "Tan", "Asin", "Acos", "Atanh"):
    op(name, (-3, 5), low=0.2, high=0.9)
op("Acosh", (-3, 5), low=1.2, high=3)
op("Gelu", (-3, 20), approximate="tanh")
op("LeakyRelu", (-3, 20), alpha=-0.5)
op("Celu", (-3, 20), alpha=2.0)
op("Swish", (-3, 20), alpha=1.5)
for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max"):
    op(name, (-3, 1, 5), (4, 1), low=0.5, high=2)
for name in ("Sum", "Mean", "Max"):
    op(name, (-3, 5), (5,), ())
op("PRelu", IMAGE, (4, 1, 1))
op("Pow", (-3, 5), given=[2.0])
op("Pow", (-3, 5), given=[np.array(3)])
op("Clip", (-3, 20), given=[0.0, 1.0])
op("Clip", (-3, 20), given=[None, 1.0])
case("Clip-by-bounds", lambda b, x, low, high: b.Clip(x, low * 0.1 - 1, high * 0.1 + 1), (-3, 20), (), ())
case("Where", lambda b, x, y: b.Where(x > 0.3, x * x, y), (-3, 5), (5,))
case("Cast", lambda b, x: b.CastLike(x.to(np.float64) * 3, x), (-3, 5))
case("Max-of-equals", lambda b, x: b.Max(x, x), (-3, 5))
case("shared", lambda b, x, w: [b.Tanh(h := x @ w) * h + x, h], (-3, 5), (5, 5))
case("by-own-size", lambda b, x: x / x.size(0).to(np.float32), (-3, 5))

for name in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "Prod"):
    op(f"Reduce{name}", (-2, 3, -4), given=[[0, -1]], keepdims=0)
op("ReduceMean", (-2, 3, -4))
op("ReduceSum", (-2, 3), noop_with_empty_axes=1)
op("ReduceLogSum", (-2, 3), given=[[1]], low=0.5, high=2)
case("ReduceProd-of-zeros", lambda b, x: b.ReduceProd(x * np.float32([[0, 1, 1], [0, 0, 1], [1, 1, 1]]), [1]), (3, 3))
op("GlobalAveragePool", IMAGE)
op("GlobalMaxPool", IMAGE)
op("CumSum", (-3, 5), given=[np.array(1)], exclusive=1)
op("Softmax", IMAGE, axis=1)
op("LogSoftmax", (-3, 5))
op("LpNormalization", (-3, 5), p=1)
op("LpNormalization", (-3, 5), axis=0)
op("LayerNormalization", (-2, -3, 5), (5,), (5,))
op("LayerNormalization", (-2, 3, 5), (3, 5), axis=1, epsilon=0.1)
op("RMSNormalization", (-2, 3, 5), (5,))
op("InstanceNormalization", IMAGE, (4,), (4,))
op("GroupNormalization", IMAGE, (4,), (4,), num_groups=2)
op("BatchNormalization", IMAGE, *[(4,)] * 4, low=0.5, high=2)
op("BatchNormalization", (-3, 4), *[(4,)] * 4, low=0.5, high=2)

for shapes in [
    [(-2, -3, 4), (4, 5)],
    [(-2, 1, 3, 4), (6, 4, -5)],
    [(3, 4), (-2, 4, 5)],
    [(4,), (-2, 4, 5)],
    [(-2, 3, 4), (4,)],
    [(4,), (4,)],
]:
    op("MatMul", *shapes)
op("Gemm", (-3, 4), (5, 4), (5,), transB=1)
op("Gemm", (4, -3), (4, 5), (-3, 1), transA=1, alpha=0.5, beta=2.0)
op("Einsum", (-2, 3, 4), (1, 4, 5), equation="...ij,...jk->...ki")
op("Einsum", (-2, 3), (4,), (4, 5), equation="ab,c,cd->da")

op("Reshape", IMAGE, given=[[0, 2, -1]])
op("Flatten", IMAGE, axis=2)
op("Squeeze", (-2, 1, 3), given=[[1]])
op("Unsqueeze", (-2, 3), given=[[0, 3]])
op("Transpose", IMAGE, perm=(2, 0, 3, 1))
op("Expand", (-3, 1), given=[[2, 1, 4]])
op("Tile", (-3, 2), given=[[2, 3]])
op("Concat", (-2, 3), (-4, 3), axis=0)
case("Split", lambda b, x: b.several(3, "Split", x, [1, 2, 1], axis=1)[::2], IMAGE)
op("Trilu", (-3, 4), given=[np.array(1)], upper=0)
op("SpaceToDepth", (-2, 3, 4, 6), blocksize=2)
op("DepthToSpace", (-2, 8, -3, 2), blocksize=2)
op("DepthToSpace", (-2, 8, -3, 2), blocksize=2, mode="CRD")
op("Slice", IMAGE, given=[[1, 1], [3, -1], [1, 2]])
op("Slice", IMAGE, given=[[-2, 1], [-(2**62), 2**62], [2, 3], [-2, 3]])
for mode in ("constant", "reflect", "edge", "wrap"):
    op("Pad", IMAGE, given=[[0, 0, 2, 0, 0, 1, 1, 3]], mode=mode)
op("Pad", (-3, 5), given=[[1, -2, 0, 1], 1.5])
op("Gather", (5, 3), given=[np.array([[0, 4], [-1, 0]])])
op("Gather", IMAGE, given=[np.array(2, np.int32)], axis=-2)
op("GatherElements", (3, 4), given=[np.array([[0, 0], [3, -1], [1, 2]])], axis=1)
op("GatherND", (3, 4, 2), given=[np.array([[0, 1], [2, 3], [0, 1]])])
op("GatherND", (3, 4, 2), given=[np.array([[1], [3], [1]])], batch_dims=1)
case("TopK", lambda b, x: b.several(2, "TopK", x, [2])[0], (-3, 5))
for reduction in ("none", "add"):
    rows, places = np.array([[2], [0]]), np.array([[1, 3]])
    case(f"ScatterND-{reduction}", lambda b, x, u, r=reduction: b.ScatterND(x, rows, u, reduction=r), (3, 4), (2, 4))
case("ScatterElements", lambda b, x, u: b.ScatterElements(x, places, u, axis=1), (3, 4), (1, 2))

op("Conv", IMAGE, (5, 4, 3, 3), (5,), pads=(1, 1, 1, 1))
op("Conv", IMAGE, (5, 4, 1, 1))
op("Conv", IMAGE, (5, 4, 1, 1), strides=(2, 2))
op("Conv", IMAGE, (6, 2, 3, 2), (6,), strides=(2, 3), pads=(1, 0, 2, 1), group=2)
op("Conv", IMAGE, (4, 1, 3, 3), strides=(2, 2), pads=(1, 1, 1, 1), group=4)
op("Conv", IMAGE, (3, 4, 2, 3), strides=(2, 1), dilations=(3, 2))
op("Conv", IMAGE, (3, 4, 3, 3), strides=(2, 2), auto_pad="SAME_UPPER")
op("Conv", (1, 1, -8, -8), (1, 1, 4, 4), strides=(4, 4))
op("Conv", (-2, 3, -9), (2, 3, 3), pads=(4, 0))
op("Conv", (-2, 2, -3, 4, 5), (3, 2, 2, 2, 2), strides=(1, 2, 2))
op("ConvTranspose", IMAGE, (4, 3, 2, 2), (3,), strides=(2, 2))
op("ConvTranspose", IMAGE, (4, 3, 3, 2), strides=(2, 3), pads=(1, 0, 1, 1), output_padding=(1, 2), group=2)
op("MaxPool", IMAGE, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
op("MaxPool", IMAGE, kernel_shape=(2, 2), strides=(2, 2), ceil_mode=1)
op("MaxPool", (-2, 3, -9), kernel_shape=(2,), dilations=(3,))
op("AveragePool", IMAGE, kernel_shape=(2, 2), strides=(2, 2))
for counted in (0, 1):
    op("AveragePool", IMAGE, kernel_shape=(3, 3), strides=(2, 2), pads=[1] * 4, ceil_mode=1, count_include_pad=counted)
twice = [None, np.float32([1, 1, 2, 4])]
op("Resize", IMAGE, given=twice)
op("Resize", IMAGE, given=twice, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
op("Resize", IMAGE, given=twice, coordinate_transformation_mode="asymmetric")
op("Resize", IMAGE, given=[None, np.float32([1, 1, 1.5, 0.5])], mode="linear")
op(
    "Resize",
    IMAGE,
    given=[None, None, [9, 4]],
    axes=(2, 3),
    mode="cubic",
    coordinate_transformation_mode="align_corners",
)
