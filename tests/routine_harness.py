"""Runs one routine alone, with its tensors fenced in."""

import ctypes
import math
import mmap
from dataclasses import replace

import numpy as np

import stretto
from stretto import ops, system
from stretto.codegen.cpu import LINE, Cpu, host
from stretto.metrics import relative_error
from stretto.routines.cpu.movement import Adapter
from stretto.routines.layout import nesting
from stretto.routines.routine import Machine
from stretto.runtime.abi import Context
from stretto.runtime.executable import Executable, Frame
from stretto.tuning.assembly import assemble
from stretto.tuning.catalog import SERIAL, Catalog
from stretto.tuning.preparation import open_sizes, prepare

ISAS = ("avx512", "avx2", "generic")
OWN_ISAS = tuple(isa for isa in ISAS if host(isa).isa == isa)  # Those that this processor has.
POISON = 0xFF  # As a float, this is a NaN, which spoils any result that reads it.


def catalog_of(model, feeds, isa):
    """For a processor with tiny caches, so that small layers are blocked, chained and prefetched like large ones.
    ``isa`` may be another machine's ``Cpu``."""
    graph, cpu = prepare(stretto.read(model)), isa if isinstance(isa, Cpu) else host(isa)
    sizes = open_sizes(graph, {name: array.shape for name, array in feeds.items()})
    return Catalog(graph, Machine(replace(cpu, l1=1 << 10, l2=1 << 14, l3=1 << 16), 2, sizes))


def candidates(offer):
    """The first guesses, and each other value of each parameter."""
    for start in offer.starts:
        varied = [{**start, name: value} for name, values in offer.recipe.items() for value in values[1:]]
        for params in [start, *(p for p in varied if p.get("layout") == start.get("layout") and not p.get(SERIAL))]:
            if routine := offer.make(params):
                yield routine


def fenced(shape, dtype):
    """An array between poisoned bytes and a page that cannot be touched, and those bytes."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    length = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    block[:length] = POISON
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + length), mmap.PAGESIZE, 0) == 0
    return block[length - size : length].view(dtype).reshape(shape), block[: length - size]


def stored_forms(tensors, arrays):
    """The arrays of these values, each with its axes in the order of its layout."""
    return [arrays[value].transpose(nesting(arrays[value].ndim, layout)) for value, layout in tensors]


def run_alone(routine, arrays):
    """The routine's results by value, in the graph's order of axes. ``arrays`` must tell their shapes."""
    reads = [(value, layout) for value, layout in routine.reads.items() if value.constant is None]
    sizes, writes = routine.machine.sizes, list(routine.writes.items())
    program = assemble([routine], reads, writes, routine.machine, symbols=dict.fromkeys(sizes))
    stored = stored_forms(reads + writes, arrays)
    buffers = [fenced(array.shape, value.dtype) for array, (value, _) in zip(stored, reads + writes)]
    for (buffer, _), array in zip(buffers[: len(reads)], stored):
        buffer[...] = array
    inputs = [buffer for buffer, _ in buffers[: len(reads)]]
    outputs = [buffer for buffer, _ in buffers[len(reads) :]]
    frame = Frame(Executable(program, 1))
    on_one_thread = [output.tobytes() for output in frame.run(inputs, outputs, [*sizes.values()])]
    arena = frame.arena = system.allocate(2 * len(frame.arena))
    arena[:] = POISON
    frame = Frame(Executable(program, 2), arena)
    frame.run(inputs, outputs, [*sizes.values()])
    assert [output.tobytes() for output in outputs] == on_one_thread, "depends on which thread takes a task"
    assert all((guard == POISON).all() for _, guard in buffers), "wrote before a tensor"
    second = frame._contexts[1, Context.SCRATCH] - arena.ctypes.data
    for end in (second, 2 * second - (frame._contexts[0, Context.SCRATCH] - arena.ctypes.data)):
        assert (arena[end - LINE : end] == POISON).all(), "wrote beyond its scratch"
    for (buffer, _), array in zip(buffers[: len(reads)], stored):
        np.testing.assert_array_equal(buffer, array, "changed an input")
    return {v: out.transpose(np.argsort(nesting(out.ndim, layout))) for (v, layout), out in zip(writes, outputs)}


def wide_reference(routine, arrays):
    """What its layers give in float64, from the same float32 inputs."""
    given = {value: arrays[value] for layer in routine.layers for value in layer.reads if value in arrays}
    wide = {value: array.astype(np.float64) if value.dtype == "float32" else array for value, array in given.items()}
    for layer in () if isinstance(routine, Adapter) else routine.layers:
        wide.update(zip(layer.outputs, ops.evaluate(layer, wide, routine.machine.sizes)))
    return {value: wide[value] for value in routine.writes}


def assert_right(routine, results, arrays):
    """Against a float64 reference. A narrow routine is held to the error that it declares."""
    label = f"{routine.descriptor} {routine.params} {routine.layer.name}"
    for value, expected in wide_reference(routine, arrays).items():
        if routine.is_narrow():
            allowed = 3 * math.hypot(*(noise.size for noise in routine.noises()))
            assert relative_error(results[value], expected) < allowed, label
            assert np.abs(results[value] - expected).max() < 4 * allowed * np.abs(expected).max(), label
        else:
            tolerance = 1e-4 if routine.level == "faster" else 1e-5
            scale = np.sqrt(np.mean(np.square(expected, dtype=np.float64))) * (value.dtype == "float32")
            np.testing.assert_allclose(results[value], expected, tolerance, tolerance * scale, err_msg=label)
