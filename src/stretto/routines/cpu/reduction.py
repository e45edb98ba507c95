"""Reductions over axes that are neighbours in memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from stretto.codegen.memory import Array
from stretto.codegen.values import Val, intrinsic
from stretto.ops.reduction import reduced_axes
from stretto.routines.cpu.functions import larger, smaller
from stretto.routines.cpu.rows import is_float_layer
from stretto.routines.cpu.sweep import Sweep, Sweeping
from stretto.routines.forward import Forward
from stretto.routines.layout import FIRST, layouts_of
from stretto.routines.routine import Params, Recipe, register

REDUCTIONS: dict[str, Callable[[Sweep, Array], Val]] = {
    "ReduceSum": lambda sweep, x: sweep.total(operator.pos, x),
    "ReduceMean": lambda sweep, x: sweep.mean(operator.pos, x),
    "ReduceMax": lambda sweep, x: sweep.total(operator.pos, x, combine=larger, neutral=-math.inf),
    "ReduceMin": lambda sweep, x: sweep.total(operator.pos, x, combine=smaller, neutral=math.inf),
    "ReduceProd": lambda sweep, x: sweep.total(operator.pos, x, combine=operator.mul, neutral=1.0),
    "ReduceL1": lambda sweep, x: sweep.total(abs, x),
    "ReduceL2": lambda sweep, x: intrinsic("sqrt", sweep.total(lambda v: v * v, x)),
    "ReduceSumSquare": lambda sweep, x: sweep.total(lambda v: v * v, x),
}


@register
class Reduction(Sweeping):
    name = "reduce"
    ops = tuple(REDUCTIONS)

    def params_recipe(self) -> Recipe | None:
        x = self.layer.input(0)
        if not is_float_layer(self.layer):
            return None
        self.axes = reduced_axes(self.layer, len(x.dims)) or ()
        # Without its reduced axes, a result has no channels-last form unless only the channels are left.
        is_pooled = {*self.axes} >= {*range(2, len(x.dims))} or self.layer.attrs["keepdims"]
        layouts = [layout for layout in layouts_of(x) if self.can_sweep(layout) and (layout == FIRST or is_pooled)]
        return {"layout": layouts} if layouts and self.axes else None

    def init(self, params: Params) -> None:
        super().init(params)
        self.axes = reduced_axes(self.layer, len(self.layer.input(0).dims)) or ()
        self.declare([self.layer.input(0)], params["layout"])

    def compile(self, forward: Forward) -> None:
        x, y = self.layer.input(0), self.layer.output
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.dims))
        written = forward.writes[y].view
        target = written if self.layer.attrs["keepdims"] else written.reshape(kept)
        with self.sweeps(forward) as (kernel, sweeps):
            for sweep, locate in sweeps:
                total = REDUCTIONS[self.layer.op](sweep, locate(kernel.read, x, forward.reads[x].view))
                locate(kernel.write, y, target).at(0).store(total, sweep.neighbours)
