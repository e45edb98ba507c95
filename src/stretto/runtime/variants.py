"""A graph's general program, and the few more that unusual inputs need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stretto import system
from stretto.errors import ModelError
from stretto.runtime.executable import Executable, ShapeNotCovered
from stretto.runtime.program import Program

MOST_SPECIAL = 4
Specialize = Callable[[Sequence[Any], Sequence[int], bool], Program]
"""Compiles a program for these inputs and inherited sizes: for exactly those sizes, or for as many more as it can."""
Link = Callable[[Program, int], Executable]


class Variants:
    """Runs inputs on the first program that takes them."""

    def __init__(self, general: Program | None, threads: int, specialize: Specialize, link: Link = Executable) -> None:
        self._general = [] if general is None else [link(general, threads)]
        self.executables, self._link = self._general, link
        self._threads, self._specialize, self._compiling = threads, specialize, system.thread_lock()

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None, inherited: Sequence[int] = ()
    ) -> list[Any]:
        for executable in (tried := self.executables):
            try:
                return executable.run(inputs, outputs, inherited)
            except ShapeNotCovered:
                continue
        with self._compiling:
            if self.executables is tried:
                return self._run_new(inputs, outputs, inherited)
        return self.run(inputs, outputs, inherited)

    def reset(self) -> None:
        for executable in self.executables:
            for reset in executable.program.resets:
                reset()

    def _run_new(self, inputs: Sequence[Any], outputs: Sequence[Any] | None, inherited: Sequence[int]) -> list[Any]:
        for is_exact in (False, True):
            executable = self._link(self._specialize(inputs, inherited, is_exact), self._threads)
            try:
                results = executable.run(inputs, outputs, inherited)
            except ShapeNotCovered as error:
                cause = error
                continue
            special = [executable, *self.executables[len(self._general) :]]
            self.executables = self._general + special[:MOST_SPECIAL]
            return results
        raise ModelError(f"the model's shapes contradict each other: {cause}")
