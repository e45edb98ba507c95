"""Weights that were trained in 16 bits and saved in 32. Storing them in 16 again loses nothing, and a product with
few rows, which only waits for its weights, takes half the time."""

from __future__ import annotations

import numpy as np

from stretto.codegen.cpu import Cpu
from stretto.codegen.values import Val

FEW_ROWS = 10  # With more, the paired product's arithmetic saves more time than this does.


def suits_halves(weights: np.ndarray, cpu: Cpu) -> bool:
    sample = weights[:: max(1, len(weights) // 7)]
    return weights.nbytes > cpu.l2 // 4 and all(halved(part, cpu) is not None for part in (sample, weights))


def halved(weights: np.ndarray, cpu: Cpu) -> np.ndarray | None:
    """The same float32 numbers as float16, or as the upper halves of their bits, if either is exact."""
    bits = weights.view(np.uint32)
    if not (bits & 0xFFFF).any():
        return (bits >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        narrow = weights.astype(np.float16)
    return narrow if cpu.converts_float16 and np.array_equal(narrow, weights) else None


def widened(stored: Val) -> Val:
    """A vector of weights as float32, unless they are words of several terms."""
    if stored.dtype == "uint16":
        return (stored.to("uint32") << 16).bits_as("float32")
    return stored.to("float32") if stored.dtype in ("int8", "int16", "float16") else stored
