"""Matrix products, reductions and norms."""

import numpy as np

from fuzzing.growth import FLOAT, NUMBERS, maker, partner, replaced
from fuzzing.makers.elementwise import activated, either_way, near, scale_and_shift
from fuzzing.oracle import need
from fuzzing.tensors import is_fixed, least

REDUCTIONS = ("Mean", "Mean", "Sum", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp", "Prod")


def project(g, x, width):
    y = x @ g.weight(x.shape[-1], width, terms=x.shape[-1])
    return either_way(g, "Add", y, g.weight(width)) if g.chance(0.7) else y


@maker(4, (1, 2, 2, 2, 3, 3, 4), fixed=(-1,))
def linear(g, x):
    x = g.Relu(x) if g.chance(0.15) else x
    return activated(g, project(g, x, g.width()))


@maker(2, (2,))
def large_linear(g, _):
    """Deep and wide enough for several passes and panels, for pairing and for skipping zeros."""
    depth = g.one_of(32, 64, 64, 96, 128, 130, 192, 256, 320, 1024)
    x = g.input([g.size(g.one_of(4, 30, 300)), depth])
    return activated(g, project(g, x, g.one_of(64, 65, 80, 100, 128, 129, 200, 260)))


@maker(1, (2,), fixed=(-1,))
def gemm(g, x):
    depth, width, flips = x.shape[1], g.width(), (g.chance(0.3), g.chance(0.5))
    weights = g.weight(*((width, depth) if flips[1] else (depth, width)), terms=depth)
    offset = partner(g, [x.shape[0], width], broadcasts=0.8) if g.opset < 11 or g.chance(0.8) else None
    factors = {"alpha": g.maybe(0.5, 0.3), "beta": g.one_of(None, None, -2.0, 0.0)}
    x = g.Transpose(x) if flips[0] else x
    return activated(g, g.Gemm(x, weights, C=offset, transA=int(flips[0]), transB=int(flips[1]), **factors))


@maker(2, dtypes=(*FLOAT * 12, "int32", "int64"))
def matmul(g, x):
    *batch, depth = x.shape
    batch = [size if g.chance(0.7) else 1 for size in batch[:-1]][g.randrange(2) :]
    shape = g.one_of([depth], *[[*batch, depth, g.size(70)]] * 6)
    if x.rank > 1 and g.chance(0.2):
        return x @ g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    other = partner(g, shape, x.dtype, broadcasts=0)
    if len(shape) > 1 and g.chance(0.25):
        x, other = (g.Transpose(y, perm=[*range(y.rank - 2), y.rank - 1, y.rank - 2]) for y in (other, x))
    return activated(g, x @ other) if x.dtype == np.float32 else x @ other


@maker(1.5, (1, 2, 3, 3, 4), since=12)
def einsum(g, x):
    shapes = dict(zip("abcd", x.shape)) | {"y": g.size(20), "z": g.size(4)}
    need(all(map(least, shapes.values())))  # Onnxruntime divides by an empty size.
    terms = ["abcd"[: x.rank], *("".join(g.sample([*shapes], g.randint(1, 3))) for _ in range(g.one_of(0, 1, 1, 1, 2)))]
    used = sorted({*"".join(terms)})
    result = "".join(g.sample(used, g.randint(max(0, len(used) - 2), len(used))))
    equation = ",".join(terms) + ("" if g.chance(0.1) else f"->{result}")
    if result.startswith("a") and all(term.find("a") <= 0 for term in terms) and g.chance(0.5):
        equation = equation.replace("a", "...")
    return g.Einsum(x, *(partner(g, [shapes[i] for i in term], broadcasts=0) for term in terms[1:]), equation=equation)


@maker(3, dtypes=(*FLOAT * 10, "int32", "int64"))
def reduction(g, x):
    first = g.randrange(x.rank)
    axes = range(first, g.randint(first + 1, x.rank)) if g.chance(0.7) else g.sample(range(x.rank), first + 1)
    op = g.choice(REDUCTIONS if x.dtype.kind == "f" else ("Sum", "Max", "Min"))
    need(all(array.size for array in x.arrays) or op in ("Sum", "L1"))
    # Onnxruntime sums integers as floats.
    need(x.dtype.kind == "f" or all(abs(array.astype(float)).sum() < 2**24 for array in x.arrays))
    x = g.Tanh(x) if op == "Prod" else x
    axes = [g.axis(x, [axis]) if all(array.size for array in x.arrays) else axis for axis in axes]
    return g.op(f"Reduce{op}", x, axes=g.maybe(axes, 0.9), keepdims=g.one_of(None, 0, 1))


@maker(2)
def softmax(g, x):
    return g.op(g.one_of("Softmax", "Softmax", "LogSoftmax"), x, axis=g.maybe(g.axis(x), 0.8))


@maker(1.5, (1, 2, 3, 3, 4), fixed=(-1,), since=17)
def layer_norm(g, x):
    axis = g.one_of(-1, -1, g.axis(x))
    need(is_fixed(*(shape := x.shape[axis:])) and least(shape) > 0)
    options = {"axis": axis, "epsilon": g.maybe(1e-2)}
    if g.opset >= 23 and g.chance(0.5):
        return activated(g, g.RMSNormalization(x, g.weight(*shape), **options))
    return activated(g, g.LayerNormalization(x, g.weight(*shape), B=g.maybe(g.weight(*shape)), **options))


@maker(1.5, (2, 3, 3, 4))
def spelled_norm(g, x):
    axes = g.one_of([x.rank - 1], [x.rank - 1], [x.rank - 1], [x.rank - 2, x.rank - 1], [1])

    def mean(y):
        own = [0] if g.chance(0.04) else [g.axis(y, [axis]) for axis in axes]
        return g.ReduceMean(y, axes=own, keepdims=int(g.chance(0.95)))

    y = x - mean(x) if g.chance(0.6) else x
    root = g.Sqrt(either_way(g, "Add", mean(y * y if g.chance(0.5) else g.Pow(y, 2.0)), g.one_of(1e-5, 1e-2)))
    y = g.one_of(lambda: y / root, lambda: y * g.Reciprocal(root), lambda: y * (near(g, 1.0) / root))()
    return scale_and_shift(g, y) if g.chance(0.7) else y


@maker(0.4, (2, 3, 4))
def other_norm(g, x):
    x = g.Abs(x) + 0.5
    return g.LpNormalization(x, axis=g.axis(x), p=g.one_of(1, 2)) if g.chance(0.7) else g.LRN(x, size=3)


@maker(1, dtypes=NUMBERS, since=11)
def cumulative_sum(g, x):
    x, op = (g.Tanh(x), "CumProd") if g.opset >= 26 and g.chance(0.5) else (x, "CumSum")
    return g.op(op, x, axis=g.axis(x), exclusive=g.maybe(1), reverse=g.maybe(1))


@maker(1, (2, 3, 3, 4), fixed=(-1,))
def some_rows(g, x):
    """Layers of which only a few rows are kept."""
    for _ in range(g.randint(1, 2)):
        x = g.one_of(linear, linear, spelled_norm, activated)(g, x)
    axis = g.randrange(x.rank)
    need(least(x.shape[axis]))
    if g.chance(0.5):
        return g.Gather(x, indices=g.one_of(0, -1, [0], [[-1], [0]]), axis=axis)
    y = g.Slice(x, starts=[g.one_of(0, 1, -1)], ends=[g.one_of(1, 2, -1, 2**62)], axes=[axis])
    return y + partner(g, replaced(y.shape, axis, 1))
