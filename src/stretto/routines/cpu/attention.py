"""Attention, a few queries at a time, so that their scores never leave the first-level cache."""

from __future__ import annotations

import math

from stretto.codegen.control import blocks, loop, tiles, when
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Array, Pointer, stack
from stretto.codegen.values import Index, Val, constant, fma, maximum, minimum, where
from stretto.graph import View
from stretto.graph.dims import ceil_div, product, round_up
from stretto.routines.cpu.contraction import Sums, Tile, put_into, ranked_tiles, store_tile
from stretto.routines.cpu.functions import is_nan
from stretto.routines.cpu.normalization import exponentiate
from stretto.routines.cpu.rows import copy_row, unravel
from stretto.routines.cpu.strided import copy_turned
from stretto.routines.cpu.sweep import Sweep
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Recipe, Routine, register

QUERIES_PER_TASK = 64


@register
class Attention(Routine):
    """A thread packs a head's keys and values once. ``scores`` and ``values`` are the tiles of the two products."""

    name = "attention"
    ops = ("FusedAttention",)

    def params_recipe(self) -> Recipe | None:
        q, k, v = self.layer.attrs["views"]
        if not all(isinstance(view.shape[3], int) for view in (q, k, v)) or self.layer.output.dtype != "float32":
            return None
        queries, keys = self.machine.typical(q.shape[2]), self.machine.typical(k.shape[2])
        return {
            "scores": ranked_tiles(self.cpu, queries, q.shape[3], keys, count=3),
            "values": ranked_tiles(self.cpu, queries, keys, v.shape[3], count=2),
        }

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare(self.layer.reads, FIRST)
        (self.images, self.heads, self.queries, self.depth), _, v = (view.shape for view in self.layer.attrs["views"])
        self.keys, self.width = v[2:]
        self.tiles = Tile.parse(params["scores"]), Tile.parse(params["values"])

    def operations(self) -> int:
        return 2 * self.machine.typical(self.images * self.heads * self.queries * self.keys * (self.depth + self.width))

    def compile(self, forward: Forward) -> None:
        group = math.lcm(*(tile.rows for tile in self.tiles))
        band = round_up(QUERIES_PER_TASK, group)
        extents = (self.images, self.heads, ceil_div(self.queries, band))
        with forward.kernel(self.name, product(extents)) as kernel:
            image, head, part = unravel(kernel.task, kernel.sizes(extents))
            operands = self._operands(kernel)
            q, k, v, y, *mask = (Array(a.at(image, head), a.strides[2:]) for a in operands)
            panel_width, keys = self.tiles[0].width(self.cpu), kernel.size(self.keys)
            turned = kernel.scratch(round_up(self.keys, panel_width) * self.depth)
            value_pitch = round_up(self.width, self.cpu.lanes)
            values = Array(kernel.scratch(self.keys * value_pitch), (value_pitch, 1))
            with kernel.once_per(image * kernel.size(self.heads) + head):
                for key, count in blocks(keys, panel_width):
                    panel = Array(turned + key * self.depth, (panel_width, 1))
                    copy_turned(panel, Array(k.at(key), k.strides[::-1]), self.depth, count)
                for key in loop(keys):
                    copy_row(v.at(key), values.at(key), self.width)
            score_pitch = round_up(self.keys, panel_width) + self.cpu.lanes
            scores = Array(kernel.scratch(group * score_pitch), (kernel.size(score_pitch), 1))
            shares, stop = stack(group), minimum((part + 1) * band, kernel.size(self.queries))
            for first in loop(part * band, stop, group):
                count = minimum(stop - first, group)
                self._score(q.starting_at(first), turned, scores, count, keys)
                for row in loop(count):
                    # A head's rows lie far apart, where the processor would not think of fetching the next head's.
                    for array, size in zip(operands, (self.depth, self.depth, self.width)):
                        for column in range(0, size, LINE // 4):
                            array.at(image, head + 1, first + row, column).prefetch()
                    shares[row] = self._soften(
                        Array(scores.at(row), [1]), [m.starting_at(first + row) for m in mask], keys
                    )
                self._mix(scores, values, shares, y.starting_at(first), count, keys)

    def _operands(self, kernel: Kernel) -> list[Array]:
        """The queries, keys, values, result and any mask, each by image, head, row and column."""
        reads, y = kernel.forward.reads, self.layer.output
        arrays = [
            kernel.read(value, View(view.shape, view.strides, view.offset + reads[value].view.offset))
            for value, view in zip(self.layer.reads, self.layer.attrs["views"])
        ]
        result = kernel.forward.writes[y].view
        arrays.append(kernel.write(y, result.transpose((0, 2, 1, 3)) if self.layer.attrs["heads_last"] else result))
        if mask := self.layer.optional(3):
            arrays.append(
                kernel.read(mask, reads[mask].view.broadcast((self.images, self.heads, self.queries, self.keys)))
            )
        return arrays

    def _score(self, queries: Array, turned: Pointer, scores: Array, count: Index, keys: Index) -> None:
        tile, width = self.tiles[0], self.tiles[0].width(self.cpu)
        # Columns beyond the last key hold leftovers, which nothing reads.
        panels = blocks(keys, width) if isinstance(keys, int) else ((key, width) for key in loop(0, keys, width))
        for key, used in panels:
            assert isinstance(used, int)
            for row, height in tiles(count, tile.heights(self.queries)):
                sums = Sums(height, used)
                sums.add_products(queries.starting_at(row), Array(turned + key * self.depth, (width, 1)), self.depth)
                store_tile(sums.result(), put_into(scores.starting_at(row, key)), width)

    def _soften(self, scores: Array, mask: list[Array], keys: Index) -> Val:
        """Turn a row of scores into Softmax's numerators, and return the factor that completes them."""
        sweep, scale = Sweep(keys), self.layer.attrs["scale"]
        scaled = (lambda score, shift: fma(score, scale, shift)) if mask else (lambda score: score * scale)
        rows = [Array(array.data, array.strides[1:]) for array in mask]
        peak = sweep.total(scaled, scores, *rows, combine=maximum, neutral=-math.inf, keep=scores)
        total = exponentiate(sweep, scores, scores, peak)
        if not self.layer.attrs["zero_masked_rows"]:
            return 1.0 / total
        with when(is_nan(total), likely=False):
            sweep.write(scores, lambda: constant(0, lanes=self.cpu.lanes))
        return where(is_nan(total), 1.0, 1.0 / total)

    def _mix(self, weights: Array, values: Array, shares: Pointer, result: Array, count: Index, keys: Index) -> None:
        tile = self.tiles[1]
        for column, used in blocks(self.width, tile.width(self.cpu)):
            assert isinstance(used, int)
            for row, height in tiles(count, tile.heights(self.queries)):
                sums = Sums(height, used)
                sums.add_products(weights.starting_at(row), values.starting_at(0, column), keys)
                scaled = [[total * shares[row + r] for total in line] for r, line in enumerate(sums.result())]
                store_tile(scaled, put_into(result.starting_at(row, column)), used)
