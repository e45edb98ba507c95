"""Gradients of elementwise operators. Where the result tells the slope, the rule reads that and not the input, so that
the layer before can keep the operator as its epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from stretto.ops.builder import Tensor, Unsupported
from stretto.ops.registry import FUSED
from stretto.ops.variables import DEVICE_COPIES
from stretto.passes.gradients.rules import Backward, Gradients, register_gradient


def _within(b: Backward, dy: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return b.Where((x > low) & (x < high), dy, 0)


def _gelu(b: Backward, dy: Tensor, x: Tensor) -> Tensor:
    if b.attrs["approximate"] != "tanh":
        return dy * (0.5 + 0.5 * b.Erf(x * math.sqrt(0.5)) + x * b.Exp(x * x * -0.5) / math.sqrt(2 * math.pi))
    scale = math.sqrt(2 / math.pi)
    tanh = b.Tanh(scale * x * (1 + 0.044715 * x * x))
    return dy * 0.5 * (1 + tanh) * (1 + (1 - tanh) * scale * x * (1 + 3 * 0.044715 * x * x))


def _swish(b: Backward, dy: Tensor, x: Tensor) -> Tensor:
    gate = b.Sigmoid(scaled := x * b.attrs["alpha"])
    return dy * gate * (1 + scaled * (1 - gate))


def _mish(b: Backward, dy: Tensor, x: Tensor) -> Tensor:
    gate = b.Tanh(b.Softplus(x))
    return dy * (gate + x * (1 - gate * gate) * b.Sigmoid(x))


_UNARY: dict[str, Callable[[Backward, Tensor, Tensor], Tensor]] = {
    "Identity": lambda b, dy, x: dy,
    "Cast": lambda b, dy, x: dy.to(x.dtype),
    "Neg": lambda b, dy, x: -dy,
    "Abs": lambda b, dy, x: dy * b.Sign(x),
    "Reciprocal": lambda b, dy, x: -dy * b.y * b.y,
    "Sqrt": lambda b, dy, x: dy * 0.5 / b.y,
    "Exp": lambda b, dy, x: dy * b.y,
    "Expm1": lambda b, dy, x: dy * b.Exp(x),
    "Log": lambda b, dy, x: dy / x,
    "Log1p": lambda b, dy, x: dy / (1 + x),
    "Erf": lambda b, dy, x: dy * (2 / math.sqrt(math.pi)) * b.Exp(-x * x),
    "Sin": lambda b, dy, x: dy * b.Cos(x),
    "Cos": lambda b, dy, x: -dy * b.Sin(x),
    "Tan": lambda b, dy, x: dy * (1 + b.y * b.y),
    "Asin": lambda b, dy, x: dy / b.Sqrt((1 - x) * (1 + x)),
    "Acos": lambda b, dy, x: -dy / b.Sqrt((1 - x) * (1 + x)),
    "Atan": lambda b, dy, x: dy / (1 + x * x),
    "Sinh": lambda b, dy, x: dy * b.Cosh(x),
    "Cosh": lambda b, dy, x: dy * b.Sinh(x),
    "Tanh": lambda b, dy, x: dy * (1 - b.y * b.y),
    "Asinh": lambda b, dy, x: dy / b.Sqrt(x * x + 1),
    "Acosh": lambda b, dy, x: dy / b.Sqrt((x - 1) * (x + 1)),
    "Atanh": lambda b, dy, x: dy / ((1 - x) * (1 + x)),
    "Relu": lambda b, dy, x: b.Where(b.y > 0, dy, 0),
    "LeakyRelu": lambda b, dy, x: b.Where((b.y if b.attrs["alpha"] >= 0 else x) > 0, dy, dy * b.attrs["alpha"]),
    "ThresholdedRelu": lambda b, dy, x: b.Where(x > b.attrs["alpha"], dy, 0),
    "Shrink": lambda b, dy, x: b.Where(b.Abs(x) > b.attrs["lambd"], dy, 0),
    "Elu": lambda b, dy, x: b.Where(x > 0, dy, dy * b.Exp(x) * b.attrs["alpha"]),
    "Celu": lambda b, dy, x: b.Where(x > 0, dy, dy * b.Exp(x / b.attrs["alpha"])),
    "Selu": lambda b, dy, x: b.Where(x > 0, dy, dy * b.Exp(x) * b.attrs["alpha"]) * b.attrs["gamma"],
    "Sigmoid": lambda b, dy, x: dy * b.y * (1 - b.y),
    "HardSigmoid": lambda b, dy, x: _within(b, dy * b.attrs["alpha"], b.y, 0, 1),
    "HardSwish": lambda b, dy, x: b.Where(x < 3, _within(b, dy * (x / 3 + 0.5), x, -3, 3), dy),
    "Softplus": lambda b, dy, x: dy * b.Sigmoid(x),
    "Softsign": lambda b, dy, x: dy / (1 + b.Abs(x)) / (1 + b.Abs(x)),
    "Gelu": _gelu,
    "Swish": _swish,
    "Mish": _mish,
}
for _op, _rule in _UNARY.items():
    register_gradient(_op)(_rule)
register_gradient(*DEVICE_COPIES, domain=FUSED)(_UNARY["Identity"])


@register_gradient("StopGradient", domain=FUSED)
@register_gradient("Sign", "Ceil", "Floor", "Round")
def nothing(b: Backward, dy: Tensor, x: Tensor) -> Gradients:
    return [None]


@register_gradient("CastLike")
def cast_like(b: Backward, dy: Tensor, x: Tensor, like: Tensor) -> Gradients:
    return dy.to(x.dtype), None


@register_gradient("Dropout")
def dropout(b: Backward, dy: Tensor, x: Tensor, ratio: Tensor | None = None, mode: Tensor | None = None) -> Gradients:
    if mode is None or (mode.value.constant is not None and not mode.value.constant.any()):
        return dy
    if len(b.outputs) < 2:
        raise Unsupported("a training mode but no output for its mask")
    scale = b.Where(mode, 1 / (1 - ratio.to(dy.dtype)) if ratio else b.constant(2, dy.dtype), 1)
    return b.Where(b.outputs[1], dy * scale, 0)


def _broadcasting(*ops: str) -> Callable[[Callable[..., list[Tensor | None]]], None]:
    """Register a rule whose gradients have the result's shape."""

    def register(rule: Callable[..., list[Tensor | None]]) -> None:
        @register_gradient(*ops)
        def summed(b: Backward, dy: Tensor, *inputs: Tensor | None) -> Gradients:
            return [x and part and b.unbroadcast(part, x) for x, part in zip(inputs, rule(b, dy, *inputs))]

    return register


