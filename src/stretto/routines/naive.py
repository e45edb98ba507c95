"""The routine of last resort: an operator's NumPy reference."""

from __future__ import annotations

from typing import Any

from stretto import ops
from stretto.routines.forward import Forward
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Routine


class Naive(Routine):
    level = "naive"
    runs_in_python = True

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare([value for value in self.layer.reads if value.constant is None], FIRST)

    def estimate(self) -> float:
        return 20e-6 + 20 * (super().estimate() or 0)

    def compile(self, forward: Forward) -> None:
        layer, reads, symbols = self.layer, list(self.reads), forward.symbols

        def evaluate(task: int, context: Any) -> None:
            sizes = dict(zip(symbols, context.sizes))
            results = ops.evaluate(layer, {value: context[value] for value in reads}, sizes)
            for value, array in zip(layer.outputs, results):
                context[value] = array

        forward.add(layer.op, evaluate)
