"""Arithmetic on words that notices when a result does not fit."""

from __future__ import annotations

from llvmlite import ir

from stretto.codegen.function import WORD, current
from stretto.codegen.memory import Variable
from stretto.codegen.values import Operand, Val, as_value

_RESULT = ir.LiteralStructType([WORD, ir.IntType(1)])


class Watched(Val):
    """A word whose sums and products set ``overflow`` if they wrap around."""

    def __init__(self, word: Val, overflow: Variable) -> None:
        super().__init__(word.ir, "int64")
        self._overflow = overflow

    def __add__(self, other: Operand) -> Val:
        return self._apply("sadd", other, neutral=0)

    def __mul__(self, other: Operand) -> Val:
        return self._apply("smul", other, neutral=1)

    __radd__, __rmul__ = __add__, __mul__

    def _apply(self, operation: str, other: Operand, neutral: int) -> Val:
        if isinstance(other, int) and other == neutral:
            return self
        pair = current().call(f"llvm.{operation}.with.overflow.i64", _RESULT, [self.ir, as_value(other).ir])
        word, has_wrapped = (current().builder.extract_value(pair, index) for index in range(2))
        self._overflow.value |= Val(has_wrapped, "bool")
        return Watched(Val(word, "int64"), self._overflow)
