"""Tiles for an instruction that multiplies two rows of bytes by two columns, which does the work of two dot products.

Their weights are packed as for a folded tile: a register holds two words of each of two columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stretto.codegen import neon
from stretto.codegen.cpu import Cpu
from stretto.codegen.dots import Arithmetic, multiplies_squares
from stretto.codegen.memory import Array
from stretto.codegen.values import Index, Val
from stretto.graph.dims import ceil_div
from stretto.routines.cpu.contraction import Grid, Sums, Tile, best_tiles

LOW_HALVES, HIGH_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)


def square_tiles(cpu: Cpu, rows: int, depth: int, columns: int, spare: int = 0) -> list[str]:
    """Beside the sums, registers hold a row of weights, each pair of rows, and two rows on their way there."""
    if not multiplies_squares(cpu) or rows < 2 or depth % 2:
        return []
    shapes = []
    for vectors in range(2, min(2 * ceil_div(columns, cpu.lanes), 8) + 1, 2):
        pairs = min((cpu.registers - vectors - 2 - spare) // (vectors + 1), 6)
        shapes += [Tile(min(2 * count, rows), vectors, fold=2, square=True) for count in (pairs, pairs - 1)]
    return best_tiles([*dict.fromkeys(shapes)], cpu, rows, depth, columns, count=2)


class SquareSums(Sums):
    """A register holds the sums of two rows and two columns. An odd last row is taken twice."""

    def __init__(self, height: int, columns: int, tile: Tile, arithmetic: Arithmetic) -> None:
        super().__init__(ceil_div(height, 2), columns, tile, arithmetic)
        self._height, self._pairs = height, [(r, min(r + 1, height - 1)) for r in range(0, height, 2)]

    def start(self, initial: Callable[[int, int], Val] | None) -> None:
        for (upper, lower), row in zip(self._pairs, self.registers) if initial else ():
            for v, register in enumerate(row):
                assert initial
                halves = HIGH_HALVES if v % 2 else LOW_HALVES
                register.value = initial(upper, v // 2).shuffle(halves, initial(lower, v // 2))

    def result(self) -> Grid:
        sums = [[total.value for total in row] for row in self.registers]
        return [
            [a.shuffle(halves, b) for a, b in zip(row[::2], [*row[1::2], row[-1]])]
            for row in sums
            for halves in (LOW_HALVES, HIGH_HALVES)
        ][: self._height]

    def _unrolling(self, depth: Index) -> Sequence[int]:
        return [2]

    def _step(self, sums: Grid, left: Array, right: Array, terms: int, columns: Index | None) -> None:
        weights = self._weights(right, 0, columns)
        for pair, row in zip(self._pairs, sums):
            upper, lower = (left.at(r).as_type("int32").load(2) for r in pair)
            both = upper.shuffle(range(4), lower)
            row[:] = [neon.multiply_square(both, w, total) for w, total in zip(weights, row)]
