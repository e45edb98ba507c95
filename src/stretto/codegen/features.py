"""The optional instructions that generated code may use, and where a processor reports that it has them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

AT_HWCAP, AT_HWCAP2 = 16, 26
"""On Arm, Linux reports features in these words of the auxiliary vector."""

LEAF_1_ECX, LEAF_7_EBX, LEAF_7_ECX, LEAF_7_1_EAX, EXTENDED_ECX, XCR0 = range(6)
"""On x86, CPUID reports them in five words, and XCR0 tells which registers the system saves."""


@dataclass(frozen=True)
class Architecture:
    """``bits`` has, by LLVM's name for a feature, the bits that must be set in each word. Every supported processor
    has the ``baseline`` features, and ``extensions`` are what a user can name beyond them."""

    triple: str
    bits: Mapping[str, Mapping[int, int]]
    baseline: tuple[str, ...]
    extensions: Mapping[str, tuple[str, ...]]


def _in_word(word: int, **positions: int) -> dict[str, dict[int, int]]:
    return {name.replace("_", "."): {word: 1 << position} for name, position in positions.items()}


ARM = Architecture(
    "aarch64-linux-gnu",
    {
        **_in_word(AT_HWCAP, neon=1, lse=8, dotprod=20),
        **_in_word(AT_HWCAP2, i8mm=13),
        "fullfp16": {AT_HWCAP: 0b11 << 9},
    },
    baseline=("neon",),
    extensions={"dotprod": ("dotprod",), "i8mm": ("i8mm",), "fp16": ("fullfp16",), "lse": ("lse",)},
)

_AVX2 = "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
X86 = Architecture(
    "x86_64-linux-gnu",
    {
        **_in_word(LEAF_1_ECX, sse3=0, ssse3=9, fma=12, sse4_1=19, sse4_2=20, movbe=22, popcnt=23, f16c=29),
        **_in_word(LEAF_7_EBX, bmi=3, avx2=5, bmi2=8, avx512dq=17, avx512cd=28, avx512bw=30, avx512vl=31),
        **_in_word(LEAF_7_ECX, avx512vbmi=1, avx512vnni=11),
        **_in_word(LEAF_7_1_EAX, avxvnni=4, avx512bf16=5),
        **_in_word(EXTENDED_ECX, lzcnt=5),
        "avx": {LEAF_1_ECX: 1 << 28, XCR0: 0b110},
        "avx512f": {LEAF_7_EBX: 1 << 16, XCR0: 0b111 << 5},
    },
    baseline=("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"),
    extensions={
        "avx2": _AVX2,
        "avxvnni": (*_AVX2, "avxvnni"),
        "avx512": _AVX512,
        "avx512vnni": (*_AVX512, "avx512vnni"),
        "avx512bf16": (*_AVX512, "avx512bf16"),
    },
)

ARCHITECTURES = {"aarch64": ARM, "x86_64": X86}
"""By the first part of a triple."""
