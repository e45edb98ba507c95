"""DynamicQuantizeLinear: one pass finds the range, and another rounds."""

from __future__ import annotations

from stretto.codegen.control import when
from stretto.codegen.math import clamp
from stretto.codegen.memory import Array
from stretto.codegen.values import Val, intrinsic, maximum, minimum, where
from stretto.graph import dims
from stretto.graph.dims import ceil_div, product, round_up
from stretto.routines.cpu.strided import TASK_ELEMENTS
from stretto.routines.cpu.sweep import Sweep
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import layouts_of
from stretto.routines.routine import Params, Recipe, Routine, register


@register
class DynamicQuantize(Routine):
    """Both passes deal out the same shares, so a thread finds its own in its cache."""

    name = "quantize"
    ops = ("DynamicQuantizeLinear",)

    def params_recipe(self) -> Recipe | None:
        is_usual = self.layer.input(0).dtype == "float32" and len(self.layer.outputs) == 3
        return {"layout": layouts_of(self.layer.output)} if is_usual else None

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare(self.layer.reads, params["layout"])

    def cycles(self) -> float:
        return 6 * self.machine.typical(product(self.layer.output.dims)) / self.cpu.lanes

    def compile(self, forward: Forward) -> None:
        size, most = product(self.layer.output.dims), 4 * self.machine.threads
        tasks, extremes = dims.minimum(ceil_div(size, TASK_ELEMENTS), most), forward.temporary(2 * most)

        def share(kernel: Kernel) -> tuple[Sweep, Val]:
            length = round_up(ceil_div(kernel.size(size), kernel.size(tasks)), 64)
            first = minimum(kernel.task * length, kernel.size(size))
            return Sweep(minimum(kernel.size(size) - first, length)), first

        def extreme(sweep: Sweep, array: Array, side: int) -> Val:
            return sweep.total(lambda x: x, array, combine=(minimum, maximum)[side])  # Zero is always in the range.

        with forward.kernel("range", tasks) as kernel:
            sweep, first = share(kernel)
            x, found = Array(kernel.read(self.layer.input(0)).data + first, [1]), kernel.pointer(extremes)
            for side in range(2):
                found[side * most + kernel.task] = extreme(sweep, x, side)
        with forward.kernel(self.name, tasks) as kernel:
            sweep, first = share(kernel)
            x, found = Array(kernel.read(self.layer.input(0)).data + first, [1]), kernel.pointer(extremes)
            low, high = (extreme(Sweep(kernel.size(tasks)), Array(found + side * most, [1]), side) for side in range(2))
            scale = where(high > low, (high - low) / 255.0, 1.0)
            zero = clamp(intrinsic("roundeven", -low / scale), 0.0, 255.0)
            y, *parameters = (kernel.write(value).data for value in self.layer.outputs)
            with when(kernel.task.equals(0)):
                parameters[0][0], parameters[1][0] = scale, _byte(zero)
            sweep.write(Array(y + first, [1]), lambda x: _byte(intrinsic("roundeven", x / scale) + zero), x)


def _byte(x: Val) -> Val:
    """Saturated, and 0 for NaN."""
    return minimum(maximum(x, 0.0), 255.0).to("uint8")
