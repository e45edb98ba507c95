"""Control flow, which calls the compiled programs of its bodies."""

from __future__ import annotations

from typing import Any

from stretto.errors import InputError
from stretto.ops.bodies import is_known
from stretto.ops.control import FLOWS, flow_of
from stretto.ops.fallback import CAPTURES
from stretto.ops.registry import describe
from stretto.routines.forward import Forward
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Routine, register

COMPILED = "compiled"  # The attribute in which the compiler leaves a layer's compiled bodies, by role.


@register
class Control(Routine):
    name = "control"
    ops = tuple(op for _, op in FLOWS)
    runs_in_python = True

    def init(self, params: Params) -> None:
        super().init(params)
        own = len(self.layer.reads) - len(self.layer.attrs[CAPTURES])
        captured = [value for value in self.layer.reads[own:] if not is_known(value)]
        self.declare([value for value in self.layer.reads[:own] if value.constant is None] + captured, FIRST)

    def compile(self, forward: Forward) -> None:
        layer, run, self._bodies = self.layer, flow_of(self.layer).run, self.layer.attrs[COMPILED]
        bodies, symbols, repeats = self._bodies, forward.symbols, layer.op in ("Loop", "Scan")
        operands = [
            (value, None) if value in self.reads else (None, value and value.constant) for value in layer.inputs
        ]

        def control(task: int, context: Any) -> None:
            arrays = [constant if value is None else context[value] for value, constant in operands]
            places, sizes = [*map(context.place, layer.outputs)], context.sizes

            def call(role: str, inputs: list[Any]) -> list[Any]:
                return bodies[role].run(inputs, None if repeats else places, sizes)

            try:
                results = run(layer, arrays, call, dict(zip(symbols, sizes)))
            except ValueError as error:
                raise InputError(f"{describe(layer)}: {error}") from error
            for value, place, result in zip(layer.outputs, places, results):
                if repeats:  # Without an iteration, the results are the inputs.
                    context[value] = result
                elif place is None or result is not place:
                    context.keep(value, result)

        forward.add(layer.op, control)

    def reset(self) -> None:
        for body in self._bodies.values():
            body.reset()
