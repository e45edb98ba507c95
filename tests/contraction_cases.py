"""Routine cases for what gradients need: products of two computed tensors, and pools that tell their winners."""

import numpy as np
from routine_cases import case


@case((13, 300, 35), (270, 7, 3))
def product_of_transposes(g, rows, depth, columns):
    a, b = g.tensor(depth, rows, open_axes=(0, 1)), g.tensor(columns, depth, open_axes=(1,))
    return g.Add(g.MatMul(g.Transpose(a), g.Transpose(b)), g.input(columns))


@case((16, 7, 1), (6, 10, 2))
def convolution_by_computed_weights(g, inputs, outputs, group):
    w = g.input(outputs, inputs // group, 2, 3)
    return g.Conv(g.Relu(g.image(2, inputs, 5, 9)), w, group=group, strides=[1, 2])


@case((1,), (19,))
def gradient_of_weights(g, group):
    x, dy = (g.Relu(g.input(2, 19, size, size + 1)) for size in (7, 5))
    x = g.Reshape(g.Transpose(g.Reshape(x, g.ints(2, group, -1, 7, 8)), perm=[2, 1, 0, 3, 4]), g.ints(0, -1, 7, 8))
    return g.Transpose(g.Conv(x, g.Transpose(dy, perm=[1, 0, 2, 3]), group=group), perm=[1, 0, 2, 3])


@case((0,), (1,))
def winners(g, order):
    options = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "storage_order": order}
    return g.op("MaxPool", g.rectified(2, 19, 6, 7), results=2, **options)


@case()
def scatter_into_zeros(g):
    updates = g.tensor(4, 700)
    zeros = g.Expand(g.const(0), g.Mul(g.Shape(updates), g.ints(100, 1)))
    return g.ScatterND(zeros, g.feed(np.array([[3], [0], [3], [-1]])), updates, reduction="add")
