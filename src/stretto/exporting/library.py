"""The object file: a program's kernels, the driver, and ``create``, ``run`` and ``destroy`` around them.

These do in the kernel language, and once, what the pool and a frame do in Python. They call only Linux's C library.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from stretto.codegen.control import address_of, arguments, call, finish, loop, only_if, when
from stretto.codegen.cpu import LINE, Cpu
from stretto.codegen.function import Function
from stretto.codegen.hardware import count_bits, has_features_of
from stretto.codegen.llvm import compile_library
from stretto.codegen.memory import Pointer, Variable, embedded, stack
from stretto.codegen.values import Index, Val, as_value, maximum, minimum, where
from stretto.exporting.header import element_count
from stretto.exporting.results import Result
from stretto.exporting.weights import Weights
from stretto.runtime.abi import LINE_WORDS, Context, Job, Pool, StageRow
from stretto.runtime.arena import arena_offsets
from stretto.runtime.driver import Locks, dismiss, driver
from stretto.runtime.pool import MAX_THREADS
from stretto.runtime.program import Program
from stretto.system import HUGE_PAGE

SEMAPHORES = Locks("sem_wait", "sem_post")
READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, MAP_FAILED, MADV_HUGEPAGE, EOF = 0x3, 0x22, -1, 14, -1
CPU_SET_WORDS = 16


class Own(IntEnum):
    """The words at which the caller's handle points."""

    MAPPING = 0
    MAPPED_BYTES = 1
    THREADS = 2
    STARTED = 3  # Threads that serve, and the caller's.
    RUNNING = 4


class Worker(IntEnum):
    POOL = 0
    NUMBER = 1
    PTHREAD = 2
    SEMAPHORE = 4  # A sem_t takes four words.
    WORDS = LINE_WORDS


