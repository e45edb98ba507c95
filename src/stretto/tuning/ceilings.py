"""This machine's measured peak of arithmetic and bandwidth, from which a step's floor follows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stretto import system
from stretto.codegen.control import loop
from stretto.codegen.cpu import LINE
from stretto.codegen.memory import Variable
from stretto.codegen.values import fma
from stretto.graph import Node, Value, dims
from stretto.routines.forward import Forward
from stretto.routines.layout import FIRST
from stretto.routines.routine import Machine, Routine
from stretto.runtime import cache
from stretto.runtime.executable import Executable, Frame
from stretto.tuning.assembly import assemble

CHAINS, STEPS, STREAMS = 12, 50_000, 4


@dataclass(frozen=True)
class Ceilings:
    """Per second, on all threads: operations, and bytes read from the shared cache and from memory."""

    operations: float
    cache_bytes: float
    memory_bytes: float

    def floor(self, step: Routine, weights_are_cold: bool) -> float:
        cold = step.weight_bytes() if weights_are_cold else 0
        moving = cold / self.memory_bytes + (step.traffic() - cold) / self.cache_bytes
        return max(step.operations() * step.itemsize() / 4 / self.operations, moving)


def measure_ceilings(machine: Machine) -> Ceilings:
    key = cache.key_of("ceilings", machine.cpu, machine.threads)
    if entry := cache.fetch(key):
        return Ceilings(*entry[0])
    probe = _Probe(machine)
    frame = Frame(Executable(assemble([probe], [*probe.reads.items()], [], machine), machine.threads))
    data = system.allocate(min(4 * machine.cpu.l3, 1 << 28)).view(np.float32)
    data[:] = 1
    cached = data[: min(machine.threads * machine.cpu.l2, machine.cpu.l3 // 8)]
    near, far = (np.min([frame.time([array]) for _ in range(n)], axis=0) for array, n in ((cached, 30), (data, 5)))
    operations = 2 * machine.threads * STEPS * CHAINS * machine.cpu.lanes
    figures = [operations / near[0], cached.nbytes / near[1], data.nbytes / far[1]]
    cache.store(key, figures)
    return Ceilings(*figures)


class _Probe(Routine):
    def __init__(self, machine: Machine) -> None:
        self.data = Value("data", np.dtype(np.float32), (dims.symbol("size"),))
        super().__init__([Node("Probe", [self.data], [])], machine)
        self.reads = {self.data: FIRST}

    def compile(self, forward: Forward) -> None:
        threads, lanes = self.machine.threads, self.cpu.lanes
        with forward.kernel("multiply", threads) as kernel:
            data = kernel.read(self.data).data
            x, totals = data.load(), [Variable((data + chain).load()) for chain in range(CHAINS)]
            for _ in loop(STEPS):
                for total in totals:
                    total.value = fma(x, x, total.value)
            kernel.scratch(lanes).store(sum((total.value for total in totals), x))
        with forward.kernel("read", threads) as kernel:
            array = kernel.read(self.data)
            share = array.shape[0] // (threads * STREAMS * LINE) * LINE
            totals = [Variable(array.data.load()) for _ in range(STREAMS)]
            for offset in loop(0, share, LINE // 4):
                for stream, total in enumerate(totals):
                    total.value += array.at((kernel.task * STREAMS + stream) * share + offset).load()
            kernel.scratch(lanes).store(sum((total.value for total in totals), array.data.load()))
