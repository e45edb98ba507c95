"""Skipping the keys that a mask hides must never change a result."""

import numpy as np
import pytest
from hard_cases import _Graph

import stretto

LOWEST = np.finfo(np.float32).min


@pytest.fixture(scope="module")
def model():
    g = _Graph("hidden", 17)
    q, k, v = (g.feed(g.normal(2, 8), [size, 8]) for size in ("queries", "keys", "keys"))
    logits = g.Add(g.MatMul(q, g.Transpose(k)), g.feed(g.normal(2, 2), ["queries", "keys"]))
    return stretto.load(g.finish([g.MatMul(g.Softmax(logits), v)])[0])


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e4])
@pytest.mark.parametrize(
    ("name", "place", "number"),
    [
        ("k", 0, 1),
        ("k", 60, np.nan),
        ("v", 60, np.inf),
        ("k", 60, 3e3),
        ("mask", (5, 69), np.nan),
        ("mask", (5, 69), 0),
        ("mask", 5, LOWEST),
    ],
)
def test_odd_numbers_behind_the_mask_count(model, fill, name, place, number):
    rng = np.random.default_rng(0)
    arrays = {key: rng.standard_normal((rows, 8), np.float32) for key, rows in zip("qkv", (14, 70, 70))}
    arrays["mask"] = np.where(np.tri(14, 70, 3, bool), 0, fill).astype(np.float32)
    arrays[name][place] = number
    q, k, v, mask = arrays.values()
    with np.errstate(all="ignore"):
        logits = q @ k.T + mask
        weights = np.exp(logits - logits.max(1, keepdims=True))
        expected = weights / weights.sum(1, keepdims=True) @ v
    (actual,) = model.run({info.name: array for info, array in zip(model.inputs, arrays.values())}).values()
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
