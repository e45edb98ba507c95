"""What the code generator needs to know about a processor."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from stretto import system
from stretto.errors import OptionError

LINE = 64
"""Bytes in a cache line."""


@dataclass(frozen=True)
class InstructionSet:
    """``lanes`` counts float32 elements in a vector register. ``hides`` has the prefixes of features it lacks."""

    name: str
    lanes: int
    registers: int
    needs: tuple[str, ...] = ()
    hides: tuple[str, ...] = ()


INSTRUCTION_SETS = (
    InstructionSet("avx512", 16, 32, needs=("avx512f", "avx512vl", "avx512bw", "avx512dq")),
    InstructionSet("avx2", 8, 16, needs=("avx2", "fma"), hides=("avx512", "avx10", "amx", "evex")),
    InstructionSet("generic", 4, 16, hides=("avx", "amx", "evex", "fma", "f16c", "vaes", "vpclmul", "xop")),
)


@dataclass(frozen=True)
class Cpu:
    """A processor under one instruction set. Cache sizes are in bytes; ``l1`` and ``l2`` are one core's."""

    isa: str
    lanes: int
    registers: int
    triple: str
    model: str
    features: str
    l1: int
    l2: int
    l3: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_adders(self) -> bool:
        """Whether vector additions run beside the multiply-adds, on pipes of their own. This only steers guesses."""
        return self.model.startswith("znver")

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features

    def outgrows_caches(self, weight_bytes: int) -> bool:
        """Whether a model's weights come from memory in every run."""
        return weight_bytes > self.l3 // 2

    @property
    def has_masks(self) -> bool:
        """Whether loading or storing part of a vector costs no more than the whole."""
        return self.isa == "avx512"


@functools.cache
def host(isa: str | None = None) -> Cpu:
    """This processor, with the best instruction set that it has and that is no wider than ``isa``."""
    names = [candidate.name for candidate in INSTRUCTION_SETS]
    if isa is not None and isa not in names:
        raise OptionError(f"isa must be one of {', '.join(names)}, not {isa!r}")
    with system.fork_lock:
        import llvmlite.binding as llvm  # A cached load does without it.

        present, triple, model = llvm.get_host_cpu_features(), llvm.get_process_triple(), llvm.get_host_cpu_name()
    allowed = INSTRUCTION_SETS[names.index(isa or names[0]) :]
    best = next(candidate for candidate in allowed if all(present.get(feature) for feature in candidate.needs))
    enabled = {name: on and not name.startswith(best.hides) for name, on in present.items()}
    # Enabling a feature enables those that it builds on, so the disabled ones come last.
    features = ",".join(sorted(("+" if on else "-") + name for name, on in enabled.items()))
    caches = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20} | system.cache_sizes()
    return Cpu(best.name, best.lanes, best.registers, triple, model, features, caches[1], caches[2], caches[3])
