"""How a product with packed weights is cut into tasks: blocks of rows by panels of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stretto.codegen.control import loop, only_if
from stretto.codegen.values import Index, minimum
from stretto.graph import Dim
from stretto.graph.dims import ceil_div, round_up
from stretto.routines.cpu.contraction import Tile
from stretto.routines.cpu.rows import unravel
from stretto.routines.forward import Forward, Kernel
from stretto.routines.routine import Params, Routine

TASK_CYCLES = 12_000  # Shorter tasks would spend too much on being handed out.


@dataclass(frozen=True)
class Block:
    """``count`` rows from ``first`` on, of one group's product."""

    group: Index
    first: Index
    count: Index
    column: Index
    """The first that the task computes."""


Multiply = Callable[[Index, int], None]
"""Computes one panel of a block, given its first column and its width."""


class Blocked(Routine):
    """Tasks run through the panels of one block after another, so that a thread prepares a block once. With many
    blocks the threads share out the rows, and with one block the weights.

    Subclasses set the sizes. Their parameters include ``tile`` and ``height``, the rows in a block.
    """

    pitched = True
    groups: int = 1
    rows: Dim
    depth: int
    columns: int

    def init(self, params: Params) -> None:
        super().init(params)
        self.tile = Tile.parse(params["tile"])
        tiles, most = ceil_div(self.rows, self.tile.rows), ceil_div(params["height"], self.tile.rows)
        self.blocks = (
            min(ceil_div(self.rows, params["height"]), tiles) if isinstance(tiles, int) else ceil_div(tiles, most)
        )
        self.height = self.tile.rows * (ceil_div(tiles, self.blocks) if isinstance(tiles, int) else most)

    def prepare(self, kernel: Kernel, block: Block, number: Index) -> Multiply:
        """Get a block's rows ready, under ``kernel.once_per(number)``, and say how to multiply them."""
        raise NotImplementedError

    def heights(self, best: int, least: int = 12) -> list[int]:
        """Block heights to try, around a guess. Those that cut the rows into a few equal parts are preferred."""
        rows = self.machine.typical(self.rows)
        options = []
        for wish in (best, 2 * best, best // 2, best // 4, 4 * best):
            parts = ceil_div(rows, max(wish, least))
            if parts > 1 and self.groups == 1:
                parts = round_up(parts, self.machine.threads)
            options.append(ceil_div(rows, parts))
        # A model that is tuned on few rows may be run on many.
        return list(dict.fromkeys(options if isinstance(self.rows, int) else [max(n, least) for n in options]))

    def cycles(self) -> float:
        return self.groups * self.tile.cycles(self.cpu, self.machine.typical(self.rows), self.depth, self.columns)

    def preparing_cycles(self) -> float:
        """The share of ``cycles`` that goes into ``prepare``."""
        return 0

    def compile(self, forward: Forward) -> None:
        blocks, panels = self.blocks, ceil_div(self.columns, self.tile.width(self.cpu))
        panel_cycles = self.cycles() / (self.groups * self.machine.typical(blocks) * panels)
        wanted = ceil_div(self.machine.threads, self.groups * self.machine.typical(blocks))
        # A thread that steals a task must prepare its block again.
        again = self.preparing_cycles() / (self.groups * self.machine.typical(blocks)) if wanted == 1 else 0
        parts = int(np.clip(panels * panel_cycles // max(TASK_CYCLES, 3 * again), min(wanted, panels), panels))
        if wanted > 1:
            parts = min(round_up(parts, self.machine.threads), panels)
        with forward.kernel(self.name, self.groups * blocks * parts) as kernel:
            group, index, part = unravel(kernel.task, (self.groups, kernel.size(blocks), parts))
            # Whole tiles are dealt out evenly, so that each thread gets the same share of the rows.
            tiles, rows = kernel.sizes((ceil_div(self.rows, self.tile.rows), self.rows))
            first, stop = (i * tiles // kernel.size(blocks) * self.tile.rows for i in (index, index + 1))
            block = Block(group, first, minimum(stop, rows) - first, part * panels // parts * self.tile.width(self.cpu))
            multiply = self.prepare(kernel, block, kernel.task // parts)
            for column, width in self._panels(part * panels // parts, (part + 1) * panels // parts):
                multiply(column, width)

    def _panels(self, first: Index, stop: Index) -> Iterator[tuple[Index, int]]:
        width = self.tile.width(self.cpu)
        whole, rest = divmod(self.columns, width)
        for panel in loop(first, minimum(stop, whole)) if whole else ():
            yield panel * width, width
        for _ in only_if(rest > 0 and stop > whole):
            yield whole * width, rest
