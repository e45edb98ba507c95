"""Elementwise operators of all types, and activations as exporters spell them."""

import math

import numpy as np

from fuzzing.growth import ANY, INTEGERS, NUMBERS, maker, partner
from fuzzing.oracle import need, type_code

SMOOTH = "Abs Neg Relu Sigmoid Tanh Erf Softplus Softsign Mish HardSwish Gelu Elu Selu Celu Sin Cos Atan Asinh Swish"
ALL_RANKS = (0, 1, 2, 2, 3, 3, 4, 4, 4, 5)


def near(g, number):
    """Mostly the number that an idiom needs, and sometimes a near miss."""
    return number * 1.02 if g.chance(0.06) else number


def either_way(g, op, a, b):
    return g.op(op, *g.sample([a, b], 2))


def activated(g, x):
    if g.chance(0.4):
        return x
    if g.chance(0.5):
        return g.Relu(x)
    return g.one_of(unary, unary, activation, spelled_activation, arithmetic, arithmetic, scale_and_shift)(g, x)


@maker(3, ALL_RANKS)
def unary(g, x):
    return g.op(g.choice(SMOOTH.split()), x)


@maker(2, ALL_RANKS)
def activation(g, x):
    return g.one_of(
        lambda: g.LeakyRelu(x, alpha=g.one_of(None, 0.2, -0.5, 1.5)),
        lambda: g.HardSigmoid(x, alpha=g.maybe(1 / 6), beta=g.maybe(0.4)),
        lambda: g.op(g.one_of("Elu", "Celu", "Selu"), x, alpha=0.7),
        lambda: g.Gelu(x, approximate="tanh"),
        lambda: g.Clip(x, min=g.one_of(None, 0.0, -0.5), max=g.one_of(None, 6.0, 0.25)),
        lambda: g.Clip(x, min=g.input([]), max=g.maybe(g.input([]))),
        lambda: g.PRelu(x, partner(g, x.shape, broadcasts=0.9)),
        lambda: g.op(g.one_of("Dropout", "Identity"), x),
    )()


@maker(1.5, ALL_RANKS)
def within_a_domain(g, x):
    return g.one_of(
        lambda: g.op(g.one_of("Log", "Sqrt", "Reciprocal", "Acosh"), g.Abs(x) + 1.25),
        lambda: g.op(g.one_of("Exp", "Sinh", "Cosh", "Tan", "Asin", "Acos", "Atanh"), g.Tanh(x) * 0.9),
        lambda: g.Pow(x, g.one_of(0.0, 1.0, 2.0, 2.0, 3.0, 4.0, [[2.0]])),
        lambda: g.Pow(g.Abs(x) + 0.5, g.one_of(0.5, -0.5, -1.0, -2.0, g.Tanh(partner(g, x.shape)))),
        lambda: x / (g.Abs(partner(g, x.shape)) + 0.5),
    )()


@maker(1.5)
def spelled_activation(g, x):
    def gelu(step):
        step = either_way(g, "Add", step, near(g, 1.0))
        a, b, c = g.sample([x, step, near(g, 0.5)], 3)
        return either_way(g, "Mul", a * b, c)

    def cubic():
        return x + near(g, 0.044715) * g.Pow(x, 3.0) if g.chance(0.5) else x * (1 + near(g, 0.044715) * x * x)

    other = partner(g, x.shape) if g.chance(0.1) else x
    return g.one_of(
        lambda: gelu(g.Erf(other / near(g, math.sqrt(2)))),
        lambda: gelu(g.Tanh(near(g, math.sqrt(2 / math.pi)) * cubic())),
        lambda: x * g.Clip(other + near(g, 3.0), min=0.0, max=near(g, 6.0)) / near(g, 6.0),
        lambda: either_way(g, "Mul", x, g.HardSigmoid(other, alpha=near(g, 1 / 6), beta=near(g, 0.5))),
        lambda: either_way(g, "Mul", x, g.Sigmoid(other)),
        lambda: either_way(g, "Add", x, other * partner(g, x.shape, broadcasts=0.9)),
    )()


