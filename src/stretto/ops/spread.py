"""The operator that brings a convolution computed at low resolution up to full size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stretto.graph import Node, Shape
from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.unifier import Unifier


def _class_counts(classes: Sequence[Sequence[int]]) -> list[int]:
    return [max(phases) + 1 for phases in classes]


def _spread_shape(node: Node, unifier: Unifier, x: Shape) -> Shape:
    (batch, channels, height, width), (down, across) = x, node.attrs["factor"]
    rows, columns = _class_counts(node.attrs["classes"])
    return batch, unifier.quotient(channels, rows * columns), height * down, width * across


@operator("Spread", _spread_shape, FUSED)
def spread(x: Array, *, factor: Sequence[int], classes: Sequence[Sequence[int]]) -> Array:
    """Each pixel becomes a cell of ``factor`` pixels, each of which takes the channels of its own class.

    ``classes`` gives the class of each row of a cell, and of each column. With C classes of column and N channels
    in the result, channel n of classes (r, c) is the input's channel ``(r·C + c)·N + n``.
    """
    (batch, channels, height, width), (rows, columns) = x.shape, _class_counts(classes)
    by_class = x.reshape(batch, rows, columns, channels // (rows * columns), height, width)
    cells = np.take(np.take(by_class, classes[0], axis=1), classes[1], axis=2).transpose(0, 3, 4, 1, 5, 2)
    return cells.reshape(*cells.shape[:2], height * factor[0], width * factor[1])
