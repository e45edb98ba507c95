"""Several layers depth first: each computes only the lines that the next needs, into a ring that stays in cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from stretto.codegen.control import blocks, loop
from stretto.codegen.memory import Array, Pointer
from stretto.codegen.values import Index, maximum, minimum
from stretto.graph import Node, Value
from stretto.graph.dims import ceil_div, product, round_up
from stretto.routines.cpu.contraction import Grid, Tile, ranked_tiles, store_tile
from stretto.routines.cpu.depthwise import AveragePool, Depthwise, MaxPool
from stretto.routines.cpu.lines import Line, LineRoutine, Source, is_image, source_of
from stretto.routines.cpu.lookahead import Lookahead
from stretto.routines.cpu.matrices import Matrices, is_pointwise
from stretto.routines.cpu.product import Blocking, Panel, Product
from stretto.routines.cpu.resize import Resize, Spread
from stretto.routines.cpu.rows import Rows, Sink, is_float_layer, unravel
from stretto.routines.cpu.stem import Stem
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import LAST, byte_count
from stretto.routines.routine import BYTES_PER_SECOND, STAGE_SECONDS, Params, Recipe, Routine, register

MOST_LAYERS = 6
BANDS_PER_THREAD = 8


class Pointwise(LineRoutine):
    """A 1×1 convolution of one line, with weights that stay in cache."""

    ops = ("Conv",)

    def params_recipe(self) -> Recipe | None:
        layer = self.layer
        if not (is_float_layer(layer) and is_pointwise(layer) and layer.attrs["group"] == 1):
            return None
        matrices, width = Matrices(layer), self.machine.typical(layer.output.dims[3])
        return {"tile": ranked_tiles(self.cpu, width, matrices.depth, matrices.columns, foldable=True, spare=2)}

    def operations(self) -> int:
        return 2 * self.machine.typical(product(self.layer.output.dims) * self.layer.input(0).dims[1])

    def lines_read(self, kernel: Kernel, y: Index) -> tuple[Index, Index]:
        return y, y + 1

    def work_per_line(self) -> float:
        _, columns, _, width = map(self.machine.typical, self.layer.output.dims)
        return Tile.parse(self.params["tile"]).count(self.cpu, width, columns) * Matrices(self.layer).depth

    def compute(self, kernel: Kernel, source: Source, sink: Sink, line: Line) -> None:
        matrices, tile, width = Matrices(self.layer), Tile.parse(self.params["tile"]), self.layer.output.dims[3]
        blocking = Blocking(tile, width, self.machine.typical(width), matrices.depth, is_resident=True)
        weights = Product(kernel, matrices.weights(), matrices.bias(), blocking)
        left = Array(source(line.image, line.y).data, (source(line.image, line.y).strides[0], 1))
        for column, count in blocks(matrices.columns, tile.width(self.cpu)):
            assert isinstance(count, int)

            def finish(x: Index, sums: Grid) -> None:
                store_tile(sums, sink.at(self.first_pixel(kernel, line) + x, column), count, matrices.instructions)

            weights.multiply(left, kernel.size(width), Panel(0, column, count), finish, line.ahead)


LINKS: Sequence[type[LineRoutine]] = (Depthwise, Pointwise, MaxPool, AveragePool, Resize, Spread)


@register
class Chain(Routine):
    """Each layer's parameters have its position appended. A thread that goes on to the next band of lines keeps its
    rings; one that starts elsewhere recomputes the lines that the bands share."""

    name = "chain"
    ops = ("Conv", "MaxPool", "AveragePool", "Resize", "Spread")
    pitched = True

    @classmethod
    def covers(cls, layer: Node, only_reader: Mapping[Value, Node]) -> Iterable[Sequence[Node]]:
        layers = [layer]
        while len(layers) < MOST_LAYERS and (x := layers[0].input(0)) in only_reader and x not in layers[0].extras:
            if not x.producer or x.producer.op not in cls.ops:
                break
            layers = [x.producer, *layers]
            yield layers

    def params_recipe(self) -> Recipe | None:
        if not self._is_worthwhile() or not (links := self._links()):
            return None
        recipes = [{**(link.params_recipe() or {})} for link in links]
        return {f"{name}{i}": v[:2] for i, recipe in enumerate(recipes) for name, v in recipe.items() if name != "parts"}

    def init(self, params: Params) -> None:
        super().init(params)
        self.links = self._links()
        for position, link in enumerate(self.links):
            link.init({name[:-1]: value for name, value in params.items() if name[-1] == str(position)})
        between = {layer.output for layer in self.layers}
        for link in self.links:
            self.reads = {value: layout for value, layout in link.reads.items() if value not in between} | self.reads
        self.writes = self.links[-1].writes

    def operations(self) -> int:
        return sum(link.operations() for link in self.links)

    def estimate(self) -> float | None:
        """Only what would have left the core's cache is saved."""
        saved = sum(max(0, self._bytes(layer.output) - self.cpu.l2) for layer in self.layers[:-1])
        separate = sum(link.estimate() or 0 for link in self.links) + STAGE_SECONDS
        return separate - saved / BYTES_PER_SECOND / self.machine.threads if saved else None

    def compile(self, forward: Forward) -> None:
        images, _, height, _ = self.layer.output.dims
        band = ceil_div(self.machine.typical(images * height), BANDS_PER_THREAD * self.machine.threads)
        with forward.kernel(self.name, images * ceil_div(height, band)) as kernel:
            image, number = unravel(kernel.task, kernel.sizes((images, ceil_div(height, band))))
            progress = kernel.scratch(len(self.links), "int64")
            with kernel.once_per(kernel.task + image, leaves=kernel.task + image + 1):
                y = number * band
                for position in reversed(range(len(self.links))):
                    progress[position] = y
                    y = maximum(self.links[position].lines_read(kernel, y)[0], 0)
            sink = Sink.of(kernel, self.layer, LAST)
            self._advance(kernel, len(self.links) - 1, progress, image, (number + 1) * band, lambda _: sink, {})

    def _advance(
        self, kernel: Kernel, position: int, progress: Pointer, image: Index, stop: Index, sink: Callable[[Line], Sink], ahead: Mapping[Routine, Lookahead],
    ) -> None:
        """Have one layer compute its lines up to ``stop``, and the layers before it what that takes."""
        link, x = self.links[position], self.layers[position].input(0)
        _, channels, height, _ = link.layer.output.dims
        for y in loop(progress[position], minimum(stop, kernel.size(height))):
            if link is self.links[-1]:
                ahead = self._lookaheads(kernel, image, y)
            if position:
                ring = _Ring(kernel, self.links[position - 1], link.reach())
                self._advance(kernel, position - 1, progress, image, link.lines_read(kernel, y)[1], ring.sink, ahead)
            line = Line(image, y, 0, self.machine.typical(channels), [ahead[link]] if link in ahead else [])
            link.compute(kernel, ring.line if position else source_of(kernel, x), sink(line), line)
            progress[position] = y + 1

    def _lookaheads(self, kernel: Kernel, image: Index, y: Index) -> dict[Routine, Lookahead]:
        """While line ``y`` is made, the busiest layer fetches the input for the next."""

        def lines(link: Routine) -> float:
            return self.machine.typical(link.layer.output.dims[2]) / self.machine.typical(self.layer.output.dims[2])

        host, first_y = max(self.links, key=lambda link: link.operations()), y
        for link in self.links[:0:-1]:
            first_y = link.lines_read(kernel, first_y)[1] - 1
        regions = self.links[0].upcoming_input(kernel, image, first_y, lines(self.links[0]))
        return {host: Lookahead(regions, lines(host) * host.work_per_line())} if host.work_per_line() else {}

    def _links(self) -> list[LineRoutine]:
        links = []
        for layer in self.layers:
            kinds = [*LINKS, Stem] if layer is self.layers[0] else LINKS
            made = (kind((layer,), self.machine) for kind in kinds if layer.op in kind.ops)
            if not (link := next((link for link in made if link.params_recipe() is not None), None)):
                return []
            links.append(link)
        return links

    def _is_worthwhile(self) -> bool:
        """It should hide a tensor that is large, and no smaller than those at its ends, behind weights that fit."""
        if not all(is_image(layer.output) for layer in self.layers):
            return False
        first, *inner, last = map(self._bytes, [self.layers[0].input(0), *(layer.output for layer in self.layers)])
        is_large = min(inner) > self.cpu.l2 // 8 and max(inner) >= max(first, last, self.cpu.l2 // 2)
        return is_large and self.weight_bytes() <= self.cpu.l2 // 4

    def _bytes(self, value: Value) -> int:
        return self.machine.typical(byte_count(value))


class _Ring:
    """The last few lines of a layer's result."""

    def __init__(self, kernel: Kernel, producer: LineRoutine, lines: int) -> None:
        _, channels, _, width = producer.layer.output.dims
        lanes = kernel.function.cpu.lanes
        self.kernel, self.producer, self.lines = kernel, producer, lines
        self.pitch = round_up(channels, lanes) if producer.machine.typical(channels) > lanes // 2 else channels
        size = round_up(width * self.pitch, 32) + 16
        self.data, self.size = kernel.scratch(lines * size), kernel.size(size)

    def line(self, image: Index, y: Index) -> Array:
        return Array(self.data + y % self.lines * self.size, (self.pitch, 1))

    def sink(self, line: Line) -> Sink:
        origin = self.line(line.image, line.y).at(-self.producer.first_pixel(self.kernel, line))
        return Sink.of(self.kernel, self.producer.layer, LAST, Rows.evenly(origin, self.pitch))
