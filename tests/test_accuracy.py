"""Algorithms that round differently keep float32's accuracy on badly scaled inputs, and keep samples apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from routine_cases import Builder

import stretto
from stretto import ops
from stretto.passes.inference import inferred_copy
from stretto.tuning.contender import relative_error

ROWS, DEPTH, COLUMNS = 14, 256, 96
seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def forced(model, name, isa=None):
    loaded = stretto.load(model, routines=[f"cpu/{name}"], isa=isa)
    assert any(step.routine.endswith(name) for step in loaded.plan.steps)
    return loaded


@pytest.fixture(scope="module", params=[("paired", None), ("paired", "avx2"), ("sparse", None)], ids=str)
def product(request):
    """Weights whose terms and columns differ in size by many orders, with a dead one of each."""
    g = Builder("product", is_open=False)
    term_sizes = 10 ** g.rng.uniform(-6, 6, (DEPTH, 1))
    w = (g.normal(DEPTH, COLUMNS) * term_sizes * 10 ** g.rng.uniform(-6, 6, COLUMNS)).astype(np.float32)
    w[5], w[:, 7] = 0, 0
    model, _ = g.finish([g.MatMul(g.input(ROWS, DEPTH), g.const(w))])
    loaded = forced(model, *request.param)
    return lambda x: next(iter(loaded.run({"x0": x}).values())), w.astype(np.float64), term_sizes.T


@seeded
@given(st.integers(0, 2**32), st.integers(-18, 18), st.booleans(), st.booleans(), st.integers(0, 6))
def test_each_row_and_column_is_accurate(product, seed, scale, is_positive, is_compensated, outliers):
    multiply, w, term_sizes = product
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((ROWS, DEPTH)) * 10 ** rng.uniform(-3, 3, (ROWS, 1)) * 10.0**scale
    x = (np.abs(x) if is_positive else x) / (term_sizes if is_compensated else 1)
    x[:, 10 : 10 + outliers] *= 1e3
    x = x.astype(np.float32)
    exact, column_sizes = x @ w, np.abs(w / term_sizes.T).max(0) + (np.arange(COLUMNS) == 7)
    for result, wanted in zip(multiply(x) / column_sizes, exact / column_sizes):
        assert relative_error(result, wanted) < 1e-5


def test_special_rows_come_out_as_from_a_plain_loop_and_touch_no_other(product):
    multiply, w, _ = product
    x = np.random.default_rng(0).standard_normal((ROWS, DEPTH)).astype(np.float32)
    clean, special = multiply(x), [0, 2, 3, 6, 9]
    x[0], x[2, 9], x[3, 8], x[6, :2], x[9, 5] = 0, np.inf, np.nan, (np.inf, -np.inf), np.inf
    result = multiply(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result[special], (x[special, :, None] * w).sum(1))
    np.testing.assert_array_equal(np.delete(result, special, 0), np.delete(clean, special, 0))


@pytest.fixture(scope="module", params=[(2, 3, 3), (3, 3, 3), (4, 3, 3), (2, 5, 5), (6, 1, 5), (4, 7, 1)], ids=str)
def convolution(request):
    """The patch sizes and kernels that round most in default plans."""
    g, (size, *kernel) = Builder("convolution", is_open=False), request.param
    model, _ = g.finish([g.Conv(g.input(2, 64, 12, 12), g.weight(96, 64, *kernel), auto_pad="SAME_UPPER")])
    return forced(model, f"winograd{size}"), inferred_copy(stretto.read(model))


@seeded
@given(
    st.integers(0, 2**32), st.integers(-15, 15), st.sampled_from([(64, 1, 1), (1, 12, 12), (64, 12, 12)]), st.booleans()
)
def test_winograd_is_accurate(convolution, seed, scale, varying, has_offset):
    (loaded, graph), rng = convolution, np.random.default_rng(seed)
    x = (rng.standard_normal((2, 64, 12, 12)) + 1e3 * has_offset) * 10 ** rng.uniform(-4, 4, varying) * 10.0**scale
    feed = {"x0": x.astype(np.float32)}
    (result,), (exact,) = loaded.run(feed).values(), ops.run_reference(graph, feed, wide=True).values()
    assert relative_error(result, exact) < 1e-5


def test_winograd_keeps_a_nan_within_its_sample(convolution):
    x = np.random.default_rng(0).standard_normal((2, 64, 12, 12)).astype(np.float32)
    (clean,) = convolution[0].run({"x0": x}).values()
    x[0, 3, 11, 11] = np.nan
    (result,) = convolution[0].run({"x0": x}).values()
    assert np.isnan(result[0, :, 11, 11]).all()
    np.testing.assert_array_equal(result[1], clean[1])
