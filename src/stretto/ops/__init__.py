"""What each operator means: its shape and type rule, and its NumPy reference."""

from stretto.ops import (
    control,
    convolution,
    creation,
    elementwise,
    fused,
    indexing,
    linear,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    resize,
    spread,
    windows,
)
from stretto.ops.elementwise import ELEMENTWISE
from stretto.ops.evaluation import evaluate, run_reference, trace_reference

__all__ = [
    "ELEMENTWISE",
    "control",
    "convolution",
    "creation",
    "elementwise",
    "evaluate",
    "fused",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "pooling",
    "quantization",
    "recurrent",
    "reduction",
    "resize",
    "run_reference",
    "spread",
    "trace_reference",
    "windows",
]
