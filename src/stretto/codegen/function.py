"""The function that is being written. Every operation of the kernel language appends to it."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from llvmlite import ir

from stretto import system
from stretto.codegen.cpu import Cpu

WORD = ir.IntType(64)


class Function:
    """A native function from 64-bit words (integers or addresses) to a word, alone in its module."""

    text: str
    """Its LLVM assembly, once it is written."""

    def __init__(self, cpu: Cpu, arity: int) -> None:
        self.cpu = cpu
        self.module = ir.Module()
        self.definition = ir.Function(self.module, ir.FunctionType(WORD, [WORD] * arity), "entry")
        # Functions for different processors may share an object file. llvmlite's `add` knows no such attributes.
        self.definition.attributes.update(
            ["nounwind", f'"tune-cpu"="{cpu.model}"', f'"target-features"="{cpu.features}"']
        )
        self.prologue = ir.IRBuilder(self.definition.append_basic_block())
        self.builder = ir.IRBuilder(self.definition.append_basic_block())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The garbage collector waits until the instructions are dropped, or it would walk them again and again."""
        token = _current.set(self)
        if gc.isenabled():
            _pausing.add(self)
        gc.disable()
        try:
            yield
            self.prologue.branch(self.definition.blocks[1])
            if not self.builder.block.is_terminated:
                self.builder.ret(WORD(0))
            self.text = str(self.module)
            del self.module, self.definition, self.prologue, self.builder
        finally:
            _current.reset(token)
            if self in _pausing:
                gc.enable()
                _pausing.remove(self)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Put straight-line code at the function's start, so that its results can be used anywhere."""
        body, self.builder = self.builder, self.prologue
        try:
            yield
        finally:
            self.builder = body

    def call(self, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        """Call an intrinsic or an imported function."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.builder.call(self.module.globals[name], args)


_current: ContextVar[Function] = ContextVar("function")
current = _current.get
_pausing: set[Function] = set()
"""Those that have paused the garbage collector. In a forked child, nobody will finish them."""


def _resume_collecting() -> None:
    if _pausing:
        gc.enable()
        _pausing.clear()


system.after_fork(_resume_collecting)
