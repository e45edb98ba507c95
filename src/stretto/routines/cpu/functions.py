"""Each elementwise operator as an expression. It serves alone, in a fused chain, and in an epilogue."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from stretto.codegen.math import clamp, erf, exp, expm1, log, log1p, sigmoid, tanh
from stretto.codegen.values import Val, constant, fma, intrinsic, maximum, minimum, where
from stretto.graph import Formula, Term

NATIVE_TYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")


def is_nan(x: Val) -> Val:
    return x.differs(x)


def larger(a: Val, b: Val) -> Val:
    """NaN if either is."""
    return where(is_nan(a), a, maximum(a, b))


def smaller(a: Val, b: Val) -> Val:
    return where(is_nan(a), a, minimum(a, b))


def hard_sigmoid(x: Val, alpha: float, beta: float) -> Val:
    return clamp(fma(x, alpha, beta), 0.0, 1.0)


def gelu(x: Val, approximate: str) -> Val:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        step = tanh(x * fma(x * x, 0.044715 * scale, scale))
    else:
        step = erf(x * math.sqrt(0.5))
    return x * fma(step, 0.5, 0.5)


def softplus(x: Val) -> Val:
    return maximum(0.0, x) + log1p(exp(-abs(x)))


ANY_TYPE: dict[str, Callable[..., Val]] = {
    "Identity": lambda x: x,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": abs,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, constant(-1, x.dtype), x)),
    "Sum": lambda *xs: reduce(operator.add, xs),
    "Max": lambda *xs: reduce(larger, xs),
    "Min": lambda *xs: reduce(smaller, xs),
    "Relu": lambda x: maximum(0, x),
    "Clip": clamp,
    "Where": where,
    "Equal": Val.equals,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
}
CHEAP: dict[str, Callable[..., Val]] = {
    "Div": operator.truediv,
    "Reciprocal": lambda x: 1.0 / x,
    "Mean": lambda *xs: reduce(operator.add, xs) / float(len(xs)),
    "Sqrt": partial(intrinsic, "sqrt"),
    "Floor": partial(intrinsic, "floor"),
    "Ceil": partial(intrinsic, "ceil"),
    "Round": partial(intrinsic, "roundeven"),
    "IsNaN": is_nan,
    "LeakyRelu": lambda x, alpha: where(x < 0.0, x * alpha, x),
    "PRelu": lambda x, slope: where(x < 0.0, x * slope, x),
    "ThresholdedRelu": lambda x, alpha: where(x > alpha, x, 0.0),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "Softsign": lambda x: x / (1.0 + abs(x)),
}
COSTLY: dict[str, Callable[..., Val]] = {
    "Exp": exp,
    "Log": log,
    "Erf": erf,
    "Tanh": tanh,
    "Sigmoid": sigmoid,
    "Gelu": gelu,
    "Softplus": softplus,
    "Swish": lambda x, alpha: x * sigmoid(x * alpha),
    "Mish": lambda x: x * tanh(softplus(x)),
    "Elu": lambda x, alpha: where(x < 0.0, expm1(x) * alpha, x),
    "Celu": lambda x, alpha: where(x < 0.0, expm1(x / alpha) * alpha, x),
    "Selu": lambda x, alpha, gamma: where(x < 0.0, expm1(x) * alpha, x) * gamma,
    # These call the system's maths library, lane by lane.
    "Pow": partial(intrinsic, "pow"),
    "Sin": partial(intrinsic, "sin"),
    "Cos": partial(intrinsic, "cos"),
}
FUNCTIONS = ANY_TYPE | CHEAP | COSTLY


def is_native(formula: Formula | None) -> bool:
    def has_expression(term: Term) -> bool:
        is_real = formula is not None and all(formula.terms[arg].dtype == "float32" for arg in term.args)
        return term.op in ("Operand", "Literal", "Cast", *ANY_TYPE) or (is_real and term.op in FUNCTIONS)

    return formula is None or all(term.dtype in NATIVE_TYPES and has_expression(term) for term in formula.terms)


def instruction_count(formula: Formula | None) -> int:
    """Roughly how many instructions it takes for one vector."""
    return sum(20 if op in COSTLY else 2 for op in formula.ops) if formula else 0


def evaluate(formula: Formula, operands: Sequence[Val]) -> Val:
    lanes = max((operand.lanes for operand in operands), default=1)

    def apply(term: Term, args: list[Val]) -> Val:
        if term.op == "Literal":
            return constant(term.attr("value"), term.dtype, lanes)
        return args[0].to(term.dtype) if term.op == "Cast" else FUNCTIONS[term.op](*args, **dict(term.attrs))

    return formula.evaluate(operands, apply)
