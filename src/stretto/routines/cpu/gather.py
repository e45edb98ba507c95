"""Gather with indices that arrive at run time, as in embeddings."""

from __future__ import annotations

import numpy as np

from stretto.codegen.control import finish, loop, when
from stretto.codegen.values import minimum, where
from stretto.graph.dims import ceil_div, product
from stretto.routines.cpu.functions import NATIVE_TYPES
from stretto.routines.cpu.rows import copy_row, is_inside, unravel
from stretto.routines.cpu.strided import TASK_ELEMENTS
from stretto.routines.forward import Forward
from stretto.routines.layout import FIRST, byte_count
from stretto.routines.routine import Params, Recipe, Routine, register


@register
class Gather(Routine):
    name = "gather"
    ops = ("Gather",)

    def params_recipe(self) -> Recipe | None:
        return {} if np.dtype(self.layer.output.dtype).name in NATIVE_TYPES else None

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare(self.layer.reads, FIRST)

    def weight_bytes(self) -> int:
        return self.machine.typical(byte_count(self.layer.output))

    def compile(self, forward: Forward) -> None:
        table, indices = self.layer.reads
        axis = self.layer.attrs.get("axis", 0) % len(table.dims)
        outer, choices, width = product(table.dims[:axis]), table.dims[axis], product(table.dims[axis + 1 :])
        rows, band = outer * product(indices.dims), max(1, TASK_ELEMENTS // self.machine.typical(width))
        failure = f"Gather {self.layer.name!r}: an index in {indices.name!r} is out of range for a size of {choices}"
        with forward.kernel(self.name, ceil_div(rows, band), failure) as kernel:
            source, wanted = kernel.read(table).data, kernel.read(indices).data
            result, (size, length) = kernel.write(self.layer.output).data, kernel.sizes((choices, width))
            for row in loop(kernel.task * band, minimum((kernel.task + 1) * band, kernel.size(rows))):
                before, number = unravel(row, kernel.sizes((outer, product(indices.dims))))
                index = wanted[number].to("int64")
                index = where(index < 0, index + size, index)
                with when(~is_inside([index], [size]), likely=False):
                    finish(1)
                copy_row(source + (before * size + index) * length, result + row * length, length)
