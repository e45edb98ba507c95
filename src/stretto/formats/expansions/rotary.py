"""Rotary position embedding."""

from __future__ import annotations

from stretto.formats.expansions.builder import expansion
from stretto.ops.builder import Builder, Tensor, Unsupported


def rotate(b: Builder, x: Tensor, cos: Tensor, sin: Tensor, head_axis: int, interleaved: int, width: int = 0) -> Tensor:
    """Turn pairs among the first ``width`` numbers of each head, or among all. The tables are [batch, position, pair].

    (x₀, x₁) becomes (x₀, x₁)·cos + (x₁, x₀)·(−sin, sin), so the widened tables serve all layers and heads.
    """
    if width and width != x.fixed(3):
        return b.Concat(rotate(b, x.part(3, 0, width), cos, sin, head_axis, interleaved), x.part(3, width), axis=3)
    axis = -1 if interleaved else -2

    def widened(first: Tensor, second: Tensor) -> Tensor:
        return b.Concat(first.unsqueeze(axis), second.unsqueeze(axis), axis=axis).reshape(0, 0, -1).unsqueeze(head_axis)

    pairs = x.reshape(0, 0, 0, *((-1, 2) if interleaved else (2, -1)))
    swapped = b.Slice(pairs, [1], [-3], [axis], [-1]).reshape(0, 0, 0, -1)
    return x * widened(cos, cos) + swapped * widened(b.Neg(sin), sin)


@expansion("RotaryEmbedding", domain="")
def rotary_embedding(
    b: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions:
        cos, sin = b.Gather(cos, positions), b.Gather(sin, positions)
    if x.rank == 4:
        return rotate(b, x, cos, sin, 1, interleaved, rotary_embedding_dim)
    heads = x.reshape(0, 0, num_heads, -1) if num_heads else x.reshape(0, 0, -1, cos.size(2) * 2)
    return rotate(b, heads, cos, sin, 2, interleaved, rotary_embedding_dim).reshape(0, 0, -1)


@expansion("RotaryEmbedding")
def microsoft_rotary_embedding(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if scale != 1:
        raise Unsupported("a scale")
    if positions.rank < 2:  # Only the first position is given.
        positions = (positions + b.count(x.size(-2))).unsqueeze(0)
    return rotary_embedding(
        b,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
