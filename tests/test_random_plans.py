"""Seeded random graphs under random plans. Timing decides which plan a user gets, so any must be right."""

import numpy as np
import pytest
from routine_cases import Builder
from routine_harness import ISAS, candidates, catalog_of

import stretto
from stretto import ops
from stretto.passes.inference import inferred_copy
from stretto.tuning.contender import Contender, relative_error
from stretto.tuning.selection import select

WIDTHS = (1, 3, 8, 16, 17, 24, 64, 72)


def grow(g, pool):
    """Add a layer on values from the pool, which holds names with their shapes."""
    rng = g.rng
    x, (n, c, h, w) = pool[-min(int(rng.geometric(0.6)), len(pool))]
    alike = [name for name, shape in pool if shape == (n, c, h, w)]
    neighbours = [(name, shape[1]) for name, shape in pool if shape[2:] == (h, w)]
    width, stride = int(rng.choice(WIDTHS)), int(rng.choice([1, 1, 2]))
    strided = ((h - 1) // stride + 1, (w - 1) // stride + 1)
    match rng.choice(["conv", "conv", "depthwise", "unary", "binary", "binary", "concat", "concat", "other"]):
        case "conv":
            return g.conv(x, c, width, int(rng.choice([1, 1, 3])), strides=[stride] * 2), (n, width, *strided)
        case "depthwise":
            return g.conv(x, c, c, int(rng.choice([3, 5])), group=c, strides=[stride] * 2), (n, c, *strided)
        case "unary":
            return g.op(rng.choice(["Relu", "Relu", "HardSwish", "Tanh", "Identity"]), x), (n, c, h, w)
        case "binary":
            gate = g.Sigmoid(g.conv(g.GlobalAveragePool(x), c, c, 1))
            other = rng.choice([*alike, *alike, gate, g.weight(c, 1, 1)])
            return g.op(rng.choice(["Add", "Mul", "Sub"]), *rng.permutation([x, other]).tolist()), (n, c, h, w)
        case "concat" if c < 150:
            parts = [(x, c), *(neighbours[i] for i in rng.integers(len(neighbours), size=rng.integers(1, 3)))]
            return g.Concat(*(name for name, _ in parts), axis=1), (n, sum(size for _, size in parts), h, w)
    match rng.choice(["pool", "resize", "slice", "mlp", "softmax", "stack", "deconv"]):
        case "pool":
            options = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [stride] * 2}
            return g.op(rng.choice(["MaxPool", "AveragePool"]), x, **options), (n, c, *strided)
        case "resize" if h < 12:
            return g.Resize(x, "", g.const([1, 1, 2, 2]), mode=rng.choice(["nearest", "linear"])), (n, c, 2 * h, 2 * w)
        case "deconv" if h < 12:
            return g.ConvTranspose(x, g.weight(c, width, 2, 2), strides=[2, 2]), (n, width, 2 * h, 2 * w)
        case "slice" if c > 1:
            return g.Slice(x, g.ints(c // 2), g.ints(c), g.ints(1)), (n, c - c // 2, h, w)
        case "stack" if h < 12:
            return g.Concat(x, rng.choice(alike), axis=2), (n, c, 2 * h, w)
        case "mlp":
            rows = g.Gelu(g.linear(g.Transpose(x, perm=[0, 2, 3, 1]), c, width))
            return g.Transpose(rows, perm=[0, 3, 1, 2]), (n, width, h, w)
    return g.Softmax(x, axis=int(rng.choice([1, 3]))), (n, c, h, w)


def random_model(seed):
    g = Builder(f"random{seed}", is_open=seed % 3 == 0)
    shape = (int(g.rng.choice([1, 1, 2])), int(g.rng.choice(WIDTHS)), *g.rng.integers(3, 15, 2).tolist())
    pool = [(g.image(*shape), shape)]
    for _ in range(10):
        pool.append(grow(g, pool))
    return g.finish(list({pool[-1][0]: 0, pool[g.rng.integers(len(pool))][0]: 0}))


@pytest.mark.parametrize("seed", range(90))
def test_a_random_plan_matches_the_reference(seed):
    model, feeds = random_model(seed)
    catalog, rng = catalog_of(model, feeds, ISAS[seed // 3 % 3]), np.random.default_rng(seed)

    def priced(layer):
        return [(routine, rng.random()) for offer in catalog.offers[layer] for routine in candidates(offer)]

    plan = Contender(catalog, select(catalog, priced, lambda _: 0.1 * rng.random()))
    expected = ops.run_reference(inferred_copy(stretto.read(model)), feeds, wide=True)
    for _ in range(2):  # The second run finds the arena used.
        for result, (name, wanted) in zip(plan.run(feeds), expected.items(), strict=True):
            assert relative_error(result, wanted) < 1e-4, name
