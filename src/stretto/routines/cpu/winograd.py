"""3×3 convolution by Winograd's minimal filtering.

A patch of m×m outputs takes (m + 2)² products for each pair of channels, instead of 9m². The rows of the product
are patches, and there is one product for each point of the transformed patch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from stretto.codegen.control import loop, only_if, vectors, when
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Array, Pointer, choose, stack
from stretto.codegen.values import Index, Val, equal, maximum, minimum
from stretto.graph import Node, Value
from stretto.graph.dims import ceil_div, product, round_up
from stretto.ops.windows import window
from stretto.routines.cpu.blocked import Block, Blocked, Multiply
from stretto.routines.cpu.contraction import Grid, put_into, ranked_tiles, store_tile
from stretto.routines.cpu.cook_toom import transform, transforms
from stretto.routines.cpu.paired import PairedProduct, paired_tiles, suits_pairing
from stretto.routines.cpu.product import Blocking, Panel, Product, odd_pitch
from stretto.routines.cpu.rows import Sink, bias_of, is_float_layer, is_inside, replaceable_extras, unravel
from stretto.routines.forward import Kernel
from stretto.routines.layout import LAST, byte_count
from stretto.routines.routine import BYTES_PER_SECOND, Params, Recipe, register

LEAST_CHANNELS = 8  # With fewer, the transforms cost more than they save.


class Winograd(Blocked):
    """It can take in a following 2×2 max pool, whose windows then lie within its patches."""

    level = "faster"
    ops = ("Conv", "MaxPool")
    size: int
    """The side of a patch of outputs."""

    @classmethod
    def covers(cls, layer: Node, only_reader: Mapping[Value, Node]) -> Iterable[Sequence[Node]]:
        conv = layer.input(0).producer
        if layer.op == "Conv":
            yield (layer,)
        elif cls.size % 2 == 0 and conv and conv.op == "Conv" and conv.output in only_reader and _halves(layer):
            commutes_with_pool = conv.epilogue is None or conv.epilogue.ops == ["Relu"]
            yield from [(conv, layer)] if commutes_with_pool else []

    def describe(self) -> bool:
        self.conv = conv = self.layers[0]
        if not is_float_layer(conv) or conv.attrs["group"] != 1:
            return False
        self.window, self.w = window(conv), np.asarray(conv.input(1).constant)
        if self.window.kernel != (3, 3) or {*self.window.strides, *self.window.dilations} != {1}:
            return False
        images, _, *sizes = conv.output.dims
        self.patches = (images, *(ceil_div(size, self.size) for size in sizes))
        self.rows, (self.columns, self.depth) = product(self.patches), self.w.shape[:2]
        self.side, self.points = self.size + 2, (self.size + 2) ** 2
        return self.depth >= LEAST_CHANNELS

    def params_recipe(self) -> Recipe | None:
        if not self.describe():
            return None
        rows, weight_bytes = self.machine.typical(self.rows), 4 * self.points * self.depth * self.columns
        # Weights that do not stay in cache are streamed once for each block, so blocks should then be tall.
        height = 12 if weight_bytes < self.cpu.l2 else 24 if weight_bytes < 4 * self.cpu.l2 else 64
        sizes = self.cpu, rows, self.depth, self.columns
        plain, is_wide = ranked_tiles(*sizes, foldable=True), self.columns >= 6 * self.cpu.lanes
        paired = paired_tiles(*sizes) if is_wide and self.depth >= 64 and suits_pairing(self.w) else []
        tiles = paired + plain[:1] if paired and self.cpu.has_adders else plain + paired[:1]
        return {"tile": tiles, "height": self.heights(height, least=6)}

    def init(self, params: Params) -> None:
        self.describe()
        super().init(params)
        self.declare([self.conv.input(0), *self.conv.extras], LAST)
        self.overwrites = replaceable_extras(self.conv)

    def operations(self) -> int:
        return 18 * self.depth * self.machine.typical(product(self.conv.output.dims))

    def cycles(self) -> float:
        transformed = ceil_div(self.depth, self.cpu.lanes) + ceil_div(self.columns, self.cpu.lanes)
        return self.points * (super().cycles() + 4 * transformed * self.machine.typical(self.rows))

    def estimate(self) -> float | None:
        plain = super().estimate()
        if self.size > 4 or plain is None:  # Larger patches round more, so they need a tuned plan's check.
            return None
        return plain + 4 * (self.points - 9) * self.w[..., 0, 0].size / BYTES_PER_SECOND / self.machine.threads

    def prepare(self, kernel: Kernel, block: Block, number: Index) -> Multiply:
        def by_point(width: int) -> Array:
            pitch = round_up(width, self.cpu.lanes)
            step = odd_pitch(self.height * pitch)
            return Array(kernel.scratch(self.points * step), (step, pitch, 1))

        def at_point(array: Array, point: Index) -> Array:
            return Array(array.at(point), array.strides[1:])

        inputs, products = by_point(odd_pitch(self.depth)), by_point(self.tile.width(self.cpu))
        blocking = Blocking(self.tile, self.rows, self.height, self.depth)
        product = (PairedProduct if self.tile.paired else Product)(kernel, self._transformed_weights(), None, blocking)
        biases, sink = product.table(bias_of(self.conv, self.columns)[None]).data, Sink.of(kernel, self.layer, LAST)
        is_far = self.machine.typical(byte_count(self.conv.input(0))) > self.cpu.l3 // 4
        corners = kernel.scratch(self.height, "int64")
        with kernel.once_per(number):
            for row in loop(self.height) if is_far else ():
                image, top, left = self._corner(kernel, block.first + block.count + row)
                corners[row] = kernel.read(self.conv.input(0)).at(image, 0, top, left).word()
            product.begin_block()
            for row in loop(block.count):
                self._transform_input(kernel, block.first + row, inputs.starting_at(0, row))
                for point in loop(self.points) if product.rewrites_rows else ():
                    product.take_row(point, row, inputs.at(point, row), at_point(inputs, point))

        def multiply(column: Index, width: int) -> None:
            for point in loop(self.points):
                for _ in only_if(is_far and equal(column, 0)):
                    self._prefetch(kernel, corners, point)

                def keep(row: Index, sums: Grid) -> None:
                    store_tile(sums, put_into(at_point(products, point).starting_at(row)), product.pitch)

                product.multiply(at_point(inputs, point), block.count, Panel(point, column, width), keep)
            for row in loop(block.count):
                for channel, count in vectors(width):
                    patch = self._transform_output(products.starting_at(0, row, channel), biases + column + channel)
                    self._store(kernel, sink, patch, block.first + row, column + channel, count)

        return multiply

    def _transformed_weights(self) -> np.ndarray:
        matrix = transforms(self.size, 3).weights
        taps = np.ascontiguousarray(self.w.reshape(self.columns, self.depth, 9).T).reshape(9, -1)
        return (np.kron(matrix, matrix).astype(np.float32) @ taps).reshape(self.points, self.depth, self.columns)

    def _corner(self, kernel: Kernel, patch: Index) -> list[Index]:
        """The image, line and column at which a patch's input starts."""
        image, *place = unravel(patch, kernel.sizes(self.patches))
        return [image, *(at * self.size - kernel.size(pad) for at, pad in zip(place, self.window.pads_begin))]

    def _prefetch(self, kernel: Kernel, corners: Pointer, point: Index) -> None:
        """One pixel of each of the next block's patches."""
        strides = kernel.read(self.conv.input(0)).strides[2:]
        for row in loop(self.height):
            pixel = Array(Pointer.from_word(corners[row], "float32"), strides).at(*divmod(point, self.side))
            for channel in loop(0, self.depth, LINE // 4):
                (pixel + channel).prefetch()

    def _transform_input(self, kernel: Kernel, patch: Index, target: Array) -> None:
        x, matrix, side = kernel.read(self.conv.input(0)), transforms(self.size, 3).inputs, range(self.side)
        image, top, left = self._corner(kernel, patch)
        # Padding is read from a row of zeros, so that one loop serves patches at the edge and inside.
        zeros, pixels = kernel.constant(np.zeros(self.depth, np.float32)), stack(self.points, "int64")
        for i in loop(self.side):
            for j in side:
                pixel = choose(is_inside((top + i, left + j), x.shape[2:]), x.at(image, 0, top + i, left + j), zeros)
                pixels[i * self.side + j] = pixel.word()
        for channel, count in vectors(self.depth):

            def load(i: int, j: int) -> Val:
                return (Pointer.from_word(pixels[i * self.side + j], "float32") + channel).load(count=count)

            across = [transform(matrix, [load(i, j) for j in side]) for i in side]
            for j in side:
                for i, value in enumerate(transform(matrix, [line[j] for line in across])):
                    target.starting_at(0, 0, channel).at(i * self.side + j).store(value)

    def _transform_output(self, points: Array, bias: Pointer) -> list[list[Val]]:
        matrix, side = transforms(self.size, 3).outputs, range(self.side)
        down = [transform(matrix, [points.at(i * self.side + j).load() for i in side]) for j in side]
        offset = bias.load()
        return [[value + offset for value in transform(matrix, line)] for line in zip(*down)]

    def _store(
        self, kernel: Kernel, sink: Sink, patch: list[list[Val]], number: Index, column: Index, count: Index
    ) -> None:
        if len(self.layers) > 1:
            cells = [[reduce(maximum, [*a[j : j + 2], *b[j : j + 2]]) for j in range(0, self.size, 2)]
                     for a, b in zip(patch[::2], patch[1::2])]  # fmt: skip
            patch, sink = cells, Sink(self.conv, sink.target, ())
        height, width = kernel.sizes(self.layer.output.dims[2:])
        image, *place = unravel(number, kernel.sizes(self.patches))
        top, left = (at * len(patch) for at in place)
        held = Array(stack(len(patch) ** 2 * self.cpu.lanes), (len(patch) * self.cpu.lanes, self.cpu.lanes))
        for i, j in itertools.product(range(len(patch)), repeat=2):
            held.at(i, j).store(patch[i][j])
        for down in loop(minimum(height - top, len(patch))):
            put = sink.at((image * height + top + down) * width + left, column)
            for j in range(len(patch)):
                with when(j == 0 or _divides(len(patch), width) or left + j < width):
                    put(j, 0, held.at(down, j).load(), count)


def _divides(size: int, extent: Index) -> bool:
    return isinstance(extent, int) and extent % size == 0


def _halves(pool: Node) -> bool:
    shape = window(pool)
    is_plain = {*shape.dilations} == {1} and {*shape.pads_begin, *shape.pads_end} == {0} and not pool.attrs["ceil_mode"]
    return is_plain and shape.kernel == shape.strides == (2, 2) and is_float_layer(pool)


for _size in (2, 3, 4, 5, 6):
    register(type(f"Winograd{_size}", (Winograd,), {"name": f"winograd{_size}", "size": _size}))
