"""Convolution of an image with few channels, read channels first as applications supply it."""

from __future__ import annotations

import numpy as np

from stretto.codegen.control import blocks, grid, loop, tiles, when
from stretto.codegen.memory import Array
from stretto.codegen.values import constant, where
from stretto.graph.dims import maximum, product, round_up
from stretto.routines.cpu import functions
from stretto.routines.cpu.contraction import Sums, Tile, pack_panels, panel_at, ranked_tiles, store_tile
from stretto.routines.cpu.lines import Line, Source, WindowRoutine, is_image
from stretto.routines.cpu.rows import Sink, copy_row, is_float_layer, is_inside
from stretto.routines.forward import Kernel
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Recipe, register

MOST_CHANNELS = 8


@register
class Stem(WindowRoutine):
    """The input lines under one line of output are padded in scratch; a tile's rows are neighbouring windows."""

    name = "stem"
    ops = ("Conv",)
    input_layout = FIRST

    def params_recipe(self) -> Recipe | None:
        layer = self.layer
        if not (is_float_layer(layer) and is_image(layer.output) and layer.attrs["group"] == 1):
            return None
        w, width = np.asarray(layer.input(1).constant), self.machine.typical(layer.output.dims[3])
        return {"tile": ranked_tiles(self.cpu, width, w[0].size, len(w), spare=2)} if w.shape[1] <= MOST_CHANNELS else None

    def init(self, params: Params) -> None:
        super().init(params)
        self.tile = Tile.parse(params["tile"])
        self.w = np.asarray(self.layer.input(1).constant)

    def operations(self) -> int:
        return 2 * self.w[0].size * self.machine.typical(product(self.layer.output.dims))

    def work_per_line(self) -> float:
        return self.tile.count(self.cpu, self.machine.typical(self.layer.output.dims[3]), len(self.w)) * self.w[0].size

    def compute(self, kernel: Kernel, source: Source, sink: Sink, line: Line) -> None:
        (columns, channels, down, across), lanes, shape = self.w.shape, self.cpu.lanes, self.window
        outputs, (height, width) = self.layer.output.dims[3], self.layer.input(0).dims[2:]
        reach = maximum((outputs - 1) * shape.strides[1] + shape.extents[1], shape.pads_begin[1] + width)
        pitch = kernel.size(round_up(reach, lanes))
        padded = kernel.scratch(channels * down * round_up(reach, lanes))
        (top, _), pad_left = self.lines_read(kernel, line.y), kernel.size(shape.pads_begin[1])
        zero = constant(0, lanes=lanes)
        for number, (channel, tap) in grid((channels, down)):
            y, target = top + tap * shape.dilations[0], padded + number * pitch
            is_real = is_inside([y], [kernel.size(height)])
            for x in loop(0, pad_left, lanes):
                (target + x).store(zero)
            for x in loop(where(is_real, (pad_left + kernel.size(width)) // lanes * lanes, 0), pitch, lanes):
                (target + x).store(zero)
            with when(is_real):
                copy_row(source(line.image, y).at(0, channel), target + pad_left, kernel.size(width))

        weights = kernel.constant(pack_panels(self.w.reshape(columns, -1).T, self.tile, self.cpu))
        bias = np.zeros(round_up(columns, lanes), np.float32)
        bias[:columns] = given.constant if (given := self.layer.optional(2)) else 0
        biases, instructions = kernel.constant(bias), functions.instruction_count(self.layer.epilogue)
        for column, count in blocks(columns, self.tile.width(self.cpu)):
            assert isinstance(count, int)
            panel = panel_at(weights + column * self.w[0].size, self.tile, count)
            for x, rows in tiles(kernel.size(outputs), self.tile.heights(outputs)):
                sums = Sums(rows, count)
                sums.start(lambda _, v: (biases + column + v * lanes).load())
                for number in loop(channels * down):
                    windows = Array(padded + number * pitch, (shape.strides[1], shape.dilations[1]))
                    sums.add_products(windows.starting_at(x), panel.starting_at(number * across), across, ahead=line.ahead)
                store_tile(sums.result(), sink.at(self.first_pixel(kernel, line) + x, column), count, instructions)
