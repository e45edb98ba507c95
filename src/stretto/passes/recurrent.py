"""Recurrent layers, as one product for all their inputs and then the steps."""

from __future__ import annotations

import numpy as np

from stretto.graph import Node, Value, View
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import is_float32, is_sized


@rewrites("LSTM", "GRU", "RNN")
def lower_recurrent(edit: Editor, node: Node) -> list[Value] | None:
    b, lengths, hidden, memory, peepholes = map(node.optional, range(3, 8))
    weights = [value for value in (node.input(1), node.input(2), b, peepholes) if value]
    if not is_sized(node) or not is_float32(node.output) or any(value.constant is None for value in weights):
        return None

    def swapped(value: Value, axis: int, is_needed: bool) -> Value:
        order = list(range(len(value.dims)))
        order[axis : axis + 2] = axis + 1, axis
        return edit.add("Transpose", value, perm=tuple(order)) if is_needed else value

    is_batch_first, w = bool(node.attrs["layout"]), np.asarray(node.input(1).constant)
    x, *initial = (value and swapped(value, 0, is_batch_first) for value in (node.input(0), hidden, memory))
    input_bias, bias = np.split(np.asarray(b.constant) if b else np.zeros((len(w), 2 * w.shape[1]), w.dtype), 2, axis=1)
    matrix = edit.constant(w.reshape(-1, w.shape[2]).T)
    projected = edit.add("Linear", x, matrix, edit.constant(input_bias.ravel()), domain=FUSED)
    inputs = projected, node.input(2), edit.constant(bias), peepholes, lengths, *initial
    steps = edit.add("Recurrence", *inputs, domain=FUSED, cell=node.op, **node.attrs)

    whole, count = View.dense(steps.dims), projected.dims[0]
    y = edit.add("Strided", steps, domain=FUSED, view=whole.slice(0, 0, count))
    order = (1, 2, 3) if is_batch_first else (2, 1, 3)
    finals = (whole.slice(0, count + number, 1).transpose(order) for number in range(len(node.outputs) - 1))
    y = swapped(y, 0 if is_batch_first else 1, True)
    return [y, *(edit.add("Strided", steps, domain=FUSED, view=view) for view in finals)]
