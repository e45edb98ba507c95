"""Whole runs of the operators that are lowered to others, and their refusals."""

import numpy as np
import operator_cases
import pytest
from routine_cases import CASES, Builder, build
from test_ops import check_results, inferred, oracle

import stretto

NAMES = [name for name in CASES if hasattr(operator_cases, name.split("-")[0])]


def run(g, outputs):
    model, feeds = g.finish(outputs)
    return list(stretto.load(model).run(feeds).values())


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
