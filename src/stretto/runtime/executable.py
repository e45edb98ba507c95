"""A program linked into memory, and the state of one call to it."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from stretto import system
from stretto.codegen.cpu import LINE
from stretto.codegen.llvm import Linked
from stretto.errors import InputError, ModelError
from stretto.runtime.abi import LINE_WORDS, Context, Job, StageRow
from stretto.runtime.pool import shared_pool
from stretto.runtime.program import Program

_word_at = ctypes.c_int64.from_address
DATA_FIELD = object.__basicsize__  # NumPy's C interface puts an array's address right after the object header.


class ShapeNotCovered(Exception):
    """The inputs' sizes break an assumption that the program was compiled under."""


class Executable:
    """Calls may overlap: each takes a frame of its own."""

    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        self.code = [Linked(code) for code in program.code]
        self.idle_frames: list[Frame] = []

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Inputs must be C-contiguous arrays of the program's types and ranks. The caller owns the outputs."""
        try:
            frame = self.idle_frames.pop()
        except IndexError:
            frame = Frame(self)
        try:
            return frame.run(inputs)
        finally:
            self.idle_frames.append(frame)


class Frame:
    """The arena and tables of one call, kept for the next. It is the context of stages written in Python:
    ``frame[value]`` reads or writes a tensor, and ``frame.symbols`` has the open sizes in the program's order."""

    def __init__(self, executable: Executable, arena: np.ndarray | None = None) -> None:
        self._program = program = executable.program
        self._code, self._most_threads, self._pool = executable.code, executable.threads, shared_pool()
        stages, threads = program.stages, executable.threads
        self._first_output = 1 + len(program.inputs)
        self._first_slot = self._first_output + len(program.outputs)
        self._in_python = [number for number, stage in enumerate(stages) if not isinstance(stage.function, int)]
        self._operands = np.array([pair for stage in stages for pair in stage.operands], np.int64).reshape(-1, 2)
        self._offsets, self._tasks = self._operands[:, 1].copy(), [stage.tasks for stage in stages]
        self._allowed = np.array([1 if stage.serial else threads for stage in stages], np.int64)
        self._stages = _words(len(stages), StageRow.WORDS)
        starts = itertools.accumulate((len(stage.operands) for stage in stages), initial=0)
        for row, stage, start in zip(self._stages, stages, starts):
            row[StageRow.FUNCTION] = self._code[stage.function].address if isinstance(stage.function, int) else 0
            row[StageRow.OBJECT] = self._operands.ctypes.data + 16 * start
        self._roots = (ctypes.c_int64 * (self._first_slot + len(program.slots)))(program.weights.ctypes.data)
        self.symbols = np.zeros(len(program.symbols), np.int64)
        self._contexts = _words(threads, Context.WORDS)
        self._contexts[:, Context.ROOTS] = ctypes.addressof(self._roots)
        self._contexts[:, Context.SYMBOLS] = self.symbols.ctypes.data
        self._counters = _words(len(stages) * (threads + 1), LINE_WORDS)
        self._job = _words(1, Job.WORDS)[0]
        self._job[[Job.STAGES, Job.CONTEXTS]] = self._stages.ctypes.data, self._contexts.ctypes.data
        self._job[[Job.COUNTERS, Job.STOP]] = self._counters.ctypes.data, len(stages)
        self._job_address = self._job.ctypes.data
        self._numbers = np.array(program.numbers, np.int64)
        self._sizes: list[int] | None = None
        self.arena = np.empty(0, np.uint8) if arena is None else arena
        self._unsized: dict[str, Any] = {}

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None) -> list[Any]:
        sizes = [inputs[index].shape[axis] for index, axis in self._program.symbols]
        if sizes != self._sizes:
            self._arrange(sizes)
        if outputs is None:
            outputs = [None if shape is None else np.empty(shape, dtype) for shape, dtype in self._results]
        arrays = [*inputs, *outputs]
        self._roots[1 : self._first_slot] = [
            _word_at(id(array) + DATA_FIELD).value if isinstance(array, np.ndarray) else 0 for array in arrays
        ]
        if self._pool.threads < self._threads:
            self._pool.grow(self._threads)
        if self._in_python or not self._all_sized:
            return self._run_in_segments(arrays)
        self._run_job()
        return arrays[len(inputs) :]

    def time(self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None) -> np.ndarray:
        """Run, and return the seconds that each stage took."""
        self._clock = np.zeros(len(self._stages) + 1, np.int64)
        self._job[Job.CLOCK] = self._clock.ctypes.data
        try:
            self.run(inputs, outputs)
        finally:
            self._job[Job.CLOCK] = 0
        seconds = np.diff(self._clock) * 1e-9
        for number, stage in enumerate(self._program.stages):
            if stage.timer:
                start, stop = stage.timer()
                seconds[number] = (stop - start) * 1e-6
        return seconds

    def __getitem__(self, key: Hashable) -> Any:
        binding = self._bindings[key]
        if isinstance(binding, str):
            return self._unsized[binding]
        shape, strides = (self._numbers[list(sizes)].tolist() for sizes in (binding.shape, binding.strides))
        if 0 in shape:
            return np.empty(shape, binding.dtype)
        offset = int(self._numbers[binding.offset])
        extent = offset + binding.dtype.itemsize + sum(max(0, (n - 1) * step) for n, step in zip(shape, strides))
        storage = (ctypes.c_byte * extent).from_address(self._roots[binding.root])
        return np.ndarray(shape, binding.dtype, memoryview(storage), offset, strides)

    def __setitem__(self, key: Hashable, array: Any) -> None:
        binding = self._bindings[key]
        if isinstance(binding, str):
            # The array may be a view of the arena or of a weight.
            self._unsized[binding] = [np.array(item) for item in array] if isinstance(array, list) else (
                None if array is None else np.array(array)
            )  # fmt: skip
        elif np.shape(array) != (target := self[key]).shape:
            raise ModelError(f"{key} came out with shape {np.shape(array)}, but {target.shape} was inferred")
        else:
            target[...] = array

    def _arrange(self, sizes: list[int]) -> None:
        program, numbers, self._sizes = self._program, self._numbers, None
        if program.only_sizes not in (None, sizes):
            raise ShapeNotCovered
        self.symbols[:] = sizes
        if program.size_code is not None:
            compute = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self._code[program.size_code].address)
            compute(self.symbols.ctypes.data, numbers.ctypes.data)
        values = numbers.tolist()
        if any(values[i] for i in program.zero) or any(values[i] < 0 for i in program.nonnegative):
            raise ShapeNotCovered
        self._operands[:, 1] = numbers[self._offsets]
        self._stages[:, StageRow.TASKS] = tasks = numbers[self._tasks]
        self._stages[:, StageRow.THREADS] = threads = np.clip(tasks, 1, self._allowed)
        self._job[Job.THREADS] = self._threads = int(threads.max(initial=1))
        # An extra line each keeps buffers of equal size out of each other's cache sets.
        regions = [*program.slots, *[program.scratch] * self._most_threads]
        lines = [max((values[i] for i in region), default=0) // LINE + 2 for region in regions]
        offsets = LINE * np.cumsum([0, *lines])
        if offsets[-1] > len(self.arena):
            self.arena = system.allocate(int(offsets[-1]))
        addresses = self.arena.ctypes.data + offsets[:-1]
        self._roots[self._first_slot :] = addresses[: len(program.slots)].tolist()
        self._contexts[:, Context.SCRATCH] = addresses[len(program.slots) :]
        shapes = [None if shape is None else [values[i] for i in shape] for shape in program.output_shapes]
        self._results = [(shape, info.dtype) for shape, info in zip(shapes, program.outputs)]
        self._all_sized, self._sizes = None not in shapes, sizes

    def _run_job(self) -> None:
        if failed := self._pool.run(self._pool.address, self._job_address, 0):
            stage = self._program.stages[failed - 1]
            raise InputError(stage.failure or f"stage {stage.name} failed")

    def _run_in_segments(self, arrays: list[Any]) -> list[Any]:
        program, first = self._program, 0
        self._unsized = {info.name: array for info, array in zip(program.inputs, arrays)}
        try:
            for number in [*self._in_python, len(program.stages)]:
                self._job[[Job.FIRST, Job.STOP]] = first, number
                self._run_job()
                if number < len(program.stages):
                    stage = program.stages[number]
                    assert not isinstance(stage.function, int)
                    self._bindings = stage.bindings
                    for task in range(self._numbers[stage.tasks]):
                        stage.function(task, self)
                first = number + 1
            made = zip(program.outputs, arrays[len(program.inputs) :])
            return [self._unsized[info.name] if array is None else array for info, array in made]
        finally:
            self._unsized = {}


def _words(rows: int, columns: int) -> np.ndarray:
    """A zeroed table that starts on a cache line."""
    words = np.zeros(rows * columns + LINE_WORDS, np.int64)
    return words[-words.ctypes.data % LINE // 8 :][: rows * columns].reshape(rows, columns)
