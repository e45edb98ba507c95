"""The standard Attention operator, and the parts that ONNX Runtime's attentions share with it."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from stretto.formats.expansions.builder import expansion
from stretto.ops.builder import Builder, Size, Tensor, Unsupported


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, position, head · depth] to [batch, head, position, depth]."""
    return x.reshape(0, 0, heads, -1).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def appended(b: Builder, past: Tensor | None, x: Tensor) -> Tensor:
    return b.Concat(past, x, axis=2) if past else x


def distances(b: Builder, q: Tensor, k: Tensor, offset: Size) -> Tensor:
    """How far each key lies before each query, if the first query has the position ``offset``."""
    return b.count(q.size(2)).unsqueeze(1) + offset - b.count(k.size(2))


def scores_of(b: Builder, q: Tensor, k: Tensor, scale: float | None, softcap: float = 0.0) -> Tensor:
    factor = 1 / b.Sqrt(q.size(3).to(np.float32)).to(q.dtype) if scale is None else scale
    scores = q @ _for_each_head(b, k, q).transpose(0, 1, 3, 2) * factor
    return b.Tanh(scores / softcap) * softcap if softcap > 0 else scores


def mix(b: Builder, weights: Tensor, v: Tensor) -> Tensor:
    return weights @ _for_each_head(b, v, weights)


def _for_each_head(b: Builder, x: Tensor, like: Tensor) -> Tensor:
    if x.fixed(1) is not None and x.fixed(1) == like.fixed(1):
        return x
    repeated = b.Expand(x.unsqueeze(2), [like.size(1) / x.size(1), 1, 1])
    return repeated.reshape(0, like.size(1), x.size(2), x.size(3))


@expansion("Attention", domain="")
def attention(
    b: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lengths: Tensor | None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = TensorProto.FLOAT,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor | None]:
    is_flat = q.rank == 3
    if q.dtype != np.float32 or v.dtype != np.float32 or softmax_precision != TensorProto.FLOAT:
        raise Unsupported("another precision")
    if is_flat != bool(q_num_heads and kv_num_heads) or bool(past_key) != bool(past_value) or (past_key and lengths):
        raise Unsupported("inputs that do not go together")
    if is_flat:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = appended(b, past_key, k), appended(b, past_value, v)

    lengths = lengths and lengths.unsqueeze(1, 2, 3)
    offset = past_key.size(2) if past_key else lengths - q.size(2) if lengths else 0
    conditions = [b.count(k.size(2)) < lengths] if lengths else []
    if is_causal or right_window_size >= 0:
        conditions.append(distances(b, q, k, offset) >= (0 if is_causal else -right_window_size))
    if left_window_size >= 0:
        conditions.append(distances(b, q, k, offset) <= left_window_size)
    bias = mask and _bias(b, mask, k)
    if conditions:
        bias = b.Where(reduce(Tensor.__and__, conditions), bias or b.constant(0, np.float32), -math.inf)

    scores = scores_of(b, q, k, scale, softcap)
    logits = scores.plus(bias)
    weights = b.Softmax(logits, axis=-1)
    y = mix(b, weights, v)
    if bias and (mask or lengths or left_window_size >= 0):  # A query that may see no key gives zeros.
        is_blind = b.Equal(
            b.ReduceMax(bias.unsqueeze(*range(4 - bias.rank)) if bias.rank < 4 else bias, [3]), -math.inf
        )
        weights = b.Where(is_blind, 0, weights)
        y = b.Where(is_blind.transpose(0, 2, 1, 3), 0, y.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    shown = {0: None if softcap else scores, 1: scores, 2: logits, 3: weights}.get(qk_matmul_output_mode)
    return [merge_heads(y) if is_flat else y, k, v, shown]


def _bias(b: Builder, mask: Tensor, k: Tensor) -> Tensor:
    """The mask as numbers to add. From operator set 24 it may end before the keys do."""
    bias = b.Where(mask, b.constant(0, np.float32), -math.inf) if mask.dtype == bool else mask.to(np.float32)
    if b.opset < 24 or (mask.fixed(-1) is not None and mask.fixed(-1) == k.fixed(2)):
        return bias
    return b.Pad(bias, [0, k.size(2) - mask.size(-1)], -math.inf, [-1])
