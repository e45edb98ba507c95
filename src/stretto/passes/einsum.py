"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stretto.graph import Node, Shape, Value, View
from stretto.graph.dims import product
from stretto.ops.linear import labels_of
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import is_float32, is_sized


class _Factor(NamedTuple):
    """A tensor whose axes have different labels, and none the size 1."""

    value: Value
    labels: list[int]

    def sizes(self, labels: Sequence[int]) -> Shape:
        own = dict(zip(self.labels, self.value.dims))
        return tuple(own.get(label, 1) for label in labels)

    def arranged(self, edit: Editor, labels: Sequence[int], shape: Shape) -> Value:
        """With its axes in the order of these labels, and then reshaped."""
        order = tuple(self.labels.index(label) for label in labels if label in self.labels)
        is_in_order = list(order) == sorted(order)
        return edit.reshape(self.value if is_in_order else edit.add("Transpose", self.value, perm=order), shape)


@rewrites("Einsum")
def lower_einsum(edit: Editor, node: Node) -> Value | None:
    """The operands are multiplied from left to right, and a label is summed as soon as nothing later has it."""
    if not is_sized(node) or not is_float32(node.output):
        return None
    terms, result = labels_of(node.attrs["equation"], [len(value.dims) for value in node.reads])
    left, *others = (_factor(edit, value, labels) for value, labels in zip(node.reads, terms))
    for number, right in enumerate(others, 1):
        later = [*result, *(label for factor in others[number:] for label in factor.labels)]
        left = _summed(edit, left, [*later, *right.labels])
        left = _contracted(edit, left, _summed(edit, right, [*later, *left.labels]), later)
    return _summed(edit, left, result).arranged(edit, result, node.output.dims)


def _factor(edit: Editor, value: Value, labels: Sequence[int]) -> _Factor:
    """A label that is repeated runs along a diagonal."""
    axes = [axis for axis in zip(labels, value.dims, View.dense(value.dims).strides) if axis[1] != 1]
    sizes = {label: size for label, size, _ in axes}
    if len(sizes) == len(axes):
        return _Factor(edit.reshape(value, tuple(sizes.values())), list(sizes))
    strides = tuple(sum(stride for own, _, stride in axes if own == label) for label in sizes)
    return _Factor(edit.add("Strided", value, domain=FUSED, view=View(tuple(sizes.values()), strides)), list(sizes))


def _summed(edit: Editor, factor: _Factor, needed: Sequence[int]) -> _Factor:
    if not (axes := [axis for axis, label in enumerate(factor.labels) if label not in needed]):
        return factor
    total = edit.add("ReduceSum", factor.value, edit.sizes(axes), keepdims=0)
    return _Factor(total, [label for label in factor.labels if label in needed])


def _contracted(edit: Editor, a: _Factor, b: _Factor, needed: Sequence[int]) -> _Factor:
    kept = [label for label in dict.fromkeys(needed) if label in a.labels or label in b.labels]
    batch = [label for label in kept if label in a.labels and label in b.labels]
    depth = [label for label in a.labels if label not in kept]
    if not depth or batch == kept:
        labels = kept + depth
        terms = edit.add("Mul", *(factor.arranged(edit, labels, factor.sizes(labels)) for factor in (a, b)))
        return _summed(edit, _Factor(terms, labels), kept)
    # Weights go on the right. Otherwise the factor with the result's last label does, which may spare a transpose.
    if a.value.constant is not None or (b.value.constant is None and kept[-1] not in b.labels):
        a, b = b, a
    rows, columns = ([label for label in kept if label not in other.labels] for other in (b, a))
    height, length, width = product(a.sizes(rows)), product(a.sizes(depth)), product(b.sizes(columns))
    left = a.arranged(edit, batch + rows + depth, (*a.sizes(batch), height, length))
    right = b.arranged(edit, batch + depth + columns, (*a.sizes(batch), length, width))
    shape = (*a.sizes(batch + rows), *b.sizes(columns))
    return _Factor(edit.reshape(edit.add("MatMul", left, right), shape), batch + rows + columns)
