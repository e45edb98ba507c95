"""Products with one-hot vectors, and functions of a table's rows, as lookups."""

import numpy as np
import pytest
from hard_cases import _Graph
from onnx import TensorProto
from test_passes import optimized, steps

LABELS = np.array([[0, 4, 5, -1], [-5, -6, 2, 99]])


@pytest.fixture
def g(request):
    return _Graph(request.node.name, opset=17)


def compared(g, classes):
    labels = g.Unsqueeze(g.feed(LABELS.astype(np.int32), ["batch", 4]), g.ints(2))
    return g.Cast(g.Equal(labels, g.const(classes, np.int32)), to=TensorProto.FLOAT)


def one_hot(g, levels):
    return g.OneHot(g.feed(LABELS, ["batch", 4]), g.const(5, np.int64), g.const(levels))


@pytest.mark.parametrize(
    ("encode", "argument", "is_lookup"),
    [
        (compared, range(5), True),
        (compared, [0, 1, 2, 4, 4], False),
        (one_hot, [0, 1], True),
        (one_hot, [0.1, 1], False),
    ],
)
def test_one_hot_vectors_pick_rows_whatever_the_label(g, encode, argument, is_lookup):
    y = g.Tanh(g.Add(g.MatMul(encode(g, argument), g.weight(5, 3)), g.weight(3)))
    assert optimized(g, y).nodes[-1].op == ("Gather" if is_lookup else "Linear")


@pytest.mark.parametrize(("shape", "expected"), [((3,), "Gather"), ((4, 3), "Gather Map[Mul Tanh]")])
def test_a_table_takes_in_what_is_the_same_for_every_row(g, shape, expected):
    rows = g.Gather(g.weight(4, 3), g.feed(LABELS % 4))
    assert steps(g, g.Tanh(g.Mul(rows, g.weight(*shape)))) == expected


def test_a_mask_of_ones_is_made_at_the_size_that_it_is_resized_to(g):
    shape = g.Shape(g.feed(g.normal(2, 6, 8), ["batch", "height", "width"]))
    ones = g.Unsqueeze(g.Expand(g.const(1), shape), g.ints(0))
    assert steps(g, g.Resize(ones, "", g.const([1, 1, 0.5, 0.5]), mode="nearest")) == "Sizes Expand"
