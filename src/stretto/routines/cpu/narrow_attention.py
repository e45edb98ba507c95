"""Attention whose two products are in int16. Each head has scales from its own values, such that no sum overflows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from stretto.codegen import dots
from stretto.codegen.control import blocks, loop, vectors
from stretto.codegen.memory import Array, Pointer, Variable, choose, stack
from stretto.codegen.values import Index, Val, constant, fma, intrinsic, maximum, minimum
from stretto.graph import Value
from stretto.graph.dims import ceil_div, round_up
from stretto.routines.cpu.attention import FEW_QUERIES, Attention, Head, Packed
from stretto.routines.cpu.narrow import LEAST_SCALE, ROUNDER, joined, larger_size
from stretto.routines.cpu.precisions import NORM, ROUNDING
from stretto.routines.forward import Kernel
from stretto.routines.routine import Noise, Recipe, register

PEAK = 32_000
WEIGHTS_NORM = 2 * PEAK  # Beside columns of values whose norm is PEAK.


@register
class NarrowAttention(Attention):
    level, narrow_type = "faster", "int16"
    spare_registers = 2

    def params_recipe(self) -> Recipe | None:
        q, _, *v = (view.shape for view in self.layer.attrs["views"])
        pays = dots.is_faster_than_floats(dots.INT16, self.cpu) and (not isinstance(q[2], int) or q[2] > FEW_QUERIES)
        return super().params_recipe() if v and pays else None

    def converts(self, value: Value) -> bool:
        return value not in self.layer.inputs[3:]

    def noises(self) -> Sequence[Noise]:
        terms = self.machine.typical(self.keys) + 8 * self.depth
        return [Noise(self.layer, ROUNDING * math.sqrt(terms) / PEAK, "attention", is_calibrated=False)]

    def cycles(self) -> float:
        return 0.7 * super().cycles()

    def estimate(self) -> None:
        return None

    def shares_packing(self) -> bool:
        return False

    def room(self, kernel: Kernel, head: Head, group: int) -> Packed:
        lanes, words = self.cpu.lanes, ceil_div(self.depth, 2)
        pitch, row = round_up(self.width, lanes), round_up(words, lanes)
        self._key_words, queries = (Array(kernel.scratch(n * row), (row, 1)) for n in (self.keys, self.queries))
        self._factor, self._value_scales = kernel.scratch(1), kernel.scratch(pitch)
        self._zeros = kernel.scratch(pitch)
        length = round_up(self.keys, 2 * lanes) // 2 + lanes
        self._weight_words = Array(kernel.scratch(group * length), (kernel.size(length), 1))
        self._shares = stack(group)
        turned = kernel.scratch(round_up(self.keys, self.tiles[0].width(self.cpu)) * words)
        values = Array(kernel.scratch(ceil_div(self.keys, 2) * pitch, "int32"), (pitch, 1))
        return Packed(queries, turned, values, dots.INT16, words)

    def arrange(self, kernel: Kernel, head: Head, packed: Packed) -> None:
        assert head.v and packed.values
        queries, keys = kernel.sizes((self.queries, self.keys))
        factor = self._round_rows(head.q, queries, packed.queries) * self._round_rows(head.k, keys, self._key_words)
        self._factor[0] = factor
        self.turn(self._key_words, packed, keys)
        for column, count in vectors(self.width):
            squares = Variable(constant(0, lanes=self.cpu.lanes))
            for key in loop(keys):
                x = head.v.at(key, column).load(count=count)
                squares.value = fma(x, x, squares.value)
            scale = maximum(LEAST_SCALE, intrinsic("sqrt", squares.value) * (1 / PEAK))
            (self._value_scales + column).store(scale)
            (self._zeros + column).store(constant(0, lanes=self.cpu.lanes))
            inverse = 1.0 / scale
            for key in loop(0, keys, 2):
                pair = head.v.at(key, column), choose(key + 1 < keys, head.v.at(key + 1, column), self._zeros + column)
                low, high = (fma(row.load(count=count), inverse, ROUNDER).bits_as("int32") for row in pair)
                packed.values.at(key // 2, column).store((low & 0xFFFF) | (high << 16))

    def _round_rows(self, matrix: Array, rows: Index, target: Array) -> Val:
        """Round all rows with one scale, and return it. Each lane's largest sum of squares bounds the norms."""
        largest = Variable(constant(0, lanes=self.cpu.lanes))
        for row in loop(rows):
            squares = Variable(constant(0, lanes=self.cpu.lanes))
            for at, count in vectors(self.depth, unroll=8):
                x = matrix.at(row, at).load(count=count)
                squares.value = fma(x, x, squares.value)
            largest.value = larger_size(abs(squares.value), largest.value)
        bound = maximum(largest.value.reduce(maximum) * PEAK**-2, largest.value.reduce(operator.add) * NORM**-2)
        scale = maximum(LEAST_SCALE, intrinsic("sqrt", bound))
        inverse = 1.0 / scale
        for row in loop(rows):
            self._round(matrix.at(row), self.depth, inverse, target.at(row))
        return scale

    def _round(self, source: Pointer, length: Index, factor: Val, target: Pointer) -> None:
        lanes = self.cpu.lanes
        for first, count in blocks(length, 2 * lanes):
            parts = [(source + first + k).load(count=maximum(count - k, 0)) for k in (0, lanes)]
            words = joined([fma(part, factor, ROUNDER).bits_as("int32") for part in parts])
            (target.as_type("int32") + first // 2).store(words)

    def as_score(self, total: Val) -> Val:
        return total.to("float32") * self._factor[0]

    def as_operand(
        self, weights: Array, shares: Pointer, count: Index, keys: Index
    ) -> tuple[Array, Index, Callable[[Index, Index, Val], Val]]:
        for row in loop(count):
            # No weight exceeds 1, so their squares add up to no more than they do.
            factor = minimum(float(PEAK), intrinsic("sqrt", shares[row]) * WEIGHTS_NORM)
            self._round(weights.at(row), keys, factor, self._weight_words.at(row))
            self._shares[row] = shares[row] / factor

        def finish(row: Index, column: Index, total: Val) -> Val:
            return total.to("float32") * (self._value_scales + column).load() * self._shares[row]

        return self._weight_words, ceil_div(keys, 2), finish
