"""Whole runs of the operators that are lowered to others, and their refusals."""

import numpy as np
import operator_cases
import pytest
from routine_cases import CASES, Builder, build
from test_ops import check_results, inferred, oracle

import stretto

NAMES = [name for name in CASES if hasattr(operator_cases, name.split("-")[0])]


def run(g, outputs, isa=None):
    model, feeds = g.finish(outputs)
    return list(stretto.load(model, isa=isa).run(feeds).values())


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_and_a_run_match_onnxruntime(name):
    model, feeds = build(name, is_open=True)
    expected = oracle(model, feeds)
    check_results(inferred(model), feeds, expected, (1e-4, 1e-5))
    for result, wanted in zip(stretto.load(model).run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-4, 1e-5, strict=True)


def test_a_batch_first_layer_is_the_transposed_one():
    g = Builder("batch first", is_open=False)
    x, state, weights = g.input(4, 3, 5), g.input(2, 3, 6), [g.weight(2, 18, 5), g.weight(2, 18, 6), "", ""]
    options = {"results": 2, "hidden_size": 6, "direction": "bidirectional"}
    usual = g.op("GRU", x, *weights, state, **options)
    x, state = (g.Transpose(value, perm=[1, 0, 2]) for value in (x, state))
    y, last, swapped_y, swapped_last = run(g, [*usual, *g.op("GRU", x, *weights, state, layout=1, **options)])
    np.testing.assert_array_equal(swapped_y, y.transpose(2, 0, 1, 3))
    np.testing.assert_array_equal(swapped_last, last.swapaxes(0, 1))


@pytest.mark.parametrize("length", [-1, 4])
def test_a_sequence_length_is_checked(length):
    g = Builder("lengths", is_open=False)
    with pytest.raises(stretto.InputError, match=r"length .* out of range"):
        run(g, operator_cases.recurrent(g, "RNN", 3, 2, 4, [1, length]))


@pytest.mark.parametrize("index", [-4, 3])
@pytest.mark.parametrize("op", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_indices_are_checked(op, index):
    g = Builder("indices", is_open=False)
    updates = [g.input(2, 1 + 2 * op.endswith("ND"))] if op.startswith("Scatter") else []
    with pytest.raises(stretto.InputError, match=f"{op} .* out of range for a size of 3"):
        run(g, [g.op(op, g.input(3, 3), g.feed(np.array([[0], [index]])), *updates)])


def test_a_scatter_in_place_keeps_the_other_elements():
    g = Builder("in place", is_open=False)
    (y,) = run(g, [g.Neg(g.ScatterND(g.Neg(g.input(4, 3)), g.const([[2]], np.int64), g.const([[1, 2, 3]])))])
    np.testing.assert_array_equal(y, [*g.feeds["x0"][:2], [-1, -2, -3], g.feeds["x0"][3]])


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
def test_a_scatter_of_nothing_copies(op, is_open):
    g = Builder("nothing", is_open)
    indices, updates = operator_cases.whole_numbers(g, 0, 1), g.tensor(0, 3 if op == "ScatterND" else 1)
    np.testing.assert_array_equal(*run(g, [g.op(op, g.input(4, 3), indices, updates)]), g.feeds["x2"])


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_margins_may_be_wider_than_the_axis(mode):
    g = Builder("wide", is_open=True)
    (y,) = run(g, [g.Pad(g.tensor(1, 3, open_axes=(0, 1)), g.ints(2, 11, 3, 14), mode=mode)])
    np.testing.assert_array_equal(y, np.pad(g.feeds["x0"], [(2, 3), (11, 14)], mode))


@pytest.mark.parametrize("isa", [None, "generic"])
def test_float16_is_converted_exactly(isa):
    g, halves = Builder("half", is_open=False), np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = (exact[:-1] + exact[1:]) / 2
        floats = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), np.float32([65520, 1e30])]
        )
        wide, narrow = run(g, [g.Cast(g.feed(halves), to=1), g.Cast(g.feed(floats), to=10)], isa)
        np.testing.assert_array_equal(wide, exact, strict=True)
        np.testing.assert_array_equal(narrow, floats.astype(np.float16), strict=True)


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_functions_are_accurate_at_every_size(op):
    g, sizes = Builder("sizes", is_open=False), np.geomspace(1e-20, 1e38, 5000)
    x = np.float32([*sizes, *-sizes, *np.linspace(-90, 90, 5001), 1, -1, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = getattr(np, op.lower())(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(*run(g, [g.op(op, g.feed(x))]), expected, 2e-6)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_traps(dtype):
    g, least = Builder("division", is_open=False), np.iinfo(dtype).min
    a, b = (g.feed(np.array(numbers, dtype)) for numbers in ([5, least, least, 7], [0, -1, least, least]))
    np.testing.assert_array_equal(run(g, [g.Div(a, b), g.Mod(a, b, fmod=1)]), [[0, least, 1, 0], [0, 0, 0, 7]])


@pytest.mark.parametrize("k", [6, 40])
def test_nan_is_the_largest_and_zeros_are_equal(k):
    g, x = Builder("order", is_open=False), np.float32([-0.0, np.inf, np.nan, 0.0, -np.nan, 1, *[-np.inf] * 40])
    order, first = run(g, [g.op("TopK", g.feed(x), g.ints(k), results=2)[1], g.ArgMax(g.feed(x))])
    assert order.tolist() == [2, 4, 1, 5, 0, 3, *range(6, k)] and first == 2


def test_random_numbers_have_their_distribution_and_never_repeat():
    g = Builder("random", is_open=True)
    x = g.tensor(100_000)
    outputs = [g.RandomNormalLike(x, mean=1.0, scale=2.0), g.RandomNormalLike(x), g.RandomUniformLike(x, low=-3.0)]
    model, feeds = g.finish(outputs)
    loaded = stretto.load(model)
    assert all(step.routine.endswith("/random") for step in loaded.plan.steps)
    draws = np.array([[*loaded.run(feeds).values()] for _ in range(2)])
    np.testing.assert_allclose(draws.mean(axis=(0, 2)), [1, 0, -1], atol=0.05)
    np.testing.assert_allclose(draws.std(axis=(0, 2)), [2, 1, 4 / 12**0.5], atol=0.05)
    assert abs(np.mean(abs(draws[:, 1]) > 1.96) - 0.05) < 0.005 and -3 <= draws[:, 2].min() < draws[:, 2].max() <= 1
    np.testing.assert_allclose(np.corrcoef([*draws.reshape(6, -1), np.roll(draws[0, 0], 1)]), np.eye(7), atol=0.03)
