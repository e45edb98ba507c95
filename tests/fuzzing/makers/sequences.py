"""Attention in its many spellings, rotary embeddings and recurrent layers."""

import numpy as np

from fuzzing.growth import indices, maker, partner, replaced
from fuzzing.makers.elementwise import either_way
from fuzzing.makers.images import divisor
from fuzzing.makers.rows import project
from fuzzing.oracle import need
from fuzzing.tensors import least

DEPTHS = (1, 2, 4, 8, 8, 12, 16, 17, 24, 32, 64)


def heads_of(g, x, heads, perm=(0, 2, 1, 3)):
    return g.Transpose(g.Reshape(x, shape=[0, 0, heads, x.shape[-1] // heads]), perm=perm)


def mask_for(g, shape, dtype=np.float32):
    """It broadcasts to the scores, and never hides the first key."""
    shape = [size if g.chance(0.6) else 1 for size in shape[:-1]][g.randint(0, len(shape) - 2) :] + shape[-1:]
    hidden = g.one_of(-1e4, -np.inf, np.finfo(np.float32).min)

    def fill(sizes, _):
        keep = g.data(sizes, bool)
        keep[..., :1] = True
        return keep if dtype is bool else np.where(keep, g.data(sizes), hidden).astype(dtype)

    return g.fed(shape, fill)


def attend(g, q, keys_transposed, v):
    scale, place = g.one_of(0.125, 0.3), g.one_of("q", "k", "scores", "scores", "divide")
    scores = (q * scale if place == "q" else q) @ (keys_transposed * scale if place == "k" else keys_transposed)
    scores = scores * scale if place == "scores" else scores / (1 / scale) if place == "divide" else scores
    scores = g.one_of(
        lambda: scores,
        lambda: either_way(g, "Add", scores, mask_for(g, scores.shape)),
        lambda: either_way(g, "Add", scores, partner(g, scores.shape)),
        lambda: g.Where(mask_for(g, scores.shape, bool), scores, -1e4),
    )()
    weights = g.Softmax(scores, axis=scores.rank - (2 if g.chance(0.05) else 1))
    if g.chance(0.1):
        weights = g.Where(g.IsNaN(weights), 0, weights)
    return [weights, weights @ v] if g.chance(0.05) else [weights @ v]


@maker(1.2, (3,), fixed=(-1,))
def attention_block(g, x):
    heads, depth = g.randint(1, 4), g.choice(DEPTHS[:-2])
    memory = g.input(replaced(x.shape, 1, g.size(40))) if g.chance(0.2) else x
    if g.chance(0.4):
        q, k, v = g.Split(project(g, x, 3 * heads * depth), split=[heads * depth] * 3, axis=2, results=3)
    else:
        q, k, v = (project(g, source, heads * depth) for source in (x, memory, memory))
    q, k, v = (heads_of(g, y, heads) for y in (q, k, v))
    caches = []
    if g.chance(0.25):
        past = replaced(k.shape, 2, g.size(20, openness=1))
        k, v = caches = [g.Concat(g.input(past), y, axis=2) for y in (k, v)]
    *weights, y = attend(g, q, g.Transpose(k, perm=[0, 1, 3, 2]), v)
    y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), shape=[0, 0, heads * depth])
    return [*caches, *weights, g.Gather(y, indices=0, axis=1) if g.chance(0.2) else y]


@maker(1.2, (2, 3, 4, 4))
def attention(g, q):
    *batch, _, depth = q.shape
    batch, count = [size if g.chance(0.85) else 1 for size in batch], g.size(g.one_of(9, 40, 140))
    k, v = (partner(g, [*batch, count, width], broadcasts=0) for width in (depth, g.one_of(depth, g.choice(DEPTHS))))
    return attend(g, q, g.Transpose(k, perm=[*range(len(batch)), q.rank - 1, q.rank - 2]), v)


@maker(5, (3, 4), fixed=(-1,), since=23)
def attention_operator(g, q):
    batch, length, count = q.shape[0], q.shape[-2], g.size(g.one_of(9, 70))
    heads = divisor(g, q.shape[-1]) if q.rank == 3 else q.shape[1]
    need(isinstance(heads, int) and least(count) and all(array.size for array in q.arrays))
    shared, depth = divisor(g, heads), q.shape[-1] // (heads if q.rank == 3 else 1)
    widths = depth, g.one_of(depth, g.choice(DEPTHS))
    k, v = (g.input([batch, count, shared * n] if q.rank == 3 else [batch, shared, count, n]) for n in widths)
    options = {"is_causal": g.maybe(1, 0.4), "scale": g.maybe(0.2), "softcap": g.maybe(2.0, 0.15)}
    if q.rank == 3:
        options |= {"q_num_heads": heads, "kv_num_heads": shared}
    if has_past := g.chance(0.4):
        need(not options["is_causal"] or 1 not in np.ravel(length))  # Onnxruntime lets a lone query see every key.
        before = g.size(20, openness=1)
        options |= {name: g.input([batch, shared, before, n]) for name, n in zip(("past_key", "past_value"), widths)}
        count = g.Concat(g.input([before]), g.input([count]), axis=0).shape[0]
    if g.chance(0.5):
        options["attn_mask"] = mask_for(g, [batch, heads, length, count], g.one_of(bool, np.float32))
    return g.Attention(q, k, v, results=3, **options)[::-1] if has_past else g.Attention(q, k, v, **options)


@maker(3, (3, 4), fixed=(-1,), since=23)
def rotary_operator(g, x):
    heads = divisor(g, x.shape[-1]) if x.rank == 3 else None
    depth = x.shape[-1] // (heads or 1)
    need(depth and depth % 2 == 0)
    half, places = g.one_of(depth // 2, g.randint(1, depth // 2)), [x.shape[0], x.shape[-2]]
    options = {"num_heads": heads, "interleaved": g.maybe(1), "rotary_embedding_dim": 2 * half * (2 * half < depth)}
    if g.chance(0.4):
        return g.RotaryEmbedding(x, g.input([*places, half]), g.input([*places, half]), **options)
    rows = int(np.max(places[1])) + 3
    positions = g.fed(places, lambda sizes, _: g.rng.integers(rows, size=sizes))
    return g.RotaryEmbedding(x, g.weight(rows, half), g.weight(rows, half), positions, **options)


@maker(0.5, (3, 4), fixed=(-1,))
def spelled_rotary(g, x):
    half = x.shape[-1] // 2
    low, high = (g.Slice(x, starts=[a], ends=[b], axes=[x.rank - 1]) for a, b in ((0, half), (half, 2**62)))
    positions = indices(g, x.shape[-2:-1], 30)
    cos, sin = (g.Gather(g.weight(30, x.shape[-1]), positions) for _ in range(2))
    return x * cos + g.Concat(g.Neg(high), low, axis=x.rank - 1) * sin


@maker(2, (3,), fixed=(-1,))
def recurrent(g, x):
    op, gates = g.one_of(("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("GRU", 3), ("RNN", 1))
    direction, width = g.one_of(None, None, "reverse", "bidirectional"), g.width(72)
    (length, batch, depth), ways = x.shape, 2 if direction == "bidirectional" else 1
    need(all(array.size for array in x.arrays))
    options = {"direction": direction, "hidden_size": width, "clip": g.maybe(0.8, 0.1)}

    def state():
        return g.maybe(partner(g, [ways, batch, width], broadcasts=0))

    options |= {"B": g.maybe(g.weight(ways, 2 * gates * width), 0.8), "initial_h": state()}
    if g.chance(0.2):
        longest = np.broadcast_to(length, len(g.trials))
        options["sequence_lens"] = g.fed([batch], lambda n, i: g.rng.integers(longest[i], size=n, dtype=np.int32) + 1)
    if op == "LSTM":
        options |= {"initial_c": state(), "P": g.maybe(g.weight(ways, 3 * width, terms=4), 0.15)}
    elif op == "GRU":
        options["linear_before_reset"] = g.maybe(1)
    else:
        options["activations"] = g.maybe(["Relu"] * ways, 0.3)
    w, r = (g.weight(ways, gates * width, terms, terms=2 * terms) for terms in (depth, width))
    results = g.op(op, x, w, r, results=3 if op == "LSTM" else 2, **options)
    if g.chance(0.4):
        return g.Reshape(g.Transpose(results[0], perm=[0, 2, 1, 3]), shape=[0, 0, -1])
    return g.sample(results, g.randint(1, len(results)))
