"""Routines for the processor, a file for each algorithm. Importing a file registers its routines."""

from stretto.routines.cpu import (  # noqa: F401
    attention,
    chain,
    creation,
    depthwise,
    elementwise,
    gather,
    gemm,
    grid_sample,
    matmul,
    movement,
    narrow_gemm,
    normalization,
    pad,
    pooling,
    recurrent,
    reduction,
    resize,
    stem,
    top_k,
    winograd,
)
