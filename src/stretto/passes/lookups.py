"""Arithmetic on a few possible values, done once for each and looked up."""

from __future__ import annotations

import numpy as np

from stretto.graph import Node, Value
from stretto.passes.editor import Editor, rewrites
from stretto.passes.patterns import scalar
from stretto.passes.queries import constant_operand, is_elementwise, is_sized, parameters, producer_of

_LARGEST_TABLE = 1 << 18  # A larger one is slow to recompute, and may be shared with an output layer.


@rewrites("Linear")
def look_up_one_hot(edit: Editor, node: Node) -> Value | None:
    """A one-hot vector picks a row of the weights. A label that is no class gets the bias alone."""
    if not (own := parameters(node)) or not (labels := _labels(node.input(0))) or not np.isfinite(own[0]).all():
        return None
    (weights, bias), labels = own, edit.reshape(labels, node.output.dims[:-1])
    zero, classes = (edit.constant(bound, labels.dtype) for bound in (0, len(weights)))
    is_class = edit.add("And", edit.add("GreaterOrEqual", labels, zero), edit.add("Less", labels, classes))
    table = edit.constant(np.vstack([weights + bias, bias]))
    return edit.add("Gather", table, edit.add("Where", is_class, labels, classes), axis=0)


def compute_table(edit: Editor, node: Node) -> Value | None:
    """f(table[i]) is f(table)[i], where f's other operands are constant and the same for every row."""
    computed = {value for value in node.reads if value.constant is None}
    if (
        not is_elementwise(node)
        or len(computed) != 1
        or not (gather := edit.private_producer(computed.pop(), "Gather"))
    ):
        return None
    table = gather.input(0).constant
    if table is None or table.size > _LARGEST_TABLE or gather.attrs["axis"] % table.ndim:
        return None
    constants = [value for value in node.reads if value.constant is not None]
    if node.output.dims != gather.output.dims or any(len(value.dims) >= table.ndim for value in constants):
        return None
    mapped = edit.clone(node, [gather.input(0) if value is gather.output else value for value in node.inputs])
    return edit.clone(gather, [mapped, gather.input(1)])


def _labels(vectors: Value) -> Value | None:
    """The integers that were compared with 0, 1, 2, … along the last axis, to give these ones and zeros."""
    node = producer_of(vectors, "Cast", "Where")
    if not node or (node.op == "Where" and [*map(scalar, node.inputs[1:])] != [1, 0]):
        return None
    equal = producer_of(node.input(0), "Equal")
    if not equal or not is_sized(equal) or not (operands := constant_operand(equal)):
        return None
    labels, classes = operands
    is_count = classes.shape[-1:] == (classes.size,) and np.array_equal(classes.ravel(), np.arange(classes.size))
    return labels if is_count and labels.dims[-1:] == (1,) and labels.dtype in (np.int32, np.int64) else None
