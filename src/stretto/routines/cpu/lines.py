"""Routines that compute a channels-last image in bands of lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stretto.codegen.control import either, loop, repeat_while
from stretto.codegen.memory import Array, Variable
from stretto.codegen.values import Index, maximum, minimum
from stretto.graph import Value
from stretto.graph.dims import ceil_div, round_up
from stretto.ops.windows import Window, window
from stretto.routines.cpu.blocked import TASK_CYCLES
from stretto.routines.cpu.lookahead import Lookahead, Region
from stretto.routines.cpu.rows import Put, Sink, replaceable_extras, unravel
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import LAST, byte_count
from stretto.routines.routine import Params, Routine


@dataclass(frozen=True)
class Band:
    """Lines ``first`` to ``stop`` of one image, and in them ``channels`` channels from ``first_channel`` on."""

    image: Index
    first: Index
    stop: Index
    first_channel: Index
    channels: int
    source: Callable[[Index], Array]
    """A line of the input, indexed by x and channel."""
    put_at: Callable[[Index, Index, Index], Put]
    """Stores results relative to a line, an x and a channel."""
    ahead: Sequence[Lookahead] = ()
    """To be advanced by the routine's ``work_per_line`` for each line."""

    def lines(self) -> Iterator[Index]:
        return loop(self.first, self.stop)


class LineRoutine(Routine):
    """Tasks are bands. With the parameter ``parts``, the channels are cut up first."""

    pitched = True
    input_layout = LAST
    best_band = 1
    """How many lines it takes to make good use of the first-level cache."""

    def init(self, params: Params) -> None:
        super().init(params)
        self.declare([self.layer.input(0)], self.input_layout, LAST)
        self.declare(self.layer.extras, LAST)
        self.overwrites = replaceable_extras(self.layer)

    def converts(self, value: Value) -> bool:
        return True

    def compute(self, kernel: Kernel, band: Band) -> None:
        raise NotImplementedError

    def lines_read(self, kernel: Kernel, y: Index) -> tuple[Index, Index]:
        """The range of input lines that an output line needs. It may extend into the padding."""
        return y, y + 1

    def reach(self, lines: int) -> int | None:
        """The most input lines that so many output lines need, if that is known."""
        return lines

    def work_per_line(self) -> float:
        """How far a line's computation advances lookaheads; 0 if it does not."""
        return 0

    def upcoming_input(self, kernel: Kernel, image: Index, y: Index, lines: float) -> list[Region]:
        """The input that the ``lines`` lines after ``y`` will be the first to need."""
        x, typical = self.layer.input(0), self.machine.typical
        if typical(byte_count(x)) < self.cpu.l2:
            return []
        array, (_, stop) = kernel.read(x), self.lines_read(kernel, y)
        count = lines * typical(x.dims[2]) / typical(self.layer.output.dims[2]) * typical(x.dims[3])
        if self.reads[x] == LAST:
            return [Region(array.at(image, 0, stop), count * typical(kernel.forward.reads[x].view.strides[3]))]
        return [Region(array.at(image, channel, stop), count) for channel in range(typical(x.dims[1]))]

    def source(self, kernel: Kernel, image: Index) -> Callable[[Index], Array]:
        x = kernel.read(self.layer.input(0))
        return lambda y: Array(x.at(image, 0, y), (x.strides[3], x.strides[1]))

    def first_pixel(self, kernel: Kernel, image: Index, y: Index) -> Index:
        """The row of the result at which a line starts."""
        height, width = kernel.sizes(self.layer.output.dims[2:])
        return (image * height + y) * width

    def destination(self, kernel: Kernel, image: Index) -> Callable[[Index, Index, Index], Put]:
        sink = Sink.of(kernel, self.layer, LAST)
        return lambda y, x, channel: sink.at(self.first_pixel(kernel, image, y) + x, channel)

    def compile(self, forward: Forward) -> None:
        images, channels, height, _ = self.layer.output.dims
        parts, typical = self.params.get("parts", 1), self.machine.typical
        line_cycles = (self.cycles() + self.traffic() / 32) / (parts * typical(images * height))
        count = ceil_div(typical(height), max(self.best_band, int(TASK_CYCLES / line_cycles)))
        lines = ceil_div(typical(height), round_up(count, ceil_div(self.machine.threads, parts * typical(images))))
        bands, share = ceil_div(height, lines), typical(channels) // parts
        with forward.kernel(self.name, parts * images * bands) as kernel:
            part, image, number = unravel(kernel.task, kernel.sizes((parts, images, bands)))
            first, stop, ahead = number * lines, minimum((number + 1) * lines, kernel.size(height)), []
            if parts == 1 and bands != 1 and (work := self.work_per_line()):
                ahead = [Lookahead(self.upcoming_input(kernel, image, stop - 1, lines), lines * work)]
            ends = self.source(kernel, image), self.destination(kernel, image)
            self.compute(kernel, Band(image, first, stop, part * share, share, *ends, ahead))


class WindowRoutine(LineRoutine):
    def init(self, params: Params) -> None:
        super().init(params)
        self.window = window(self.layer)

    def lines_read(self, kernel: Kernel, y: Index) -> tuple[Index, Index]:
        top = y * self.window.strides[0] - kernel.size(self.window.pads_begin[0])
        return top, top + self.window.extents[0]

    def reach(self, lines: int) -> int:
        return (lines - 1) * self.window.strides[0] + self.window.extents[0]


def is_image(value: Value) -> bool:
    return len(value.dims) == 4 and isinstance(value.dims[1], int)


def taps_inside(window: Window, axis: int, start: Index, size: Index) -> tuple[Index, Index]:
    """The range of taps that meet the input along an axis, in a window whose first tap is at ``start``."""
    gap = window.dilations[axis]
    return ceil_div(maximum(-start, 0), gap), minimum(ceil_div(maximum(size - start, 0), gap), window.kernel[axis])


def spans(window: Window, pad: Index, width: Index, outputs: Index, span: int) -> Iterator[tuple[Index, int, bool]]:
    """Runs of up to ``span`` outputs that cover a line: start, length, and whether they may reach the padding."""
    stride, extent = window.strides[1], window.extents[1]
    if isinstance(pad, int) and isinstance(width, int) and isinstance(outputs, int):
        runs = [(x, min(span, outputs - x)) for x in range(0, outputs, span)]
        inner = [x for x, n in runs if n == span and 0 <= x * stride - pad <= width - extent - (n - 1) * stride]
        for x, length in runs:
            if x not in inner:
                yield x, length, True
            elif x == inner[0]:
                yield from ((start, span, False) for start in loop(x, inner[-1] + 1, span))
        return
    done = Variable(0)
    with repeat_while(lambda: done.value < outputs):
        start = done.value
        left = start * stride - pad
        is_whole = start + span <= outputs
        for is_inner in either(is_whole & (left >= 0) & (left + (span - 1) * stride + extent <= width)):
            for length in [span] if is_inner else (span if whole else 1 for whole in either(is_whole)):
                yield start, length, not is_inner
                done.value = start + length
