"""The paired inner product (Winograd, 1968), for processors whose adders run beside their multipliers.

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) − x₀x₁ − w₀w₁

The last two terms are summed once for each row and each column. Adding x to w is only accurate if they are of one
magnitude. So the weights are balanced beforehand, by term and by column, and each row of activations is scaled by a
power of two from its own norm. A row whose norm float32 cannot hold, as with an infinity or a NaN, is multiplied
plainly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stretto.codegen.control import loop, vectors, when
from stretto.codegen.cpu import Cpu
from stretto.codegen.memory import Array, Pointer, Variable
from stretto.codegen.values import Index, Val, constant, fma, maximum, where
from stretto.graph.dims import ceil_div
from stretto.routines.cpu.contraction import (
    Grid,
    Sums,
    Tile,
    best_tiles,
    is_paired,
    pairing_period,
    put_into,
    store_tile,
)
from stretto.routines.cpu.lookahead import Lookahead
from stretto.routines.cpu.product import Blocking, Finish, Panel, Product
from stretto.routines.forward import Kernel

TAME_SQUARES = 1e-30, 1e36
SCALE, CROSS, IS_WILD = range(3)  # What is noted of each row.


class Balanced(NamedTuple):
    """The original weights are ``by_term[k] · weights[k, n] · by_column[n]``."""

    weights: np.ndarray
    by_term: np.ndarray
    by_column: np.ndarray


def balance(weights: np.ndarray) -> Balanced:
    """Every term gets the same largest weight, and every column a mean square of one."""

    def divide(axis: int, sizes: np.ndarray) -> np.ndarray:
        np.divide(balanced, np.expand_dims(np.where(sizes == 0, 1, sizes), axis), out=balanced)
        return sizes

    balanced = np.array(weights, np.float32)
    by_column = divide(1, np.maximum(balanced.max(1), -balanced.min(1)))
    # Mixed signs keep Σx₀x₁ small even when all activations are positive.
    signs = np.where(np.random.default_rng(0).random(balanced.shape[1]) < 0.5, np.float32(-1), np.float32(1))
    by_term = divide(2, signs * np.maximum(balanced.max(2), -balanced.min(2)))
    by_column = by_column * divide(1, np.sqrt(np.einsum("mkn,mkn->mn", balanced, balanced) / balanced.shape[1]))
    return Balanced(balanced, by_term, by_column)


def suits_pairing(weights: np.ndarray) -> bool:
    """Rounding errors of all terms reach every sum. That is as in a plain product only if weights are seldom zero."""
    sample = weights.reshape(len(weights), -1)[:: max(1, len(weights) // 61)]
    return bool(np.count_nonzero(sample) >= 0.6 * sample.size and np.isfinite([weights.max(), weights.min()]).all())


def paired_tiles(cpu: Cpu, rows: int, depth: int, columns: int, count: int = 3) -> list[str]:
    """Registers hold two rows of weights, two broadcasts and two sums of them, beside the tile."""
    if cpu.multiplies_by_lane:  # Pairing would need broadcasts, and adds on the multipliers' own pipes.
        return []
    shapes = []
    for width in range(2, min(ceil_div(columns, cpu.lanes), 4) + 1):
        tallest = min((cpu.registers - 2 * width - 4) // width, rows)
        shapes += [
            Tile(height, width, paired=True)
            for height in range(tallest - 3, tallest + 1)
            if height * width >= min(15, cpu.registers // 2)
        ]
    return best_tiles(shapes, cpu, rows, depth, columns, count) if shapes and depth % 2 == 0 else []


class PairedProduct(Product):
    rewrites_rows = True

    def __init__(self, kernel: Kernel, weights: np.ndarray, bias: np.ndarray | None, blocking: Blocking) -> None:
        weights, by_term, by_column = balance(weights)
        super().__init__(kernel, weights, bias, blocking, by_column)
        self.by_term = self.table(by_term)
        self.period = pairing_period(self.arithmetic)
        self.cross = self.table(-np.einsum("mkn,mkn->mn", weights[:, :: self.period], weights[:, 1 :: self.period]))
        self.notes = Array(kernel.scratch(self.matrices * blocking.height * 3), (blocking.height * 3, 3, 1))
        self.has_wild_rows, self.plain_sums = kernel.scratch(1, "bool"), self.scratch_rows(self.pitch)

    def begin_block(self) -> None:
        self.has_wild_rows[0] = False

    def take_row(self, matrix: Index, row: Index, source: Pointer, left: Array) -> None:
        lanes, target, notes = self.cpu.lanes, left.at(row), self.notes.at(matrix, row)
        zero, neighbours = constant(0, lanes=lanes), [lane ^ 1 for lane in range(lanes)]
        squares, crosses = [Variable(zero), Variable(zero)], [Variable(zero), Variable(zero)]
        for chain, (k, count) in enumerate(vectors(self.depth, unroll=4)):
            x = (source + k).load(count=count) * self.by_term.at(matrix, k).load()
            (target + k).store(x)
            squares[chain % 2].value = fma(x, x, squares[chain % 2].value)
            crosses[chain % 2].value = fma(x, x.shuffle(neighbours), crosses[chain % 2].value)
        square, cross = (a.value + b.value for a, b in (squares, crosses))
        cross *= constant([lane % self.period == 0 for lane in range(lanes)], "float32")
        square, cross = square.reduce(operator.add), cross.reduce(operator.add)
        half_exponent = (((square * (1 / self.depth)).bits_as("int32") >> 23) - 126) >> 1
        size, inverse = (Variable(((127 + e) << 23).bits_as("float32")) for e in (half_exponent, -half_exponent))
        notes[IS_WILD] = 0
        with when(~((square > TAME_SQUARES[0]) & (square < TAME_SQUARES[1])), likely=False):
            largest = Variable(zero)
            for k, _ in vectors(self.depth):
                largest.value = maximum(abs((target + k).load()), largest.value)
            is_wild = square.differs(0.0) | largest.value.reduce(maximum).differs(0.0)
            notes[IS_WILD] = size.value = is_wild.to("float32")  # A row of zeros gives exactly zero.
            inverse.value = 1.0
            self.has_wild_rows[0] = self.has_wild_rows[0] | is_wild
        notes[SCALE], notes[CROSS] = size.value, cross * inverse.value * inverse.value
        for k, _ in vectors(self.depth, unroll=4):
            (target + k).store((target + k).load() * inverse.value)

    def multiply(
        self, left: Array, count: Index, panel: Panel, finish: Finish, ahead: Sequence[Lookahead] = ()
    ) -> None:
        with when(self.has_wild_rows[0], likely=False):
            for row in loop(count):
                with when(self.notes.at(panel.matrix, row)[IS_WILD].differs(0.0)):
                    sums = Sums(1, panel.width)
                    sums.add_products(left.starting_at(row), self.panel(panel), self.depth)
                    store_tile(sums.result(), put_into(self.plain_sums.starting_at(row)), self.pitch)
        super().multiply(left, count, panel, finish, ahead)

    def start(self, panel: Panel, row: Index) -> Callable[[int, int], Val]:
        lanes, notes = self.cpu.lanes, self.notes.starting_at(panel.matrix, row)
        crosses = [self.cross.at(panel.matrix, panel.column + n).load() for n in range(0, panel.width, lanes)]
        zero = constant(0, lanes=lanes)
        return lambda r, v: crosses[v] - notes.at(0, r)[CROSS] if is_paired(r, self.arithmetic) else zero

    def complete(self, sums: Sums, panel: Panel, row: Index) -> Grid:
        lanes, notes = self.cpu.lanes, self.notes.starting_at(panel.matrix, row)
        with when(self.has_wild_rows[0], likely=False):
            plain, paired = self.plain_sums.starting_at(row), sums.result()
            sums.start(
                lambda r, v: where(notes.at(0, r)[IS_WILD].differs(0.0), plain.at(r, v * lanes).load(), paired[r][v])
            )
        return self.scaled(
            [[total * notes.at(0, r)[SCALE] for total in line] for r, line in enumerate(sums.result())], panel
        )
