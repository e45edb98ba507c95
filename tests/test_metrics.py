import math

import numpy as np
import pytest

from stretto.metrics import cosine, relative_error, top1


def outputs(*samples):
    return [
        {"first": np.array(sample, np.float32), "ignored": np.array([index])} for index, sample in enumerate(samples)
    ]


def test_top1_counts_rows_of_the_first_output_over_samples_of_any_shape():
    reference = outputs([[[1, 2], [2, 1], [0, 3]]], [5, 1, 0])
    assert top1(reference, outputs([[[0, 9], [1, 2], [0, 1]]], [2, 1, 0])) == 0.25
    assert top1(reference, reference) == 0


@pytest.mark.parametrize(("row", "distance"), [([6, 8], 0), ([-4, 3], 1), ([-3, -4], 2), ([4, 3], 1 / 25)])
def test_cosine_ignores_length(row, distance):
    assert cosine(outputs([3, 4], [0, 0]), outputs(row, [0, 0])) == pytest.approx(distance / 2)


@pytest.mark.parametrize("metric", [top1, cosine])
def test_nans_are_no_agreement(metric):
    assert not metric(outputs([2, 1]), outputs([math.nan, math.nan])) < 1


@pytest.mark.parametrize("metric", [top1, cosine])
def test_an_output_of_another_shape_is_no_agreement(metric):
    assert metric(outputs([[2, 1], [2, 1]]), outputs([[2, 1]] * 3)) >= 1
    assert metric(outputs([[2, 1], [2, 1]]), outputs([[2, 1]])) >= 1


@pytest.mark.parametrize("metric", [top1, cosine])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_outputs_agree(metric, shape):
    assert metric(outputs(np.zeros(shape)), outputs(np.zeros(shape))) == 0


@pytest.mark.parametrize(
    ("result", "reference", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([0, 0.5], [0, 0], 0.5),
        ([math.nan, -math.inf, 1], [math.nan, -math.inf, 2], 0.5),
        ([math.nan, 1], [1, 1], math.inf),
        ([1, 1], [math.inf, 1], math.inf),
        ([1, 1], [1], math.inf),
        (["a"], ["a"], 0),
        (["a"], ["b"], math.inf),
    ],
)
def test_relative_error(result, reference, error):
    assert relative_error(np.array(result), np.array(reference)) == pytest.approx(error)
