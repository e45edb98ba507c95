"""What the code generator needs to know about a processor."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stretto import system
from stretto.codegen.features import ARCHITECTURES, ARM, X86, Architecture
from stretto.errors import OptionError

LINE = 64
"""Bytes in a cache line."""
TYPICAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}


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
    InstructionSet("neon", 4, 32, needs=("neon",)),
    InstructionSet(
        "generic",
        4,
        16,
        hides=("avx", "amx", "evex", "fma", "f16c", "vaes", "vpclmul", "xop", "dotprod", "i8mm", "fullfp16"),
    ),
)


@dataclass(frozen=True)
class Cpu:
    """A processor under one instruction set. Code uses only its ``features``, and is scheduled for its ``model``.
    Cache sizes are in bytes; ``l1`` and ``l2`` are one core's."""

    isa: str
    lanes: int
    registers: int
    triple: str
    model: str
    features: str
    l1: int
    l2: int
    l3: int

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def name(self) -> str:
        """As in a plan."""
        return f"{self.model}/{self.isa}"

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.triple.partition("-")[0]]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take a factor from one lane of a register, which saves broadcasting it."""
        return self.isa == "neon"

    @property
    def has_adders(self) -> bool:
        """Whether vector additions run beside the multiply-adds, on pipes of their own. This only steers guesses."""
        return self.model.startswith("znver")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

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
    with system.fork_lock:
        import llvmlite.binding as llvm  # A cached load does without it.

        present, triple, model = llvm.get_host_cpu_features(), llvm.get_process_triple(), llvm.get_host_cpu_name()
    is_arm, names = triple.startswith("aarch64"), [candidate.name for candidate in INSTRUCTION_SETS]
    if isa not in (None, *(known := [name for name in names if is_arm or name != "neon"])):
        raise OptionError(f"isa must be one of {', '.join(known)}, not {isa!r}")
    if is_arm:  # LLVM does not look for these.
        present = {
            name: all(system.auxiliary_word(word) & mask == mask for word, mask in bits.items())
            for name, bits in ARM.bits.items()
        }
    return _described(triple, model, present, TYPICAL_CACHES | system.cache_sizes(), names.index(isa or names[0]))


def portable(cpu: Cpu) -> Cpu:
    """Without the features that exported code cannot check for, and has no use for."""
    return replace(cpu, features=",".join(f"+{name}" for name in cpu.architecture.bits if cpu.has(name)))


def target(triple: str, extensions: Sequence[str] = ()) -> Cpu:
    """A typical processor of an architecture, with its baseline features and these extensions."""
    architectures = {architecture.triple: architecture for architecture in ARCHITECTURES.values()}
    if (architecture := architectures.get(triple)) is None:
        raise OptionError(f"target must be one of {', '.join(architectures)}, not {triple!r}")
    if architecture is X86 and not host().is_x86:
        raise OptionError(f"the target {triple} needs an x86 machine, since llvmlite assembles only for its own")
    known = architecture.extensions
    if unknown := [name for name in extensions if name not in known]:
        raise OptionError(f"{triple} has no feature {unknown[0]!r}; its features are {', '.join(known)}")
    features = [*architecture.baseline, *(feature for name in extensions for feature in known[name])]
    return _described(triple, "generic", dict.fromkeys(features, True), TYPICAL_CACHES)


def _described(triple: str, model: str, present: Mapping[str, bool], caches: Mapping[int, int], widest: int = 0) -> Cpu:
    best = next(isa for isa in INSTRUCTION_SETS[widest:] if all(present.get(feature) for feature in isa.needs))
    enabled = {name: on and not name.startswith(best.hides) for name, on in present.items()}
    # Enabling a feature enables those that it builds on, so the disabled ones come last.
    features = ",".join(sorted(("+" if on else "-") + name for name, on in enabled.items()))
    return Cpu(best.name, best.lanes, best.registers, triple, model, features, caches[1], caches[2], caches[3])
