"""Operators that compute each element from the elements at the same place, after broadcasting."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from stretto.graph import Node, Value
from stretto.ops.evaluation import evaluate
from stretto.ops.registry import OPERATORS, Array, Reference, TypeRule, first_type, fixed_type, operator
from stretto.ops.schemas import numpy_type
from stretto.ops.strings import cast_text
from stretto.ops.unifier import broadcast_shape, keeps_rank, of_rank, rank_of, same_shape


def _like_output(node: Node) -> list[Any]:
    """The first operand of unknown rank is taken not to be broadcast. A constant may well be, so it tells nothing."""
    if len(node.reads) == 1:
        return [node.output.shape]
    rank = rank_of(node.output, *(value for value in node.reads if value.constant is None and value.shape))
    operands = node.reads[:1] if node.op in ("Clip", "PRelu") else node.reads
    first = next((value for value in operands if value.shape is None), None)
    return [of_rank(rank) if value is first else None for value in operands]


def elementwise(op: str, dtype: TypeRule = first_type, **traits: Any) -> Callable[[Reference], Reference]:
    return operator(op, broadcast_shape, dtype=dtype, backward=_like_output, in_place=range(sys.maxsize), **traits)


def _positional(function: Callable[..., Array]) -> Callable[..., Array]:
    """A ufunc without its own keywords, which are not attributes."""
    return lambda *arrays: function(*arrays)


_UFUNCS: dict[str, Any] = {
    "Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt,
    "Ceil": np.ceil, "Floor": np.floor, "Round": np.rint,
    "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p,
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "BitwiseNot": np.invert,
}  # fmt: skip
_PREDICATES: dict[str, Any] = {
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "IsNaN": np.isnan,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not,
}  # fmt: skip

for _op, _ufunc in (_UFUNCS | _PREDICATES).items():
    elementwise(_op, fixed_type(bool) if _op in _PREDICATES else first_type)(_positional(_ufunc))

elementwise("Identity", moves=True)(lambda x: x)
elementwise("Min")(lambda *arrays: reduce(np.minimum, arrays))
elementwise("Max")(lambda *arrays: reduce(np.maximum, arrays))
elementwise("Sum")(lambda *arrays: reduce(np.add, arrays))
elementwise("Mean")(lambda *arrays: reduce(np.add, arrays) / len(arrays))
elementwise("Where", lambda node, types: types[1])(_positional(np.where))
elementwise("Mod")(lambda a, b, *, fmod: np.fmod(a, b) if fmod else np.mod(a, b))
elementwise("BitShift")(lambda a, b, *, direction: a << b if direction == "LEFT" else a >> b)

elementwise("Relu")(lambda x: np.maximum(x, 0))
elementwise("LeakyRelu")(lambda x, *, alpha: np.where(x < 0, alpha * x, x))
elementwise("PRelu")(lambda x, slope: np.where(x < 0, slope * x, x))
elementwise("ThresholdedRelu")(lambda x, *, alpha: np.where(x > alpha, x, 0))
elementwise("Elu")(lambda x, *, alpha: np.where(x < 0, alpha * np.expm1(x), x))
elementwise("Celu")(lambda x, *, alpha: np.where(x < 0, alpha * np.expm1(x / alpha), x))
elementwise("Selu")(lambda x, *, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(x), x))
elementwise("Sigmoid")(lambda x: 1 / (1 + np.exp(-x)))
elementwise("Swish")(lambda x, *, alpha: x / (1 + np.exp(-alpha * x)))
elementwise("HardSigmoid")(lambda x, *, alpha, beta: np.clip(alpha * x + beta, 0, 1))
elementwise("HardSwish")(lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
elementwise("Softplus")(lambda x: np.logaddexp(x, 0))
elementwise("Softsign")(lambda x: x / (1 + np.abs(x)))
elementwise("Mish")(lambda x: x * np.tanh(np.logaddexp(x, 0)))
elementwise("Shrink")(lambda x, *, bias, lambd: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)))


@elementwise("Div")
def divide(a: Array, b: Array) -> Array:
    """Integers are rounded towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


@elementwise("Pow")
def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f" or (exponent.dtype.kind in "iu" and (exponent >= 0).all()):
        return np.power(base, exponent.astype(base.dtype))
    return np.power(base.astype(np.float64), exponent)


@elementwise("Clip")
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@elementwise("Erf")
def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


@elementwise("Gelu")
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@elementwise("IsInf", fixed_type(bool))
def is_infinite(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


_PLAIN_TYPES = {np.dtype(code) for code in "?bBhHiIqQefd"} | {np.dtype(ml_dtypes.bfloat16)}


@elementwise("Cast", lambda node, types: numpy_type(node.attrs["to"]))
def cast(x: Array, *, to: int) -> Any:
    """The narrowest types have rules of their own."""
    if not (unusual := {x.dtype, numpy_type(to)} - _PLAIN_TYPES):
        return x
    return cast_text(x, numpy_type(to)) if unusual == {np.dtype(object)} else NotImplemented


@operator("CastLike", same_shape, backward=keeps_rank(), dtype=lambda node, types: types[1], moves=True)
def cast_like(x: Array, like: Array, *, node: Node) -> Array:
    attrs = {**node.attrs, "to": helper.np_dtype_to_tensor_dtype(like.dtype)}
    return evaluate(Node("Cast", [source := Value("")], [Value("")], attrs, node.name), {source: x})[0]


ELEMENTWISE = frozenset(op for (_, op), entry in OPERATORS.items() if entry.backward is _like_output)

Functions = Mapping[str, Any]
"""The elementwise operators by name, for formulas that serve both NumPy's arrays and a kernel's vectors."""
REFERENCES: Functions = {op: OPERATORS["", op].reference for op in ELEMENTWISE}
