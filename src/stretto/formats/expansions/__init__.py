"""Operators that are read as a few plainer ones, which the passes fuse again: Attention, RotaryEmbedding, and
ONNX Runtime's own fusions."""

from stretto.formats.expansions import attention, fusions, microsoft_attention, quantized, rotary  # noqa: F401
from stretto.formats.expansions.builder import EXPANSIONS, expand

__all__ = ["EXPANSIONS", "expand"]
