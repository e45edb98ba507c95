"""Operations for which processors have instructions of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from stretto import system
from stretto.codegen.control import call, repeat_while, when
from stretto.codegen.function import current
from stretto.codegen.memory import VOID, Pointer, Variable, stack
from stretto.codegen.values import I32, Val, intrinsic

FLUSH_TO_ZERO, DENORMALS_ARE_ZERO = 0x8000, 0x40
CURRENT_ROUNDING = I32(4)
SPINS_BEFORE_YIELD = 2048


def wait_while(condition: Callable[[], Val]) -> None:
    """Spin, and now and then offer the core to another thread."""
    spins = Variable(0)
    with repeat_while(condition):
        if current().cpu.is_x86:
            current().call("llvm.x86.sse2.pause", VOID, [])
        spins.value += 1
        with when((spins.value % SPINS_BEFORE_YIELD).equals(0), likely=False):
            call("sched_yield")


def nanoseconds() -> Val:
    """The monotonic clock."""
    time = stack(2, "int64")
    call("clock_gettime", system.MONOTONIC_CLOCK, time.word())
    return time[0] * 1_000_000_000 + time[1]


def evict(line: Pointer) -> None:
    """Drop a line from every cache, where a program may do that."""
    cpu = current().cpu
    if cpu.is_x86:
        instruction = "clflushopt" if "+clflushopt" in cpu.features else "sse2.clflush"
        current().call(f"llvm.x86.{instruction}", VOID, [line.address()])


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Denormal operands are very slow on x86. The caller's mode is restored afterwards."""
    if not current().cpu.is_x86:
        yield
        return
    modes = stack(2, "int32")
    current().call("llvm.x86.sse.stmxcsr", VOID, [modes.address()])
    modes[1] = modes[0] | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO
    current().call("llvm.x86.sse.ldmxcsr", VOID, [(modes + 1).address()])
    yield
    current().call("llvm.x86.sse.ldmxcsr", VOID, [modes.address()])


def times_power_of_two(x: Val, exponent: Val) -> Val:
    """``x · 2^exponent`` for a whole float exponent within ±250."""
    if current().cpu.isa == "avx512" and x.lanes == 16:
        args = [x.ir, exponent.ir, x.ir, ir.IntType(16)(-1), CURRENT_ROUNDING]
        return x.like(current().call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, args))
    # Adding 1.5·2²³ leaves the integer in the low bits. Two halves keep each factor a normal number.
    whole = (exponent + 12582912.0).bits_as("int32") - 0x4B400000
    half = whole >> 1
    return x * ((half + 127) << 23).bits_as("float32") * ((whole - half + 127) << 23).bits_as("float32")


def count_bits(word: Val) -> Val:
    return intrinsic("ctpop", word)


def lowest_bit(word: Val) -> Val:
    """The position of the lowest bit that is set; there must be one."""
    return word.like(current().builder.cttz(word.ir, ir.IntType(1)(1)))
