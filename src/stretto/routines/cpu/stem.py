"""Convolution of an image with few channels, read channels first as applications supply it."""

from __future__ import annotations

import numpy as np

from stretto.codegen.control import blocks, grid, loop, tiles, when
from stretto.codegen.memory import Array, Pointer, Variable, stack
from stretto.codegen.values import Index, constant, where
from stretto.graph.dims import maximum, product, round_up
from stretto.routines.cpu import functions
from stretto.routines.cpu.contraction import Sums, Tile, pack_panels, panel_at, ranked_tiles, store_tile
from stretto.routines.cpu.lines import Band, WindowRoutine, is_image
from stretto.routines.cpu.rows import bias_of, copy_row, is_float_layer, is_inside
from stretto.routines.forward import Kernel
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Recipe, register

MOST_CHANNELS = 8


@register
class Stem(WindowRoutine):
    """Input lines are padded in scratch, and a tile's rows are neighbouring windows."""

    name = "stem"
    ops = ("Conv",)
    input_layout = FIRST
    best_band = 4

    def params_recipe(self) -> Recipe | None:
        layer = self.layer
        if not (is_float_layer(layer) and is_image(layer.output) and layer.attrs["group"] == 1):
            return None
        w, width = np.asarray(layer.input(1).constant), self.machine.typical(layer.output.dims[3])
        return (
            {"tile": ranked_tiles(self.cpu, width, w[0].size, len(w), spare=self.cpu.registers // 4)}
            if w.shape[1] <= MOST_CHANNELS
            else None
        )

    def init(self, params: Params) -> None:
        super().init(params)
        self.tile = Tile.parse(params["tile"])
        self.w = np.asarray(self.layer.input(1).constant)

    def operations(self) -> int:
        return 2 * self.machine.typical(product((*self.layer.input(1).dims[1:], *self.layer.output.dims)))

    def work_per_line(self) -> float:
        return self.tile.count(self.cpu, self.machine.typical(self.layer.output.dims[3]), len(self.w)) * self.w[0].size

    def compute(self, kernel: Kernel, band: Band) -> None:
        (columns, channels, down, across), lanes, shape = self.w.shape, self.cpu.lanes, self.window
        outputs, width = self.layer.output.dims[3], self.layer.input(0).dims[3]
        room = round_up(
            maximum((outputs - 1) * shape.strides[1] + shape.extents[1], shape.pads_begin[1] + width), lanes
        )
        # The last few input lines are kept with their padding, each channel after the other.
        pitch, ring = kernel.size(room), shape.extents[0]
        padded = Array(kernel.scratch(ring * channels * room), (channels * pitch, pitch))
        ready = Variable(self.lines_read(kernel, band.first)[0])
        lift = kernel.size(shape.pads_begin[0])  # Keeps the ring's index from being negative.

        weights = kernel.constant(pack_panels(self.w.transpose(2, 1, 3, 0).reshape(-1, columns), self.tile, self.cpu))
        bias = np.pad(bias_of(self.layer, columns), (0, -columns % lanes))
        biases, instructions = kernel.constant(bias), functions.instruction_count(self.layer.epilogue)
        starts = stack(down * channels, "int64")
        for y in band.lines():
            top, stop = self.lines_read(kernel, y)
            for _, (line, channel) in grid((stop - ready.value, channels)):
                line += ready.value
                self._pad(
                    kernel, band.source(line).at(0, channel), line, padded.at((line + lift) % ring, channel), pitch
                )
            ready.value = stop
            for number, (tap, channel) in grid((down, channels)):
                starts[number] = padded.at((top + tap * shape.dilations[0] + lift) % ring, channel).word()
            for column, count in blocks(columns, self.tile.width(self.cpu)):
                assert isinstance(count, int)
                panel = panel_at(weights + column * self.w[0].size, self.tile, count)
                for x, rows in tiles(kernel.size(outputs), self.tile.heights(outputs)):
                    sums = Sums(rows, count)
                    sums.start(lambda _, v: (biases + column + v * lanes).load())
                    for number in loop(down * channels):
                        windows = Array(
                            Pointer.from_word(starts[number], "float32"), (shape.strides[1], shape.dilations[1])
                        )
                        sums.add_products(
                            windows.starting_at(x), panel.starting_at(number * across), across, ahead=band.ahead
                        )
                    store_tile(sums.result(), band.put_at(y, x, column), count, instructions)

    def _pad(self, kernel: Kernel, source: Pointer, y: Index, target: Pointer, room: Index) -> None:
        (height, width), margin = kernel.sizes(self.layer.input(0).dims[2:]), kernel.size(self.window.pads_begin[1])
        is_real, lanes = is_inside([y], [height]), self.cpu.lanes
        for first, stop in ((0, margin), (where(is_real, (margin + width) // lanes * lanes, 0), room)):
            for x in loop(first, stop, lanes):
                (target + x).store(constant(0, lanes=lanes))
        with when(is_real):
            copy_row(source, target + margin, width)