_broadcasting("Add", "Sum")(lambda b, dy, *terms: [dy] * len(terms))
_broadcasting("Mean")(lambda b, dy, *terms: [dy / len(terms)] * len(terms))
_broadcasting("Sub")(lambda b, dy, x, other: [dy, -dy])
_broadcasting("Mul")(lambda b, dy, x, factor: [dy * factor, dy * x])
_broadcasting("Div")(lambda b, dy, x, divisor: [share := dy / divisor, -share * b.y])
_broadcasting("Where")(lambda b, dy, is_first, x, other: [None, b.Where(is_first, dy, 0), b.Where(is_first, 0, dy)])
_broadcasting("PRelu")(lambda b, dy, x, slope: [b.Where(x > 0, dy, dy * slope), dy * b.Min(x, 0)])


@_broadcasting("Pow")
def power(b: Backward, dy: Tensor, base: Tensor, exponent: Tensor) -> list[Tensor | None]:
    """x⁰ does not depend on x, nor 0ⁿ on n, though the formulas give 0 · ∞ there."""
    if base.dtype.kind != "f":
        raise Unsupported("a base of whole numbers")
    n = exponent if exponent.dtype == base.dtype else exponent.to(base.dtype)
    is_square = (known := exponent.value.constant) is not None and (known == 2).all()
    slope = base * 2 if is_square else n * b.Pow(base, b.Where(b.Equal(n, 0), n, n - 1))
    return [dy * slope, (dy * b.y * b.Log(b.Where(b.Equal(base, 0), 1, base))).to(exponent.dtype)]


@_broadcasting("Min", "Max")
def extreme(b: Backward, dy: Tensor, *operands: Tensor) -> list[Tensor | None]:
    """Operands that tie share the gradient."""
    wins = [b.Equal(x, b.y).to(dy.dtype) for x in operands]
    share = dy / reduce(b.Add, wins)
    return [share * has_won for has_won in wins]


@_broadcasting("Clip")
def clip(
    b: Backward, dy: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> list[Tensor | None]:
    """An element that lies on a bound counts as clipped."""
    below_high = dy if high is None else b.Where(b.y < high, dy, 0)
    within = below_high if low is None else b.Where(b.y > low, below_high, 0)
    return [within, below_high - within, dy - below_high]
