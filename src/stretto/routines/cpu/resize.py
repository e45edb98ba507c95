"""Nearest, bilinear and bicubic resizing of images, and spreading of channels over cells of pixels."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from stretto.codegen.control import loop, vectors
from stretto.codegen.math import clamp
from stretto.codegen.values import Index, Val, as_value, constant, fma, intrinsic, where
from stretto.graph.dims import ceil_div, is_nonnegative
from stretto.ops.resize import coordinate, cubic, is_spatial, scales
from stretto.routines.cpu import functions
from stretto.routines.cpu.lines import Band, LineRoutine, is_image
from stretto.routines.cpu.rows import is_inside
from stretto.routines.forward import Kernel
from stretto.routines.routine import Recipe, register

STEPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
    "floor": ("floor", 0.0),
    "ceil": ("ceil", 0.0),
}


class Resampling(LineRoutine):
    def params_recipe(self) -> Recipe | None:
        y = self.layer.output
        return {} if y.dtype == "float32" and is_image(y) and functions.is_native(self.layer.epilogue) else None


@register
class Resize(Resampling):
    name = "resize"
    ops = ("Resize",)

    def params_recipe(self) -> Recipe | None:
        return super().params_recipe() if is_spatial(self.layer) and not self.layer.attrs["antialias"] else None

    def compute(self, kernel: Kernel, band: Band) -> None:
        for y in band.lines():
            ys, down = self._neighbours(kernel, 2, y)
            lines = [*map(band.source, ys)]
            for x in loop(kernel.size(self.layer.output.dims[3])):
                xs, across = self._neighbours(kernel, 3, x)
                put, corners = band.put_at(y, x, 0), [[pixels.at(at) for at in xs] for pixels in lines]
                for channel, count in vectors(band.channels, unroll=2):
                    values = [_blend([(pixel + channel).load(count=count) for pixel in row], across) for row in corners]
                    put(0, channel, _blend(values, down), count)

    def lines_read(self, kernel: Kernel, y: Index) -> tuple[Index, Index]:
        ys, _ = self._neighbours(kernel, 2, y)
        return ys[0], ys[-1] + 1

    def reach(self, lines: int) -> int | None:
        old, new = self.layer.input(0).dims[2], self.layer.output.dims[2]
        margin = 4 if self.layer.attrs["mode"] == "cubic" else 2
        return lines + margin if is_nonnegative(new - old) and ((scales(self.layer) or ())[2] or 1) >= 1 else None

    def _neighbours(self, kernel: Kernel, axis: int, index: Index) -> tuple[list[Val], list[Val]]:
        """The input positions that an output position reads, and their weights."""
        attrs, size = self.layer.attrs, kernel.size(self.layer.input(0).dims[axis])
        old, new, at = (as_value(n).to("float32") for n in (size, kernel.size(self.layer.output.dims[axis]), index))
        factor = (scales(self.layer) or ())[axis]
        scale = new / old if factor is None else constant(factor)
        at = where(
            scale.equals(1.0), at, coordinate(attrs["coordinate_transformation_mode"], at, scale, old, new, where)
        )
        rounding, shift = ROUNDINGS[attrs["nearest_mode"] if attrs["mode"] == "nearest" else "floor"]
        first = intrinsic(rounding, at + shift)
        share, steps = at - first, STEPS[attrs["mode"]]
        places, weights = [first.to("int64") + step for step in steps], [1.0 - share, share]
        if attrs["mode"] == "cubic":
            weights = [cubic(abs(share - float(step)), attrs["cubic_coeff_a"], where) for step in steps]
        if attrs["mode"] == "cubic" and attrs["exclude_outside"]:
            weights = [where(is_inside([place], [size]), weight, 0.0) for place, weight in zip(places, weights)]
            total = reduce(operator.add, weights)
            weights = [weight / total for weight in weights]
        return [clamp(place, 0, size - 1) for place in places], weights


def _blend(values: list[Val], weights: list[Val]) -> Val:
    total = values[0] * weights[0] if len(values) > 1 else values[0]
    for value, weight in zip(values[1:], weights[1:]):
        total = fma(value, weight, total)
    return total


@register
class Spread(Resampling):
    name = "spread"
    ops = ("Spread",)

    def lines_read(self, kernel: Kernel, y: Index) -> tuple[Index, Index]:
        line = y // self.layer.attrs["factor"][0]
        return line, line + 1

    def reach(self, lines: int) -> int:
        return ceil_div(lines, self.layer.attrs["factor"][0]) + 1

    def compute(self, kernel: Kernel, band: Band) -> None:
        (down, across), (row_classes, column_classes) = self.layer.attrs["factor"], self.layer.attrs["classes"]
        for y in band.lines():
            row_class = kernel.constant(np.array(row_classes, np.int64))[y % down]
            cells = band.source(y // down).starting_at(0, row_class * (max(column_classes) + 1) * band.channels)
            for cell in loop(kernel.size(self.layer.input(0).dims[3])):
                for channel, count in vectors(band.channels):
                    put, pixel = band.put_at(y, cell * across, channel), cells.at(cell, channel)
                    values = [
                        (pixel + kind * band.channels).load(count=count) for kind in range(max(column_classes) + 1)
                    ]
                    for x, kind in enumerate(column_classes):
                        put(x, 0, values[kind], count)
