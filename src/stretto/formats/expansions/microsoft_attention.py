"""ONNX Runtime's attention operators."""

from __future__ import annotations

import math

import numpy as np
from ml_dtypes import finfo

from stretto.formats.expansions.attention import appended, distances, merge_heads, mix, scores_of, split_heads
from stretto.formats.expansions.builder import expansion
from stretto.formats.expansions.rotary import rotate
from stretto.ops.builder import Builder, Size, Tensor, Unsupported


@expansion("Attention")
def attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    q, k, v = _thirds((x @ weights).plus(bias), -1, *qkv_hidden_sizes[:2])
    past_key, past_value = (past and past.pick(0, index) for index in range(2))
    y, *present = multi_head_attention(
        *(b, q, k, v, None, mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )
    return [y] if len(set(qkv_hidden_sizes)) > 1 else [y, b.Concat(*(part.unsqueeze(0) for part in present), axis=0)]


@expansion("MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    if not k or not v:
        raise Unsupported("packed keys and values")
    q_bias, k_bias, v_bias = _thirds(bias, 0, q.size(2), q.size(2)) if bias else (None, None, None)
    q = split_heads(q.plus(q_bias), num_heads)
    if k.rank == 3:  # Otherwise they come from a cache, and have their bias.
        k, v = split_heads(k.plus(k_bias), num_heads), split_heads(v.plus(v_bias), num_heads)
    k, v = appended(b, past_key, k), appended(b, past_value, v)
    shift = mask and b.Where(_kept_keys(b, mask, k), b.constant(0, q.dtype), mask_filter_value)
    if unidirectional:  # A single query sees every key.
        offset = b.Where(b.Equal(q.size(2), 1), k.size(2), past_key.size(2) if past_key else 0)
        shift = b.Where(distances(b, q, k, offset) >= 0, shift or b.constant(0, q.dtype), float(finfo(q.dtype).min))
    logits = scores_of(b, q, k, scale or None).plus(attention_bias).plus(shift)
    return [merge_heads(mix(b, b.Softmax(logits, axis=-1), v)), k, v]


def _kept_keys(b: Builder, mask: Tensor, k: Tensor) -> Tensor:
    if mask.rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise Unsupported(f"a mask of rank {mask.rank}")
    # The end of each sequence, which may be followed by the start of each.
    bounds = b.Concat(mask, mask * 0, axis=0).to(np.int64).reshape(-1, k.size(0), 1, 1, 1)
    positions = b.count(k.size(2))
    return (positions < bounds.pick(0, 0)) & (positions >= bounds.pick(0, 1))


@expansion("GroupQueryAttention")
def group_query_attention(
    b: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    smooth_softmax: int = -1,
) -> list[Tensor]:
    """Sequences are padded at their ends, so the new keys of each follow its own past."""
    if not causal or smooth_softmax == 1:
        raise Unsupported("smooth_softmax=1" if causal else "causal=0")
    if k and v:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    else:
        q, k, v = _thirds(split_heads(q, num_heads + 2 * kv_num_heads), 1, num_heads, kv_num_heads)
    length, total = q.size(2), b.Reshape(total_length.to(np.int64), []).to(np.int64)
    lengths = last_positions.to(np.int64).reshape(-1, 1) + 1
    starts = b.Where(b.Equal(length, total), 0, lengths - length)
    if do_rotary:
        if not cos or not sin or not (pairs := cos.fixed(1)):
            raise Unsupported("no rotary tables of a fixed width")
        cos, sin = (b.Gather(table, positions or starts + b.count(length)) for table in (cos, sin))
        q, k = (rotate(b, x, cos, sin, 1, rotary_interleaved, 2 * pairs) for x in (q, k))
    if past_key and past_value:
        k, v = (_cache(b, past, x, starts, total) for past, x in ((past_key, k), (past_value, v)))
    before = distances(b, q, k, starts.unsqueeze(2, 3))
    is_seen = (before >= 0) & (before < local_window_size) if local_window_size >= 0 else before >= 0
    if attention_bias:
        attention_bias = b.Pad(attention_bias, [0, k.size(2) - attention_bias.size(3)], None, [3])
    scores = scores_of(b, q, k, scale or None, softcap).plus(attention_bias)
    return [merge_heads(mix(b, b.Softmax(b.Where(is_seen, scores, -math.inf), axis=-1), v)), k, v]


def _cache(b: Builder, past: Tensor, new: Tensor, starts: Tensor, total: Tensor) -> Tensor:
    """The past up to each sequence's start, then the new rows, then zeros, in no less room than the past has."""
    batch, heads, length, room = new.size(0), new.size(1), new.size(2), past.size(2)
    zeros = b.Expand(b.constant(0, new.dtype), [batch, heads, 1, new.size(3)])
    places = b.count(b.Max(total, room))
    rows = b.Where(places < starts, places, b.Min(places - starts, length) + room).unsqueeze(1)
    firsts = (b.count(batch * heads) * (room + length + 1)).reshape(batch, heads, 1)
    return b.Gather(b.Concat(past, new, zeros, axis=2).reshape(-1, new.size(3)), firsts + rows)


def _thirds(x: Tensor, axis: int, *sizes: Size) -> tuple[Tensor, Tensor, Tensor]:
    """Three parts, given the sizes of the first two unless all are equal."""
    first, second = sizes or (x.size(axis) / 3,) * 2
    return x.part(axis, 0, first), x.part(axis, first, first + second), x.part(axis, first + second)
