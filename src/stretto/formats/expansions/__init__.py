"""Operators that are read as a few plainer ones, which the passes fuse again: Attention, RotaryEmbedding, and
ONNX Runtime's own fusions."""

from stretto.formats.expansions import attention, fusions, microsoft_attention, rotary  # noqa: F401 (they register)
from stretto.formats.expansions.builder import EXPANSIONS, expand

__all__ = ["EXPANSIONS", "expand"]
