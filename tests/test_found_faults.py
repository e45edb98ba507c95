"""The smallest graph for each kind of fault that random graphs have found, so that no seed needs to be kept."""

import numpy as np
import pytest
from hard_cases import _Graph
from onnx import helper
from small_models import FLOAT, assert_right

import stretto


def check(g, *outputs, **options):
    source, feed = g.finish(list(outputs))
    assert_right(stretto.load(source, **options), source, feed)


@pytest.fixture
def g(request):
    return _Graph(request.node.name, 23)


def test_padding_of_open_sizes(g):
    check(g, g.Pad(g.Shape(g.feed(g.normal(3, 2), ["n", 2])), g.ints(1, 1)))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_an_empty_batch(g, interleaved):
    x, positions = g.feed(g.normal(0, 2, 3, 8), ["n", 2, 3, 8]), g.feed(np.zeros((0, 3), np.int64), ["n", 3])
    check(g, g.RotaryEmbedding(x, g.weight(5, 4), g.weight(5, 4), positions, interleaved=interleaved))


def test_rotary_embedding_of_no_tokens_of_an_open_width(g):
    x, positions = g.feed(g.normal(3, 0, 16), ["n", "t", "c"]), g.feed(np.zeros((3, 0), np.int64), ["n", "t"])
    check(g, g.RotaryEmbedding(x, g.weight(5, 4), g.weight(5, 4), positions, num_heads=2))


def test_empty_weights_for_an_open_depth(g):
    nothing = g.Slice(g.feed(g.normal(3, 7), [3, "n"]), g.ints(0), g.ints(0), g.ints(1), g.ints(-1))
    check(g, g.Add(g.MatMul(nothing, g.const(np.zeros((0, 20)))), g.weight(20)))


def test_two_outputs_that_are_the_same_open_sizes(g):
    x = g.feed(g.normal(3, 2), ["n", 2])
    check(g, g.Shape(x), g.Shape(g.Relu(x)))


def test_transposed_convolution_of_no_channels(g):
    check(g, g.ConvTranspose(g.input(2, 0, 5), g.const(np.zeros((0, 3, 2))), g.weight(3), strides=[2]))


def test_tuning_a_layer_that_takes_no_time(g):
    source, feed = g.finish([g.Concat(g.input(29, 65), g.input(29, 65), axis=0)])
    assert_right(stretto.tune(source, feed, threads=2), source, feed)


def test_a_branch_that_slices_to_a_computed_negative_end(g):
    x = g.feed(g.normal(6), ["n"])
    cut = helper.make_node("Slice", [x, g.ints(0), g.Sub(g.ints(1), g.Shape(x))], ["cut"])
    branch = helper.make_graph([cut], "branch", [], [helper.make_tensor_value_info("cut", FLOAT, [None])])
    check(g, g.If(g.feed(np.array(True)), then_branch=branch, else_branch=branch))
