"""Products of two tensors that both arrive at run time, as contractions that read them where they were produced."""

from __future__ import annotations

from typing import NamedTuple

from stretto.graph import Node, Shape, Value, View
from stretto.graph.dims import product
from stretto.ops.contraction import Factor, matmul_factors
from stretto.ops.registry import FUSED
from stretto.ops.windows import window
from stretto.passes.convolutions import biased, padded
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import RESHAPES, is_float32, is_op, is_sized, producer_of, view_through

_LONGEST_TRACE = 8


class _Operand(NamedTuple):
    """A view of ``source``, whose axes are nested in that ``order``."""

    source: Value
    order: tuple[int, ...]
    view: View

    def stored(self, edit: Editor) -> Value:
        return self.source if self.is_row_major else edit.add("Transpose", self.source, perm=self.order)

    @property
    def is_row_major(self) -> bool:
        return list(self.order) == sorted(self.order)


@rewrites("MatMul")
def absorb_transposes(edit: Editor, node: Node) -> Value | None:
    if not _is_float_product(node) or min(len(value.dims) for value in node.reads) < 2:
        return None
    operands = [_traced(value, value.dims) for value in node.reads]
    if all(operand.view.same_addresses(View.dense(operand.view.shape)) for operand in operands):
        return None
    factors = matmul_factors(operands[0].view, operands[1].view, node.output.dims)
    return edit.add("Contraction", *(operand.source for operand in operands), domain=FUSED, factors=factors)


@rewrites("Conv")
def contract_windows(edit: Editor, node: Node) -> Value | None:
    """A convolution whose weights are not constant, as in the gradient of another's weights."""
    if node.input(1).constant is not None or not _is_float_product(node):
        return None
    shape, groups, (images, channels, *places) = window(node), node.attrs["group"], node.output.dims
    image = padded(edit, node.input(0), shape.pads_begin, shape.pads_end)
    width, share, rank = node.input(1).dims[1], channels // groups, len(places)
    x = _traced(image, (images, groups, width, *image.dims[2:]), image_rank=rank + 2)
    w = _traced(node.input(1), (groups, share, width, *shape.kernel), image_rank=rank + 2)
    per_image, per_group, per_channel, *per_pixel = x.view.strides
    steps, gaps = ([a * b for a, b in zip(per_pixel, by)] for by in (shape.strides, shape.dilations))
    windows = View(
        (groups, images, *places, width, *shape.kernel),
        (per_group, per_image, *steps, per_channel, *gaps),
        x.view.offset,
    )
    # The terms come in the order in which the larger factor holds them.
    has_few_rows = isinstance(excess := images * product(places) - share, int) and excess < 0
    terms = [*range(1, rank + 1), 0] if per_channel == 1 and not has_few_rows else range(rank + 1)
    factors = (
        Factor.of(windows, [0], range(1, rank + 2), [rank + 2 + axis for axis in terms]),
        Factor.of(w.view, [0], [1], [2 + axis for axis in terms]),
    )
    stored, swap = (x.stored(edit), w.stored(edit)), (1, 0, *range(2, rank + 2))
    if all(is_op(reader, ("Transpose",)) and reader.attrs["perm"] == swap for reader in edit.readers(node.output)):
        by_filter = edit.add("Contraction", *stored[::-1], domain=FUSED, factors=factors[::-1])
        y = edit.add("Transpose", edit.reshape(by_filter, (channels, images, *places)), perm=swap)
    else:
        by_pixel = edit.add("Contraction", *stored, domain=FUSED, factors=factors)
        if groups > 1:
            by_pixel = edit.add("Transpose", by_pixel, perm=(*range(1, rank + 2), 0, rank + 2))
        by_pixel = edit.reshape(by_pixel, (images, *places, channels))
        y = edit.add("Transpose", by_pixel, perm=(0, rank + 1, *range(1, rank + 1)))
    return biased(edit, y, node.optional(2))


def _is_float_product(node: Node) -> bool:
    return is_sized(node) and all(is_float32(value) and 0 not in value.dims for value in node.reads)


def _traced(value: Value, shape: Shape, image_rank: int | None = None) -> _Operand:
    """A value in this shape, as a view of the earliest one that allows it. Computed images lie channels last."""
    found = _Operand(value, tuple(range(len(value.dims))), View.dense(shape))
    steps: list[Value] = []
    for _ in range(_LONGEST_TRACE):
        rank, node = len(value.dims), producer_of(value, "Transpose", "Slice", *RESHAPES)
        is_image = rank == image_rank and value.producer and not producer_of(value, "Contraction")
        order = (0, *range(2, rank), 1) if is_image else tuple(range(rank))
        if (view := view_through(steps, View.dense(value.dims, order))) and (view := view.reshape(shape)):
            found = _Operand(value, order, view)
        if node is None or not is_sized(node):
            break
        steps += [value] if steps or node.op not in RESHAPES else []
        value = node.input(0)
    return found