@maker(5, ALL_RANKS, dtypes=NUMBERS)
def arithmetic(g, x):
    other = g.choice(g.pool) if g.pool and g.chance(0.2) else partner(g, x.shape, x.dtype)
    return either_way(g, g.one_of("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), x, other)


@maker(0.7)
def variadic(g, x):
    return g.op(g.one_of("Sum", "Mean", "Max", "Min"), x, *(partner(g, x.shape) for _ in range(g.one_of(0, 2, 3, 10))))


@maker(2)
def scale_and_shift(g, x):
    """Constants along one axis, which may be neutral, zero or of a higher rank."""
    for _ in range(g.randint(1, 3)):
        axis = g.one_of(min(1, x.rank - 1), x.rank - 1, g.randrange(max(x.rank, 1)))
        size = x.shape[axis] if x.rank and isinstance(x.shape[axis], int) else 1
        shape = g.one_of([], *[[size] + [1] * (x.rank - 1 - axis)] * 4, [1] * (x.rank + g.chance(0.3)))
        values = g.one_of(*[g.data(shape)] * 5, np.ones(shape), np.zeros(shape), g.data(shape, style=0.7))
        op = g.one_of("Add", "Mul", "Mul", "Sub", "Div")
        x = x / (abs(values) + 0.5) if op == "Div" else either_way(g, op, x, values)
    return x


@maker(0.7, since=13, is_smooth=False)
def quantization(g, x):
    dtype, axis = g.one_of(np.int8, np.uint8), g.axis(x)
    if g.chance(0.2):
        return g.DequantizeLinear(*g.DynamicQuantizeLinear(x, results=3))
    shape = [x.shape[axis]] if isinstance(x.shape[axis], int) and g.chance(0.4) else []
    scale, zero = g.constant(2.0 ** g.rng.integers(-5, 1, shape)), g.constant(g.data(shape, dtype))
    y = g.QuantizeLinear(x, scale, zero, axis=axis) if g.chance(0.7) else partner(g, x.shape, dtype, broadcasts=0)
    return g.DequantizeLinear(y, scale, zero, axis=axis) + (x if g.chance(0.5) else 0)


def condition(g, x):
    op = g.one_of("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
    return either_way(g, op, x, partner(g, x.shape, x.dtype))


@maker(2, ALL_RANKS, dtypes=NUMBERS, is_smooth=False)
def comparison(g, x):
    test = condition(g, x)
    return test if g.chance(0.3) else g.Where(test, *g.sample([x, partner(g, x.shape, x.dtype)], 2))


@maker(1.5, ALL_RANKS, dtypes=("bool",))
def logic(g, x):
    return g.one_of(
        lambda: g.Not(x),
        lambda: either_way(g, g.one_of("And", "Or", "Xor", "Equal"), x, partner(g, x.shape, bool)),
        lambda: g.Where(x, *(partner(g, x.shape, dtype) for dtype in [g.choice(NUMBERS)] * 2)),
    )()


@maker(2, ALL_RANKS, dtypes=INTEGERS)
def integer_arithmetic(g, x):
    def divisor():
        other = partner(g, x.shape, x.dtype)
        return g.one_of(g.constant(g.one_of(1, 2, 3, 7), x.dtype), other + other + 1)

    return g.one_of(
        lambda: x / divisor(),
        lambda: g.Mod(x, divisor(), fmod=g.one_of(0, 1)),
        lambda: g.op(g.one_of("Abs", "Neg", "Sign", "Relu", "BitwiseNot"), x),
        lambda: g.op(g.one_of("BitwiseAnd", "BitwiseOr", "BitwiseXor"), x, partner(g, x.shape, x.dtype)),
        lambda: g.Clip(x, g.maybe(1), 4),
        lambda: g.BitShift(x, g.randint(0, 7), direction=g.one_of("LEFT", "RIGHT")),
        lambda: g.Pow(x, 2),
    )()


@maker(1, ALL_RANKS, is_smooth=False)
def rounding(g, x):
    if g.chance(0.3):
        divisor = float(g.randint(2, 60))
        whole = g.fed(x.shape, lambda sizes, _: np.float32(divisor) * g.data(sizes, np.int8).astype(np.float32))
        return g.op(g.one_of("Floor", "Ceil"), whole / divisor) + x
    return g.one_of(
        lambda: g.op(g.one_of("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "IsNaN", "IsInf"), x),
        lambda: g.Shrink(x, bias=g.maybe(0.3), lambd=g.maybe(1.0)),
        lambda: g.Mod(x, 0.75, fmod=1),
    )()


@maker(2.5, ALL_RANKS, dtypes=ANY, is_smooth=False)
def cast(g, x):
    target = np.dtype(g.choice([*ANY[-20:], "uint16", "uint32"]))
    if x.dtype.kind == "f" and target.kind in "iu":  # Beyond the range, the result is undefined.
        x = g.Abs(x) if target.kind == "u" else x
        need(all((abs(array) < 127).all() for array in x.arrays))
    y = g.CastLike(x, g.input([1], target)) if g.chance(0.15) else g.Cast(x, to=type_code(target))
    return g.Cast(y, to=type_code(np.float32)) if g.chance(0.3) else y
