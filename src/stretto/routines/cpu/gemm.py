"""Linear layers and convolutions of every kind as a plain product with packed weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from stretto.codegen.control import either, loop, tiles
from stretto.codegen.memory import Array, Pointer, choose
from stretto.codegen.values import Index, equal
from stretto.graph import Node, Value
from stretto.graph.dims import ceil_div, round_up
from stretto.routines.cpu.blocked import Block, Blocked, Multiply
from stretto.routines.cpu.contraction import (
    Grid,
    Lookahead,
    Sums,
    pack_panels,
    panel_at,
    put_into,
    ranked_tiles,
    store_tile,
)
from stretto.routines.cpu.matrices import Matrices, matrices_of
from stretto.routines.cpu.rows import Sink, replaceable_extras
from stretto.routines.forward import Kernel
from stretto.routines.routine import Params, Recipe, register


class MatrixRoutine(Blocked):
    """A routine for any layer that ``Matrices`` can describe, with the elementwise layer before it if need be."""

    ops = ("Linear", "Conv", "ConvTranspose")
    matrices: Matrices

    @classmethod
    def covers(cls, layer: Node, only_reader: Mapping[Value, Node]) -> Iterable[Sequence[Node]]:
        yield (layer,)
        x = layer.input(0)
        if x.producer and x.producer.op == "Map" and x in only_reader and x not in layer.extras:
            yield x.producer, layer

    def describe(self) -> bool:
        """Find the sizes, if the layers are a product."""
        if matrices := matrices_of(self.layers, self.cpu.lanes):
            self.matrices, self.groups = matrices, matrices.groups
            self.rows, self.depth, self.columns = matrices.rows, matrices.depth, matrices.columns
        return matrices is not None

    def init(self, params: Params) -> None:
        self.describe()
        super().init(params)
        self.declare([*self.matrices.operands, *self.layer.extras], self.matrices.layout)
        self.overwrites = [value for value in replaceable_extras(self.layer) if value not in self.matrices.operands]

    def operations(self) -> int:
        places = self.matrices.x if self.layer.op == "ConvTranspose" else self.layer.output
        pixels = math.prod(map(self.machine.typical, places.dims)) // len(self.matrices.w)
        return 2 * self.matrices.w.size * (self.machine.typical(self.rows) if self.layer.op == "Linear" else pixels)

    def packed(self, kernel: Kernel, weights: np.ndarray, group: Index) -> Pointer:
        """The start of a group's panels."""
        panels = [pack_panels(matrix, self.tile, self.cpu) for matrix in weights]
        return kernel.constant(np.stack(panels) if len(panels) > 1 else panels[0]) + group * len(panels[0])

    def per_column(self, kernel: Kernel, numbers: np.ndarray, group: Index) -> Pointer:
        """The start of a group's numbers, after which whole vectors can be loaded."""
        padded = np.pad(numbers, [(0, 0), (0, -self.columns % self.cpu.lanes)]).astype(np.float32)
        return kernel.constant(padded) + group * padded.shape[1]


@register
class Gemm(MatrixRoutine):
    """Rows are read where they lie, or else gathered a block at a time. A panel is taken ``depth`` terms at a
    time, while the next such part is prefetched."""

    name = "gemm"

    def params_recipe(self) -> Recipe | None:
        if not self.describe():
            return None
        rows, is_large = self.machine.typical(self.rows), 4 * self.depth * self.columns > self.cpu.l2 // 2
        # Small weights stay in cache while few rows pass. Large ones should be fetched once, for many rows.
        height = self.cpu.l2 // (4 * min(self.depth, 1024)) if is_large else min(48, rows // self.machine.threads)
        if not self.matrices.in_place:
            height = min(height, self.cpu.l2 // (4 * self.depth))
        return {
            "tile": ranked_tiles(self.cpu, rows, self.depth, self.columns, foldable=True),
            "height": self.heights(height),
            "depth": self.depths(512),
        }

    def depths(self, best: int) -> list[int]:
        """Parts that divide the depth evenly, near a guess."""
        parts = [n for n in range(64, self.depth, 8) if self.depth % n == 0] + [self.depth]
        return list(dict.fromkeys(min(parts, key=lambda n: abs(math.log(n / wish))) for wish in (best, 128, 1024)))

    def cycles(self) -> float:
        rows = self.groups * self.machine.typical(self.rows)
        gathering = 0 if self.matrices.in_place else 1.5 * ceil_div(self.depth, self.cpu.lanes) + 20
        return super().cycles() + rows * gathering

    def prepare(self, kernel: Kernel, block: Block, number: Index) -> Multiply:
        sink = Sink.of(kernel, self.layer, self.matrices.layout)
        return self.multiplier(kernel, block, self._left(kernel, block, number), sink)

    def multiplier(self, kernel: Kernel, block: Block, left: Array, sink: Sink) -> Multiply:
        weights = self.packed(kernel, self.matrices.weights(), block.group)
        bias = self.per_column(kernel, self.matrices.bias(), block.group)
        lanes, part = self.cpu.lanes, self.params["depth"]
        pitch = round_up(self.tile.width(self.cpu), lanes)
        partial = Array(kernel.scratch(self.height * pitch), (pitch, 1)) if part < self.depth else None
        is_resident = 4 * self.depth * self.columns <= self.cpu.l1

        def multiply(column: Index, width: int) -> None:
            panel = panel_at(weights + column * self.depth, self.tile, width)
            size = part * round_up(width, lanes // self.tile.fold)
            for k in loop(0, self.depth, part):
                ahead = Lookahead(panel.at(k + part), size, part * self.height // self.tile.rows)
                for row, height in tiles(block.count, self.tile.heights(self.rows)):
                    starts = [bias + column] * height
                    if partial:
                        starts = [choose(equal(k, 0), bias + column, partial.at(row + r)) for r in range(height)]
                    sums = Sums(height, width, lambda r, v: (starts[r] + v * lanes).load(), self.tile.fold)
                    terms = left.starting_at(row, k), panel.starting_at(k), part
                    sums.add_products(*terms, ahead=None if is_resident else ahead)
                    result = sums.result()
                    for is_last in either(equal(k + part, self.depth)):
                        if is_last:
                            self.finish(kernel, sink, result, block, row, column, width)
                        elif partial:
                            store_tile(result, put_into(partial.starting_at(row)), pitch)

        return multiply

    def finish(
        self, kernel: Kernel, sink: Sink, sums: Grid, block: Block, row: Index, column: Index, width: int
    ) -> None:
        put = self.matrices.put_at(kernel, sink, block.group, block.first + row, column)
        store_tile(sums, put, width, self.matrices.instructions)

    def _left(self, kernel: Kernel, block: Block, number: Index) -> Array:
        if self.matrices.in_place:
            left = self.matrices.left(kernel)
            return Array(left.at(block.group, block.first), left.strides[1:])
        pitch = odd_pitch(self.depth)
        gathered, gather = Array(kernel.scratch(self.height * pitch), (pitch, 1)), self.matrices.gatherer(kernel)
        with kernel.once_per(number):
            for row in loop(block.count):
                gather(block.group, block.first + row, gathered.at(row))
        return gathered


def odd_pitch(count: int) -> int:
    """Room for that many floats in an odd number of cache lines, so that rows fall into different sets."""
    return (ceil_div(count, 16) | 1) * 16
