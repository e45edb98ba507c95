"""The weights file. It has no structure of its own: the object file knows its length and its checksum."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.codegen.control import loop
from stretto.codegen.memory import Pointer, Variable
from stretto.codegen.values import Val, as_value, constant
from stretto.runtime.program import Program

WORD_BYTES = 8
CHUNK_WORDS = 1 << 16


class Weights:
    """A program's packed weights, and then the default values of its inputs, each at ``default_offsets[name]``."""

    def __init__(self, program: Program) -> None:
        arrays = [program.weights, *(np.frombuffer(array.tobytes(), np.uint8) for array in program.defaults.values())]
        self.chunks = [np.pad(data, (0, rest)) if (rest := -len(data) % WORD_BYTES) else data for data in arrays]
        _, *starts, self.size = np.cumsum([0, *map(len, self.chunks)]).tolist()
        self.default_offsets = dict(zip(program.defaults, starts))

    def are_at(self, data: Pointer) -> Val:
        """Emit the test of whether this memory holds them."""
        words, total = data.as_type("uint64"), Variable(constant(0, "uint64"))
        for position in loop(self.size // WORD_BYTES):
            total.value += _mixed(words[position], as_value(position).to("uint64"))
        return total.value.equals(self._checksum())

    def _checksum(self) -> int:
        total = position = 0
        for chunk in self.chunks:
            for words in np.split(chunk.view(np.uint64), range(CHUNK_WORDS, len(chunk) // WORD_BYTES, CHUNK_WORDS)):
                total += int(_mixed(words, np.arange(position, position + len(words), dtype=np.uint64)).sum())
                position += len(words)
        return total % 2**64


def _mixed(words: Any, positions: Any) -> Any:
    """For arrays and kernel values alike. Each step can be undone, so a change to one word always changes the sum."""
    mixed = (words + positions * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 29)) * 0x94D049BB133111EB
    return mixed ^ (mixed >> 32)
