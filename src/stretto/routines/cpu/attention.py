"""Attention, a few queries at a time, so that their scores never leave the first-level cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stretto.codegen.control import blocks, either, loop, repeat_while, tiles, vectors, when
from stretto.codegen.cpu import LINE
from stretto.codegen.dots import FLOAT32, Arithmetic
from stretto.codegen.function import current
from stretto.codegen.memory import Array, Pointer, Variable, stack
from stretto.codegen.values import Index, Val, as_value, constant, first_lanes, fma, maximum, minimum, where
from stretto.graph import Value, View
from stretto.graph.dims import ceil_div, product, round_up
from stretto.routines.cpu import functions
from stretto.routines.cpu.contraction import Sums, Tile, lane_totals, put_into, ranked_tiles, store_tile
from stretto.routines.cpu.normalization import exponentiate
from stretto.routines.cpu.rows import copy_row, unravel
from stretto.routines.cpu.strided import copy_turned
from stretto.routines.cpu.sweep import Sweep
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import FIRST
from stretto.routines.routine import Params, Recipe, Routine, register

QUERIES_PER_TASK = 64
FEW_QUERIES = 3  # For up to this many, packing keys and values takes longer than it saves.
KEYS_AHEAD = 32
# A key whose mask lies below HIDDEN has a weight of exactly zero beside any other, if the squares of all of the
# head's numbers sum to less than TAME: no score then reaches the gap between two such masks.
HIDDEN, TAME = -1e30, 1e18


class Head(NamedTuple):
    """One head's matrices. Without values, the result is the weights."""

    q: Array
    k: Array
    v: Array | None
    y: Array
    masks: list[Array]


class Packed(NamedTuple):
    """A head's operands as the two products read them. A query or a key takes ``words`` words."""

    queries: Array
    turned: Pointer
    values: Array | None
    arithmetic: Arithmetic
    words: int


