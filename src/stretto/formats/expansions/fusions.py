"""ONNX Runtime's fusions of norms, activations and products."""

from __future__ import annotations

from typing import Any

import numpy as np

from stretto.formats.expansions.builder import expansion
from stretto.graph.dims import ceil_div
from stretto.ops.builder import Builder, Tensor, Unsupported

# The attributes that an activation's parameters stand for. Clip takes its two as inputs.
_ACTIVATIONS = dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Clip"), ()) | {
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@expansion("Gelu")
@expansion("BiasGelu")
def gelu(b: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return b.Gelu(x.plus(bias))


@expansion("FastGelu")
def fast_gelu(b: Builder, x: Tensor, bias: Tensor | None) -> Tensor:
    return b.Gelu(x.plus(bias), approximate="tanh")


@expansion("QuickGelu")
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * b.Sigmoid(x * alpha)


@expansion("SimplifiedLayerNormalization", domain="")
def simplified_norm(
    b: Builder, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return b.RMSNormalization(x, gain, axis=axis, epsilon=epsilon, stash_type=stash_type)


@expansion("SkipLayerNormalization")
def skip_norm(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = x.plus(bias) + skip
    return [b.LayerNormalization(total, gain, shift, epsilon=epsilon), None, None, total]


@expansion("SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    b: Builder, x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = x.plus(bias) + skip
    return [b.RMSNormalization(total, gain, epsilon=epsilon), None, None, total]


@expansion("EmbedLayerNormalization")
def embed_norm(
    b: Builder,
    words: Tensor,
    segments: Tensor | None,
    by_word: Tensor,
    by_position: Tensor,
    by_segment: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor | None]:
    total = b.Gather(by_word, words) + b.Gather(by_position, positions or b.count(words.size(1)))
    total = total.plus(segments and b.Gather(by_segment, segments))
    is_kept = b.Equal(mask or words * 0, 1).to(np.float32)
    lengths = b.ReduceSum(is_kept, [1], keepdims=0).to(np.int32)
    return [b.LayerNormalization(total, gain, shift, epsilon=epsilon), lengths if mask_index_type else None, total]


@expansion("FusedMatMul")
def fused_matmul(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(operand: Tensor, swaps_last: int, rows_come_first: int) -> Tensor:
        if not (swaps_last or rows_come_first) or (rank := operand.rank) < 2:
            return operand
        *batch, rows, columns = (*range(1, rank - 1), 0, rank - 1) if rows_come_first else range(rank)
        return operand.transpose(*batch, *((columns, rows) if swaps_last else (rows, columns)))

    return turned(x, transA, transBatchA) @ turned(y, transB, transBatchB) * alpha


@expansion("FusedGemm")
def fused_gemm(b: Builder, x: Tensor, y: Tensor, c: Tensor | None, *, activation: str = "", **attrs: Any) -> Tensor:
    own = {name.removeprefix("activation_"): attrs.pop(name) for name in list(attrs) if name.startswith("activation_")}
    return _activated(b, b.Gemm(x, y, c, **attrs), activation, **own)


@expansion("FusedConv")
def fused_conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attrs: Any,
) -> Tensor:
    y, bounds = b.Conv(x, w, bias, **attrs).plus(skip), activation_params if activation == "Clip" else ()
    return _activated(b, y, activation, *bounds, **dict(zip(_ACTIVATIONS.get(activation, ()), activation_params)))


def _activated(b: Builder, x: Tensor, activation: str, *bounds: float, **attrs: float) -> Tensor:
    if activation and not (activation in _ACTIVATIONS and set(attrs) <= set(_ACTIVATIONS[activation])):
        raise Unsupported(f"the activation {activation}({', '.join(attrs)})")
    return b.apply(activation, x, *bounds, **attrs) if activation else x


@expansion("MatMulNBits")
def matmul_with_packed_weights(
    b: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    groups: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The weights are unpacked once. The product has the input's precision, which meets every accuracy level."""

    def by_column(tensor: Tensor, count: int) -> np.ndarray:
        if (array := tensor.value.constant) is None:
            raise Unsupported("weights that are not constant")
        if array.dtype == np.uint8:
            array = array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        if N < 1 or array.size % N or not 0 <= array.size // N - count < 8 // bits:
            raise Unsupported("weights that do not match K, N and block_size")
        return array.reshape(N, -1)[:, :count].astype(np.float32).reshape(N, blocks, -1)

    if groups or bits not in (2, 4, 8) or min(K, block_size) < 1:
        raise Unsupported("g_idx" if groups else f"K={K} in blocks of {block_size} numbers of {bits} bits")
    blocks = ceil_div(K, block_size)
    zero = by_column(zero_points, blocks) if zero_points else 1 << bits - 1
    weights = (by_column(packed, blocks * block_size) - zero) * by_column(scales, blocks)
    return (x @ b.constant(weights.reshape(N, -1)[:, :K].T, x.dtype)).plus(bias)
