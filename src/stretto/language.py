"""The kernel language, for writing the stages of a ``Routine``.

A kernel's Python code runs once and emits machine code. Whatever is a Python number is compiled in; a ``Val`` exists at
run time. The functions here take both, so one source serves fixed and open sizes.
"""

from stretto.codegen.control import blocks, either, finish, grid, loop, repeat_while, tiles, vectors, when
from stretto.codegen.math import cos, erf, exp, expm1, log, log1p, sigmoid, sin, tanh
from stretto.codegen.memory import Array, Pointer, Variable, stack
from stretto.codegen.values import Val, as_value, constant, fma, intrinsic, maximum, minimum, transpose, where
from stretto.graph.dims import ceil_div, product, round_up
from stretto.routines.forward import Kernel

__all__ = [
    "Array",
    "Kernel",
    "Pointer",
    "Val",
    "Variable",
    "as_value",
    "blocks",
    "ceil_div",
    "constant",
    "cos",
    "either",
    "erf",
    "exp",
    "expm1",
    "finish",
    "fma",
    "grid",
    "log",
    "log1p",
    "loop",
    "maximum",
    "minimum",
    "product",
    "repeat_while",
    "round_up",
    "sigmoid",
    "sin",
    "sqrt",
    "stack",
    "tanh",
    "tiles",
    "transpose",
    "vectors",
    "when",
    "where",
]


def sqrt(x: Val) -> Val:
    return intrinsic("sqrt", x)
