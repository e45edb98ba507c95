"""Checking a plug-in's routine, alone, against the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from stretto import system
from stretto.errors import InputError
from stretto.graph import Graph, Value, dims
from stretto.metrics import relative_error
from stretto.ops.evaluation import evaluate
from stretto.options import FLOAT32_ERROR
from stretto.routines.layout import nesting
from stretto.routines.routine import Routine
from stretto.runtime.executable import Executable, Frame
from stretto.tuning.assembly import assemble
from stretto.tuning.preparation import broken_guards
from stretto.tuning.screening import Fault
from stretto.tuning.trial import Trace

MARGIN = 1 << 16  # Bytes on either side of a tensor, so that a small overrun is seen and does no harm.
POISON = 0xFF  # As a float, this is a NaN, which spoils any result that reads it.
NOISE_FACTOR = 3  # A narrow routine may err this many times as much as it says.


def examine(routine: Routine, graph: Graph, traces: Sequence[Trace]) -> None:
    """Raise ``Fault`` unless it is right on the samples' values, and also at larger sizes if they are open."""
    reads = {value: layout for value, layout in routine.reads.items() if value.constant is None}
    symbols = dict.fromkeys(routine.machine.sizes)
    program = assemble([routine], [*reads.items()], [*routine.writes.items()], routine.machine, symbols=symbols)
    frame = Frame(Executable(program, routine.machine.threads))
    allowed = FLOAT32_ERROR + NOISE_FACTOR * math.hypot(*(noise.size for noise in routine.noises()))
    for arrays, sizes in [*traces, *_enlarged(routine, graph, traces[0])]:
        inputs, outputs = ([_Fenced(arrays[v], layout) for v, layout in s.items()] for s in (reads, routine.writes))
        for tensor in inputs:
            tensor.stored[...] = tensor.expected
        frame.run([tensor.stored for tensor in inputs], [tensor.stored for tensor in outputs], [*sizes.values()])
        if not all(tensor.is_within_bounds() for tensor in (*inputs, *outputs)):
            raise Fault("writes outside its tensors")
        if any(relative_error(tensor.stored, tensor.expected) for tensor in inputs):
            raise Fault("changes an input")
        for tensor in outputs:
            error = relative_error(tensor.stored, tensor.expected)
            if error > (allowed if tensor.stored.dtype.kind == "f" else 0):
                amount = f"by {error:.1e}" if math.isfinite(error) else "in NaNs or elements that it does not write"
                raise Fault(f"differs from the reference, {amount}" + "".join(f", {n}={v}" for n, v in sizes.items()))


class _Fenced:
    """Poisoned storage for a tensor in a layout, and what that should hold."""

    def __init__(self, array: np.ndarray, layout: str) -> None:
        self.expected = array.transpose(nesting(array.ndim, layout))
        self._block = system.allocate(array.nbytes + 2 * MARGIN)
        self._block[:] = POISON
        self.stored = self._block[MARGIN:-MARGIN].view(array.dtype).reshape(self.expected.shape)

    def is_within_bounds(self) -> bool:
        return bool((self._block[:MARGIN] == POISON).all() and (self._block[-MARGIN:] == POISON).all())


def _enlarged(routine: Routine, graph: Graph, trace: Trace) -> list[Trace]:
    """The routine's layers at other sizes, on elements drawn from the sample's, if the graph takes such sizes."""
    inner = {value for layer in routine.layers for value in layer.outputs}
    given = [x for layer in routine.layers for x in layer.reads if x.constant is None and x not in inner]
    if not any(dims.symbols_of(size) for value in given for size in value.dims):
        return []
    rng = np.random.default_rng(0)
    for sizes in (
        {name: factor * size + step for name, size in trace.sizes.items()} for factor, step in [(1, 1), (2, 0)]
    ):
        if not broken_guards(graph, sizes):
            arrays = {value: rng.choice(trace.arrays[value].ravel(), _shape(value, sizes)) for value in given}
            with suppress(InputError):
                for layer in routine.layers:
                    arrays.update(zip(layer.outputs, evaluate(layer, arrays, sizes)))
                if all(arrays[value].shape == _shape(value, sizes) for value in routine.writes):
                    return [Trace(arrays, sizes)]
    return []


def _shape(value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, sizes) for size in value.dims)