@register
class Attention(Routine):
    """A thread packs a head's keys and values once. ``scores`` and ``values`` are the tiles of the two products."""

    name = "attention"
    ops = ("FusedAttention",)
    spare_registers = 0

    def params_recipe(self) -> Recipe | None:
        q, k, *v = (view.shape for view in self.layer.attrs["views"])
        if not all(isinstance(shape[3], int) for shape in (q, k, *v)) or self.layer.output.dtype != "float32":
            return None
        queries, keys = self.machine.typical(q[2]), self.machine.typical(k[2])
        queries = queries if isinstance(q[2], int) else max(queries, 12)  # Few queries need no tiles.
        recipe: Recipe = {"scores": ranked_tiles(self.cpu, queries, q[3], keys, 3, spare=self.spare_registers)}
        return (
            recipe | {"values": ranked_tiles(self.cpu, queries, keys, v[0][3], 2, spare=self.spare_registers)}
            if v
            else recipe
        )

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare(self.layer.reads, FIRST)
        (self.images, self.heads, self.queries, self.depth), k, *v = (view.shape for view in self.layer.attrs["views"])
        self.keys, self.width, self.sharers = k[2], v[0][3] if v else 0, self.heads // k[1]
        self.tiles = [Tile.parse(params[name]) for name in ("scores", "values") if name in params]
        self.scoring = self.layer.attrs["scoring"]

    def converts(self, value: Value) -> bool:
        return value is self.layer.output

    def operations(self) -> int:
        return 2 * self.machine.typical(self.images * self.heads * self.queries * self.keys * (self.depth + self.width))

    def compile(self, forward: Forward) -> None:
        group = math.lcm(*(tile.rows for tile in self.tiles))
        band = round_up(QUERIES_PER_TASK, group)
        extents = (self.images, self.heads, ceil_div(self.queries, band))
        with forward.kernel(self.name, product(extents)) as kernel:
            image, number, part = unravel(kernel.task, kernel.sizes(extents))
            head, following = (self._head(kernel, image, number + step) for step in (0, 1))
            queries, keys = kernel.sizes((self.queries, self.keys))
            pitch = round_up(self.keys, self.tiles[0].width(self.cpu)) + self.cpu.lanes
            scores, shares = Array(kernel.scratch(group * pitch), (kernel.size(pitch), 1)), stack(group)
            for is_few in either(queries <= FEW_QUERIES):
                if is_few:
                    for row in loop(queries):
                        self._score_in_place(head, row, scores.data, keys)
                        shares[0] = self._soften(scores.data, head, row, keys)
                        self._mix(scores, head.v, FLOAT32, shares, head.y.starting_at(row), 1, keys, [1])
                    continue
                packed = self.room(kernel, head, group)
                is_tame = self._pack(kernel, head, packed, image * kernel.size(self.heads) + number)
                stop = minimum((part + 1) * band, queries)
                for first in loop(part * band, stop, group):
                    count = minimum(stop - first, group)
                    seen = keys if is_tame is None else self._visible_keys(head, first, count, keys, is_tame)
                    self._score(packed, first, scores, count, seen)
                    for row in loop(count):
                        # A head's rows lie far apart, where the processor would not think of fetching the next head's.
                        for array, size in zip(following[:3], (self.depth, self.depth, self.width)):
                            _prefetch(array, first + row, size)
                        shares[row] = self._soften(scores.at(row), head, first + row, seen)
                    heights = self.tiles[-1].heights(self.queries)
                    y = head.y.starting_at(first)
                    self._mix(scores, packed.values, packed.arithmetic, shares, y, count, seen, heights)

    def _head(self, kernel: Kernel, image: Index, number: Index) -> Head:
        reads, y, shared = kernel.forward.reads, self.layer.output, number // kernel.size(self.sharers)

        def matrix(array: Array, head: Index) -> Array:
            return Array(array.at(image, head), array.strides[2:])

        q, k, *v = (
            matrix(kernel.read(value, View(view.shape, view.strides, view.offset + reads[value].view.offset)), head)
            for value, view, head in zip(self.layer.reads, self.layer.attrs["views"], (number, shared, shared))
        )
        result = kernel.forward.writes[y].view
        result = result.transpose((0, 2, 1, 3)) if self.layer.attrs["heads_last"] else result
        shape = (self.images, self.heads, self.queries, self.keys)
        masks = [matrix(kernel.read(m, reads[m].view.broadcast(shape)), number) for m in self.layer.inputs[3:] if m]
        return Head(q, k, v[0] if v else None, matrix(kernel.write(y, result), number), masks)

    def room(self, kernel: Kernel, head: Head, group: int) -> Packed:
        """For the keys in panels and the values in dense rows, when ``group`` queries are taken at a time."""
        width, pitch = self.tiles[0].width(self.cpu), round_up(self.width, self.cpu.lanes)
        turned, values = kernel.scratch(round_up(self.keys, width) * self.depth), kernel.scratch(self.keys * pitch)
        return Packed(head.q, turned, head.v and Array(values, (pitch, 1)), FLOAT32, self.depth)

    def arrange(self, kernel: Kernel, head: Head, packed: Packed) -> None:
        self.turn(head.k, packed, keys := kernel.size(self.keys))
        if head.v and packed.values:
            for key in loop(keys):
                copy_row(head.v.at(key), packed.values.at(key), self.width)

    def turn(self, rows: Array, packed: Packed, keys: Index) -> None:
        width = self.tiles[0].width(self.cpu)
        for key, count in blocks(keys, width):
            panel = Array(packed.turned + key * packed.words, (width, 1))
            copy_turned(panel, Array(rows.at(key), rows.strides[::-1]), packed.words, count)

    def shares_packing(self) -> bool:
        """Whether heads that have the same keys and values can use one packing of them."""
        return not self._skips_keys()

    def as_score(self, total: Val) -> Val:
        return total

    def as_operand(
        self, weights: Array, shares: Pointer, count: Index, keys: Index
    ) -> tuple[Array, Index, Callable[[Index, Index, Val], Val]]:
        """The second product's left matrix and its words in a row, and what makes a result of a row's sums."""
        return weights, keys, lambda row, column, total: total * shares[row]

    def _pack(self, kernel: Kernel, head: Head, packed: Packed, number: Index) -> Val | None:
        """Returns whether hidden keys may be skipped, if ever."""
        squares, (queries, keys) = kernel.scratch(1), kernel.sizes((self.queries, self.keys))
        with kernel.once_per(number // kernel.size(self.sharers) if self.shares_packing() else number):
            self.arrange(kernel, head, packed)
            if self._skips_keys() and head.v:
                parts = (head.q, queries, self.depth), (head.k, keys, self.depth), (head.v, keys, self.width)
                squares[0] = sum(_sum_of_squares(*part) for part in parts)
        return squares[0] < TAME if self._skips_keys() else None

    def _skips_keys(self) -> bool:
        """A short sequence of a fixed length gains more from having that length compiled in."""
        is_masked = self.scoring and set(self.scoring.ops) <= {"Add", "Where"} and len(self.layer.inputs) > 3
        is_long = not isinstance(self.keys, int) or self.keys > 4 * QUERIES_PER_TASK
        return bool(is_masked and is_long and self.width and abs(self.layer.attrs["scale"]) <= 1000)

    def _visible_keys(self, head: Head, first: Index, count: Index, keys: Index, is_tame: Val) -> Val:
        """How many keys come before those that the masks hide from all of these queries."""
        lanes, most = self.cpu.lanes, Variable(0)
        varies = any(not isinstance(mask.strides[0], int) or mask.strides[0] for mask in head.masks)
        for row in loop(first, first + count) if varies else [0]:
            start = Variable(round_up(keys, lanes) - lanes)

            def is_hidden() -> Val:
                key = maximum(start.value, 0)
                masks = [
                    mask.at(row, key).load_every(mask.strides[1], minimum(keys - key, lanes)) for mask in head.masks
                ]
                bias = functions.evaluate(self.scoring, [constant(0, lanes=lanes), *masks])
                return (start.value >= 0) & (~(bias < HIDDEN) & first_lanes(keys - key, lanes)).lane_bits().equals(0)

            with repeat_while(is_hidden):
                start.value -= lanes
            most.value = maximum(most.value, where(start.value < 0, as_value(keys), start.value + lanes))
        return where(is_tame, minimum(most.value, keys), keys)

    def _score(self, packed: Packed, first: Index, scores: Array, count: Index, keys: Index) -> None:
        tile, width, lanes = self.tiles[0], self.tiles[0].width(self.cpu), self.cpu.lanes
        # Columns beyond the last key hold leftovers, which nothing reads.
        widths = sorted({width, min(width, 2 * lanes), lanes}, reverse=True)
        for key, used in blocks(keys, width) if isinstance(keys, int) else tiles(round_up(keys, lanes), widths):
            assert isinstance(used, int)
            panel = Array(packed.turned + key // width * (width * packed.words) + key % width, (width, 1))
            for row, height in tiles(count, tile.heights(self.queries)):
                sums = Sums(height, used, None, packed.arithmetic)
                sums.add_products(packed.queries.starting_at(first + row), panel, packed.words)
                totals = [[*map(self.as_score, line)] for line in sums.result()]
                store_tile(totals, put_into(scores.starting_at(row, key)), width)

    def _score_in_place(self, head: Head, row: Index, scores: Pointer, keys: Index) -> None:
        """One query's scores, from keys that are read once, while the values are fetched."""
        lanes = self.cpu.lanes
        for first in loop(0, keys, lanes):
            products = Array(stack(lanes * lanes), (lanes, 1))
            for lane in loop(minimum(keys - first, lanes)):
                key, total = first + lane, Variable(constant(0, lanes=lanes))
                _prefetch(head.k, key + KEYS_AHEAD, self.depth)
                _prefetch(head.v, key, self.width)
                for at, count in vectors(self.depth, unroll=8):
                    q, k = head.q.at(row, at).load(count=count), head.k.at(key, at).load(count=count)
                    total.value = fma(q, k, total.value)
                products.at(lane).store(total.value)
            (scores + first).store(lane_totals([products.at(lane).load() for lane in range(lanes)]))

    def _soften(self, row_of_scores: Pointer, head: Head, row: Index, keys: Index) -> Val:
        """Turn a row of scores into Softmax's numerators, and return the factor that completes them."""

        def logit(score: Val, *masks: Val) -> Val:
            scaled = score if (scale := self.layer.attrs["scale"]) == 1 else score * scale
            return functions.evaluate(self.scoring, [scaled, *masks]) if self.scoring else scaled

        sweep, scores = Sweep(keys), Array(row_of_scores, [1])
        masks = [Array(mask.at(row), mask.strides[1:]) for mask in head.masks]
        peak = sweep.total(logit, scores, *masks, combine=maximum, neutral=-math.inf, keep=scores)
        total = exponentiate(sweep, scores, scores, peak)
        if not self.layer.attrs["zero_masked_rows"]:
            return 1.0 / total
        with when(functions.is_nan(total), likely=False):
            sweep.write(scores, lambda: constant(0, lanes=self.cpu.lanes))
        return where(functions.is_nan(total), 1.0, 1.0 / total)

    def _mix(
        self,
        weights: Array,
        v: Array | None,
        arithmetic: Arithmetic,
        shares: Pointer,
        y: Array,
        count: Index,
        keys: Index,
        heights: Sequence[int],
    ) -> None:
        if v is None:
            for row in loop(count):
                share = shares[row]
                Sweep(keys).write(Array(y.at(row), [1]), lambda weight: weight * share, Array(weights.at(row), [1]))
            return
        as_operand = self.as_operand if arithmetic is not FLOAT32 else partial(Attention.as_operand, self)
        left, words, finish = as_operand(weights, shares, count, keys)
        for column, used in blocks(self.width, self.tiles[1].width(self.cpu)):
            assert isinstance(used, int)
            for row, height in tiles(count, heights):
                sums = Sums(height, used, None, arithmetic)
                sums.add_products(left.starting_at(row), v.starting_at(0, column), words, used)
                scaled = [
                    [finish(row + r, column + n * self.cpu.lanes, total) for n, total in enumerate(line)]
                    for r, line in enumerate(sums.result())
                ]
                store_tile(scaled, put_into(y.starting_at(row, column)), used)


def _prefetch(matrix: Array | None, row: Index, size: int) -> None:
    if matrix:
        for column in range(0, size, LINE // np.dtype(matrix.data.stored).itemsize):
            matrix.at(row, column).prefetch()


def _sum_of_squares(matrix: Array, rows: Index, columns: int) -> Val:
    zero = constant(0, lanes=current().cpu.lanes)
    total = Variable(zero)
    for row in loop(rows):
        own = Variable(zero)
        for at, count in vectors(columns, unroll=8):
            x = matrix.at(row, at).load(count=count)
            own.value = fma(x, x, own.value)
        total.value += own.value
    return total.value.reduce(operator.add)
