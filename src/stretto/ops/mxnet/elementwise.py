"""MXNet's elementwise operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from stretto.graph import Node
from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.mxnet.definitions import DEFINITIONS, Attributes, Partial, alike, chosen, define, nothing
from stretto.ops.registry import FUSED

_UNARY = {
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softsign": "Softsign", "erf": "Erf", "exp": "Exp",
    "log": "Log", "sqrt": "Sqrt", "abs": "Abs", "negative": "Neg", "reciprocal": "Reciprocal", "sign": "Sign",
    "floor": "Floor", "ceil": "Ceil", "sin": "Sin", "cos": "Cos",
}  # fmt: skip
# The stem of MXNet's names, and the other names of the form that takes two tensors of one shape.
_BINARY = {
    "Add": ("plus", "elemwise_add", "_add", "_grad_add"),
    "Sub": ("minus", "elemwise_sub", "_sub"),
    "Mul": ("mul", "elemwise_mul"),
    "Div": ("div", "elemwise_div"),
    "Pow": ("power",),
    "Max": ("maximum",),
    "Min": ("minimum",),
}
_TYPES = "float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"

elementwise = partial(define, in_place=(0, 1))


def _unary(op: str) -> Callable[..., Tensor]:
    return lambda g, data: g.apply(op, data)


def _binary(op: str) -> Callable[..., Tensor]:
    return lambda g, lhs, rhs: g.apply(op, lhs, rhs)


def _with_scalar(op: str, is_reversed: bool) -> Callable[..., Tensor]:
    def lower(g: Builder, data: Tensor, *, scalar: float = 1.0) -> Tensor:
        return g.apply(op, scalar, data) if is_reversed else g.apply(op, data, scalar)

    return lower


for _name, _op in _UNARY.items():
    elementwise(_name)(_unary(_op))
for _op, (_stem, *_others) in _BINARY.items():
    elementwise(f"_{_stem}", f"_{_stem.title()}", *_others, expects=alike)(_binary(_op))
    elementwise(f"broadcast_{_stem}", f"broadcast_{_op.lower()}", expects=nothing)(_binary(_op))
    elementwise(f"_{_stem}_scalar", f"_{_stem.title()}Scalar")(_with_scalar(_op, False))
    elementwise(f"_r{_stem}_scalar", f"_R{_stem.title()}Scalar")(_with_scalar(_op, True))

elementwise("square")(lambda g, data: data * data)
elementwise("rsqrt")(lambda g, data: 1 / g.Sqrt(data))
elementwise("zeros_like")(lambda g, data: g.Expand(g.constant(0, data.dtype), g.Shape(data)))
elementwise("ones_like")(lambda g, data: g.Expand(g.constant(1, data.dtype), g.Shape(data)))
elementwise("add_n", "ElementWiseSum", expects=alike)(lambda g, first, *others: reduce(g.Add, others, first))
elementwise("_copy", "identity", "MakeLoss", "make_loss", "_CrossDeviceCopy")(lambda g, data: data)


@elementwise("BlockGrad", "stop_gradient")
def block_gradient(g: Builder, data: Tensor) -> Tensor:
    result = g.Identity(data)
    g.nodes[-1].domain, g.nodes[-1].op = FUSED, "StopGradient"
    return result


@elementwise("Dropout")
def dropout(g: Builder, data: Tensor, *, mode: str = "training") -> Tensor:
    chosen("mode", mode, ["training"])
    return data


@elementwise("clip")
def clip(g: Builder, data: Tensor, *, a_min: float, a_max: float) -> Tensor:
    return g.Clip(data, a_min, a_max)


@elementwise("hard_sigmoid")
def hard_sigmoid(g: Builder, data: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return g.HardSigmoid(data, alpha=alpha, beta=beta)


def _cast_type(node: Node, types: list[Any]) -> np.dtype | None:
    return np.dtype(name) if (name := DEFINITIONS["Cast"].attributes(node)["dtype"]) in _TYPES else None


@elementwise("Cast", "cast", dtype=_cast_type)
def cast(g: Builder, data: Tensor, *, dtype: str) -> Tensor:
    return data.to(chosen("dtype", dtype, _TYPES))


@elementwise("Activation")
def activation(g: Builder, data: Tensor, *, act_type: str) -> Tensor:
    ops = {"softrelu": "Softplus"} | {name: _UNARY[name] for name in ("relu", "sigmoid", "tanh", "softsign")}
    return g.apply(ops[chosen("act_type", act_type, ops)], data)


def _slopes(a: Attributes, y: Partial, x: Partial, gamma: Partial = None) -> list[Partial]:
    """Slopes of any shape that broadcasts may be given. Otherwise there is one for each channel."""
    return [y, (x[min(1, len(x) - 1)],) if x and gamma in (None, (None,)) else None]


@elementwise("LeakyReLU", expects=_slopes)
def leaky_relu(
    g: Builder,
    data: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Tensor:
    match act_type:
        case "leaky" | "rrelu":
            return g.LeakyRelu(data, alpha=slope if act_type == "leaky" else (lower_bound + upper_bound) / 2)
        case "elu":
            return g.Elu(data, alpha=slope)
        case "selu" | "gelu":
            return g.apply(act_type.title(), data)
        case "prelu" if gamma is not None:
            is_by_channel = gamma.rank == 1 and data.rank > 2
            return g.PRelu(data, gamma.unsqueeze(*range(1, data.rank - 1)) if is_by_channel else gamma)
    raise Unsupported(f"act_type={act_type} with {'no ' if gamma is None else ''}slopes")
