"""Passes along an axis, for reductions, Softmax and the norms, whichever way that axis lies in memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from stretto.codegen.control import blocks, loop, vectors
from stretto.codegen.function import current
from stretto.codegen.memory import Array, Variable
from stretto.codegen.values import Index, Val, as_value, constant, first_lanes, minimum, where
from stretto.graph import Dim, Value, View
from stretto.graph.dims import ceil_div, product
from stretto.routines.cpu.rows import unravel
from stretto.routines.cpu.strided import TASK_ELEMENTS
from stretto.routines.forward import Forward, Kernel
from stretto.routines.layout import nesting
from stretto.routines.routine import Routine

CHAINS = 4  # Independent totals hide the latency of additions.
CHUNK = 256  # Long sums are taken in chunks, so that rounding errors stay small.


class Positions(NamedTuple):
    """Stands for an array that holds the number of each step."""

    dtype: str


class Sweep:
    """``length`` steps through arrays indexed by step and by neighbour.

    With ``neighbours``, a vector holds one step of that many independent sweeps. Without, it holds consecutive
    steps of one sweep, and totals are scalars.
    """

    def __init__(self, length: Index, neighbours: Index | None = None) -> None:
        self.length, self.neighbours, self.lanes = length, neighbours, current().cpu.lanes
        self._steps = 1 if neighbours is not None else self.lanes

    def total(
        self,
        function: Callable[..., Val],
        *arrays: Array | Positions,
        combine: Callable[[Val, Val], Val] = operator.add,
        neutral: float = 0.0,
        dtype: str = "float32",
        keep: Array | None = None,
    ) -> Val:
        """``function`` of the arrays' elements, combined over the sweep, and also stored in ``keep``."""
        empty = constant(neutral, dtype, self.lanes)
        result = Variable(empty)
        for first, length in blocks(self.length, CHUNK * self._steps):
            chains = [Variable(empty) for _ in range(CHAINS)]
            for start, size in blocks(length, CHAINS * self._steps):
                for number, (step, count) in enumerate(self._steps_in(size)):
                    at = first + start + step
                    term = function(*(self._load(array, at, count) for array in arrays))
                    if keep:
                        keep.at(at).store(term, count)
                    if self.neighbours is None and not (isinstance(count, int) and count == self.lanes):
                        term = where(first_lanes(count, self.lanes), term, empty)
                    chains[number % CHAINS].value = combine(term, chains[number % CHAINS].value)
            result.value = reduce(combine, [chain.value for chain in chains], result.value)
        return result.value.reduce(combine) if self.neighbours is None else result.value

    def mean(self, function: Callable[..., Val], *arrays: Array) -> Val:
        return self.total(function, *arrays) / as_value(self.length).to("float32")

    def write(self, target: Array, function: Callable[..., Val], *arrays: Array | Positions) -> None:
        steps = (
            vectors(self.length, 2) if self.neighbours is None else ((at, self.neighbours) for at in loop(self.length))
        )
        for at, count in steps:
            target.at(at).store(function(*(self._load(array, at, count) for array in arrays)), count)

    def _steps_in(self, size: Index) -> Iterator[tuple[Index, Index]]:
        if self.neighbours is None:
            return vectors(size, CHAINS)
        return ((step, self.neighbours) for step in (range(size) if isinstance(size, int) else loop(size)))

    def _load(self, array: Array | Positions, at: Index, count: Index) -> Val:
        if isinstance(array, Positions):
            return constant([lane % self._steps for lane in range(self.lanes)], array.dtype) + as_value(at).to(
                array.dtype
            )
        return array.at(at).load_every(array.strides[self.neighbours is not None], count)


class Sweeping(Routine):
    """A routine whose ``axes`` are neighbours in memory, so that its tensors split into outer, swept and inner axes."""

    axes: Sequence[int]

    def can_sweep(self, layout: str) -> bool:
        shape = self.layer.input(0).dims
        marks = "".join("s" if axis in self.axes else "-" for axis in nesting(len(shape), layout) if shape[axis] != 1)
        return "-" not in marks.strip("-")

    def split(self, view: View) -> tuple[View, View, View]:
        """The outer, swept and inner axes of a view with the input's rank."""
        shape, order = self.layer.input(0).dims, nesting(len(view.shape), self.params["layout"])
        swept = [index for index, axis in enumerate(order) if axis in self.axes and shape[axis] != 1]
        first, stop = (swept[0], swept[-1] + 1) if swept else (max(len(order) - 1, 0),) * 2
        return view.transpose(order[:first]), view.transpose(order[first:stop]), view.transpose(order[stop:])

    @contextmanager
    def sweeps(self, forward: Forward) -> Iterator[tuple[Kernel, Iterator[tuple[Sweep, Callable[..., Array]]]]]:
        """A kernel, and its loop over sweeps. With each comes ``locate(access, value, view)``, for its arrays."""
        outer, swept, inner = self.split(forward.reads[self.layer.input(0)].view)
        rows, length, width = product(outer.shape), product(swept.shape), product(inner.shape)
        groups = 1 if width == 1 else ceil_div(width, self.cpu.lanes)
        size = self.machine.typical(length) * (1 if width == 1 else self.cpu.lanes)
        band = max(1, TASK_ELEMENTS // size)

        def each(kernel: Kernel) -> Iterator[tuple[Sweep, Callable[..., Array]]]:
            for unit in loop(kernel.task * band, minimum((kernel.task + 1) * band, kernel.size(rows * groups))):
                *place, group = unravel(unit, kernel.sizes((*outer.shape, groups)))
                first = group * self.cpu.lanes

                def locate(access: Callable[[Value, View], Array], value: Value, view: View) -> Array:
                    before, along, beside = self.split(view)
                    strides = (*before.strides, _stride(along), _stride(beside))
                    array = access(value, View((), strides, view.offset))
                    return Array(array.at(*place, 0, first), array.strides[-2:])

                is_whole = isinstance(width, int) and width % self.cpu.lanes == 0
                used = self.cpu.lanes if is_whole else minimum(kernel.size(width) - first, self.cpu.lanes)
                yield Sweep(kernel.size(length), None if width == 1 else used), locate

        with forward.kernel(self.name, ceil_div(rows * groups, band)) as kernel:
            yield kernel, each(kernel)

    def is_even(self, view: View) -> bool:
        """Whether one stride serves for the swept axes, and one for the inner."""
        return all(len(part.runs()) <= 1 for part in self.split(view)[1:])


def _stride(view: View) -> Dim:
    ((_, stride),) = view.runs() or [(1, 0)]
    return stride
