"""The fusions of ``com.microsoft`` that exported transformers hold."""

import numpy as np

from fuzzing.growth import maker, partner
from fuzzing.makers.images import divisor
from fuzzing.makers.sequences import DEPTHS
from fuzzing.oracle import MICROSOFT, need


def fusion(g, kind, *inputs, **attributes):
    need(all(array.size for x in inputs if x for array in x.arrays))  # Onnxruntime's kernels assume that.
    return g.op(kind, *inputs, domain=MICROSOFT, **attributes)


def padding_mask(g, batch, keys):
    """As ones and zeros, or as lengths."""
    need(np.min(keys))
    counts = np.broadcast_to(keys, len(g.trials))
    if g.chance(0.5):
        return g.fed([batch], lambda sizes, trial: g.rng.integers(counts[trial], size=sizes, dtype=np.int32) + 1)
    return g.fed([batch, keys], lambda sizes, _: np.int32(g.data(sizes, bool) | (np.arange(sizes[1]) == 0)))


@maker(0.8, (2, 3, 3), fixed=(-1,), since=12)
def fused_rows(g, x):
    width = x.shape[-1]
    skip, gain, shift, bias = partner(g, x.shape, broadcasts=0), *(g.weight(width) for _ in range(3))
    flips = {"transA": 0, "transB": g.randrange(2), "alpha": g.maybe(0.25)}
    columns = g.width()
    right = g.weight(*((columns, width) if flips["transB"] else (width, columns)), terms=width)
    return g.one_of(
        lambda: fusion(g, "SkipLayerNormalization", x, skip, gain, g.maybe(shift), g.maybe(bias), epsilon=1e-3),
        lambda: fusion(g, "SkipSimplifiedLayerNormalization", x, skip, gain, g.maybe(bias), epsilon=1e-3),
        lambda: fusion(g, g.one_of("BiasGelu", "FastGelu"), x, bias),
        lambda: fusion(g, g.one_of("Gelu", "FastGelu", "QuickGelu"), x),
        lambda: fusion(g, "FusedMatMul", x, right, **flips),
    )()


@maker(0.5, (3,), fixed=(-1,), since=12)
def projecting_attention(g, x):
    (batch, length, width), heads, depth = x.shape, g.randint(1, 4), g.choice(DEPTHS[:-2])
    weights, bias = g.weight(width, 3 * heads * depth, terms=width), g.weight(3 * heads * depth)
    mask, offset = g.maybe(padding_mask(g, batch, length)), g.input([g.one_of(1, batch), heads, length, length])
    options = {"num_heads": heads, "unidirectional": g.maybe(1, 0.3), "scale": g.maybe(0.2, 0.3)}
    return fusion(g, "Attention", x, weights, bias, mask, None, g.maybe(offset, 0.3), **options)


@maker(0.5, (3,), fixed=(-1,), since=12)
def multi_head_attention(g, q):
    (batch, _, width), keys = q.shape, g.size(40)
    heads = divisor(g, width)
    k, v = (g.input([batch, keys, n]) for n in (width, g.one_of(width, heads * g.choice(DEPTHS))))
    bias, mask = g.maybe(g.weight(2 * width + v.shape[-1])), g.maybe(padding_mask(g, batch, keys))
    return fusion(g, "MultiHeadAttention", q, k, v, bias, mask, num_heads=heads, scale=g.maybe(0.2, 0.3))


@maker(0.5, (3,), fixed=(-1,), since=12)
def grouped_attention(g, _):
    shared, depth, length, before = g.randint(1, 2), g.one_of(16, 32), g.one_of(1, g.size(20)), g.size(30, openness=1)
    heads, batch = shared * g.randint(1, 3), g.size(3) if length == 1 else 1
    q, k, v = (g.input([batch, length, count * depth]) for count in (heads, shared, shared))
    past = [g.input([batch, shared, before, depth]) for _ in range(2)]
    totals = np.broadcast_to(np.add(before, length), len(g.trials)).astype(np.int32)
    last, total = g.fed([batch], lambda n, i: np.full(n, totals[i] - 1)), g.fed([], lambda _, i: totals[i])
    options = {"num_heads": heads, "kv_num_heads": shared, "softcap": g.maybe(2.0, 0.2)}
    options["local_window_size"], tables = g.maybe(g.randint(2, 9), 0.3), []
    if g.chance(0.5):
        options |= {"do_rotary": 1, "rotary_interleaved": g.maybe(1)}
        tables = [g.constant(g.rng.uniform(-1, 1, (totals.max(), depth // 2))) for _ in range(2)]
    return fusion(g, "GroupQueryAttention", q, k, v, *past, last, total, *tables, results=3, **options)[::-1]