class Library:
    """For a program that was assembled for export. ``sizes`` are the values of any symbols that its kernels read."""

    def __init__(self, prefix: str, program: Program, cpu: Cpu, threads: int, sizes: Sequence[int] = ()) -> None:
        self.prefix, self.program, self.cpu, self.threads, self.sizes = prefix, program, cpu, threads, sizes
        self.weights, self.tensors = Weights(program), [*program.inputs, *program.outputs]
        *self.slot_offsets, self.scratch_offset, end = arena_offsets(program, program.numbers, 1).tolist()
        self.scratch_bytes = end - self.scratch_offset

    def object_file(self) -> bytes:
        def written(body: Callable[..., None], arity: int) -> str:
            function = Function(replace(self.cpu, features=""), arity)  # So that they can refuse a processor.
            with function.writing():
                body(*arguments())
            return function.text

        public = {
            f"{self.prefix}_create": written(self._create, 3),
            f"{self.prefix}_run": written(self._run, 1 + len(self.tensors)),
            f"{self.prefix}_destroy": written(self._destroy, 1),
        }
        private = {"driver": driver(self.cpu, SEMAPHORES).text, "serve": written(self._serve, 1)}
        private |= {f"kernel{number}": code.decode() for number, code in enumerate(self.program.code)}
        return compile_library(self.cpu.triple, public, {self._private(name): text for name, text in private.items()})

    def _private(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def _create(self, path: Val, wish: Val, result: Val) -> None:
        _refuse(result.equals(0), Result.BAD_ARGUMENT)
        Pointer.from_word(result)[0] = 0
        wish = _as_int(wish)
        _refuse(path.equals(0) | (wish < 0) | (wish > MAX_THREADS), Result.BAD_ARGUMENT)
        _refuse(~has_features_of(self.cpu), Result.WRONG_PROCESSOR)
        instance = self._allocate(where(wish > 0, wish, minimum(_cores(), self.threads)))

        def give_up(condition: Val, cause: Result) -> None:
            with when(condition, likely=False):
                call(f"{self.prefix}_destroy", instance.own.word())
                finish(cause)

        file = call("fopen", path, embedded(np.frombuffer(b"rbe\0", np.uint8)).word())
        give_up(file.equals(0), Result.NO_WEIGHTS)
        is_whole = call("fread", instance.weights.word(), 1, self.weights.size, file).equals(self.weights.size)
        is_whole &= _as_int(call("fgetc", file)).equals(EOF)
        call("fclose", file)
        give_up(~(is_whole & self.weights.are_at(instance.weights)), Result.WRONG_WEIGHTS)
        self._list_stages(instance)
        self._list_buffers(instance)
        for thread in loop(1, instance.job[Job.THREADS]):
            give_up(~self._start(instance, thread), Result.NO_THREADS)
        Pointer.from_word(result)[0] = instance.own.word()

    def _allocate(self, threads: Val) -> _Instance:
        """Kernels stream through large blocks, so those lie in whole huge pages."""
        alignment = HUGE_PAGE if self.weights.size + self.scratch_offset >= HUGE_PAGE // 4 else 1
        size = _Instance(self, as_value(0), threads).end + 2 * (alignment - 1)
        mapping = call("mmap", 0, size, READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, -1, 0)
        _refuse(mapping.equals(MAP_FAILED), Result.NO_MEMORY)
        if alignment > 1:
            call("madvise", mapping, size, MADV_HUGEPAGE)
        instance = _Instance(self, (mapping + alignment - 1) & -alignment, threads)
        own = instance.own
        own[Own.MAPPING], own[Own.MAPPED_BYTES], own[Own.THREADS], own[Own.STARTED] = mapping, size, threads, 1
        return instance

    def _list_stages(self, instance: _Instance) -> None:
        stages, numbers, job = self.program.stages, self.program.numbers, instance.job
        kernels = stack(len(self.program.code), "int64")
        for number in range(len(self.program.code)):
            kernels[number] = address_of(self._private(f"kernel{number}"))
        operands = _table([(root, numbers[offset]) for stage in stages for root, offset in stage.operands])
        starts = _table([*itertools.accumulate((2 * len(stage.operands) for stage in stages), initial=0)])
        functions = _table([stage.function for stage in stages])
        tasks = _table([numbers[stage.tasks] * numbers[stage.gate] for stage in stages])
        allowed = _table([1 if stage.serial else MAX_THREADS for stage in stages])
        job[Job.THREADS] = 1
        for stage in loop(len(stages)):
            row = instance.stages + stage * StageRow.WORDS
            row[StageRow.FUNCTION], row[StageRow.OBJECT] = kernels[functions[stage]], (operands + starts[stage]).word()
            row[StageRow.TASKS] = tasks[stage]
            row[StageRow.THREADS] = maximum(1, minimum(tasks[stage], minimum(allowed[stage], instance.threads)))
            job[Job.THREADS] = maximum(job[Job.THREADS], row[StageRow.THREADS])
        job[Job.STAGES], job[Job.STOP] = instance.stages.word(), len(stages)
        job[Job.CONTEXTS], job[Job.COUNTERS] = instance.contexts.word(), instance.counters.word()

    def _list_buffers(self, instance: _Instance) -> None:
        arena, offsets, sizes = instance.arena.word(), _table(self.slot_offsets), _table(self.sizes)
        instance.roots[0] = instance.weights.word()
        for slot in loop(len(self.slot_offsets)):
            instance.roots[1 + len(self.tensors) + slot] = arena + offsets[slot]
        for thread in loop(instance.threads):
            context = instance.contexts + thread * Context.WORDS
            context[Context.ROOTS], context[Context.SYMBOLS] = instance.roots.word(), sizes.word()
            context[Context.SCRATCH] = arena + self.scratch_offset + thread * self.scratch_bytes

    def _start(self, instance: _Instance, thread: Index) -> Val:
        worker, own = instance.workers + thread * Worker.WORDS, instance.own
        worker[Worker.POOL], worker[Worker.NUMBER] = instance.pool.word(), thread
        call("sem_init", (worker + Worker.SEMAPHORE).word(), 0, 0)
        instance.pool[Pool.WORKERS + thread * LINE_WORDS + 1] = (worker + Worker.SEMAPHORE).word()
        identity, serve = (worker + Worker.PTHREAD).word(), address_of(self._private("serve"))
        has_started = _as_int(call("pthread_create", identity, 0, serve, worker.word())).equals(0)
        own[Own.STARTED] += has_started.to("int64")
        return has_started

    def _serve(self, worker: Val) -> None:
        words = Pointer.from_word(worker)
        call(self._private("driver"), words[Worker.POOL], 0, words[Worker.NUMBER])

    def _run(self, handle: Val, *addresses: Val) -> None:
        _refuse(handle.equals(0), Result.BAD_ARGUMENT)
        instance, starts = _Instance.at(self, handle), stack(len(addresses), "int64")
        for number, (info, address) in enumerate(zip(self.tensors, addresses)):
            if number < len(self.program.inputs) and info.name in self.weights.default_offsets:
                default = instance.weights.word() + self.weights.default_offsets[info.name]
                address = where(address.equals(0), default, address)
            starts[number] = address
        self._check_buffers(starts)
        _refuse((instance.own + Own.RUNNING).atomic("xchg", 1).differs(0), Result.BUSY)
        for tensor in loop(len(addresses)):
            instance.roots[1 + tensor] = starts[tensor]
        failed = call(self._private("driver"), instance.pool.word(), instance.job.word(), 0)
        (instance.own + Own.RUNNING).atomic("xchg", 0)
        _refuse(failed.differs(0), Result.BAD_INPUT)

    def _check_buffers(self, starts: Pointer) -> None:
        """An output is written while the inputs are still read, so a shared buffer would give a wrong result."""
        sizes = _table([element_count(info) * np.dtype(info.dtype).itemsize for info in self.tensors])
        for tensor in loop(len(self.tensors)):
            start, stop = starts[tensor], starts[tensor] + sizes[tensor]
            _refuse(start.equals(0) & (start < stop), Result.BAD_ARGUMENT)
            for _ in only_if(tensor >= len(self.program.inputs)):
                for other in loop(tensor):
                    overlaps = maximum(start, starts[other]) < minimum(stop, starts[other] + sizes[other])
                    _refuse(overlaps, Result.BAD_ARGUMENT)

    def _destroy(self, handle: Val) -> None:
        _refuse(handle.equals(0), Result.OK)
        instance = _Instance.at(self, handle)
        own = instance.own
        _refuse((own + Own.RUNNING).atomic("xchg", 1).differs(0), Result.BUSY)
        dismiss(instance.pool, own[Own.STARTED], SEMAPHORES)
        for thread in loop(1, own[Own.STARTED]):
            worker = instance.workers + thread * Worker.WORDS
            call("pthread_join", worker[Worker.PTHREAD], 0)
            call("sem_destroy", (worker + Worker.SEMAPHORE).word())
        call("munmap", own[Own.MAPPING], own[Own.MAPPED_BYTES])


class _Instance:
    """The parts of the one block of zeroed memory that a created model has."""

    def __init__(self, library: Library, start: Val, threads: Val) -> None:
        self.end, self.threads, stages = start, threads, len(library.program.stages)
        self.own, self.job = self._words(len(Own)), self._words(Job.WORDS)
        self.roots = self._words(1 + len(library.tensors) + len(library.slot_offsets))
        self.stages = self._words(stages * StageRow.WORDS)
        self.pool = self._words(Pool.WORKERS + threads * LINE_WORDS)
        self.workers, self.contexts = self._words(threads * Worker.WORDS), self._words(threads * Context.WORDS)
        self.counters = self._words(stages * (threads + 1) * LINE_WORDS)
        self.weights = self._bytes(library.weights.size)
        self.arena = self._bytes(library.scratch_offset + threads * library.scratch_bytes)

    @staticmethod
    def at(library: Library, handle: Val) -> _Instance:
        return _Instance(library, handle, Pointer.from_word(handle)[Own.THREADS])

    def _words(self, count: Index) -> Pointer:
        return self._bytes(8 * count)

    def _bytes(self, count: Index) -> Pointer:
        start, self.end = self.end, self.end + (count + LINE - 1) // LINE * LINE
        return Pointer.from_word(start)


def _refuse(condition: Val, result: Result) -> None:
    with when(condition, likely=False):
        finish(result)


def _table(numbers: Sequence) -> Pointer:
    return embedded(np.array(numbers, np.int64))


def _as_int(word: Val) -> Val:
    """C leaves the upper half of an ``int``'s register undefined."""
    return word.to("int32").to("int64")


def _cores() -> Val:
    """Those that the calling thread may run on. The call fails only on a machine with very many."""
    allowed, total = stack(CPU_SET_WORDS, "int64"), Variable(MAX_THREADS)
    with when(_as_int(call("sched_getaffinity", 0, 8 * CPU_SET_WORDS, allowed.word())).equals(0)):
        total.value = sum(count_bits(allowed[word]) for word in range(CPU_SET_WORDS))
    return total.value
