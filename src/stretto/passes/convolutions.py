"""Transposed convolutions, as in the gradients of images, restated as the plain ones that have faster routines."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stretto.graph import Dim, Node, Value
from stretto.graph.dims import ceil_div, maximum
from stretto.ops.windows import window
from stretto.passes.editor import Editor, rewrites
from stretto.passes.queries import is_float32, is_sized

_BEYOND = 2**62
_MOST_SPACING = 9  # Zeros between the pixels multiply the work by the strides' product.


def padded(edit: Editor, x: Value, before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """With so many zeros around each of its last axes. Negative numbers crop."""
    rest = [0] * (len(x.dims) - len(before))
    is_same = all(size == 0 for size in (*before, *after))
    return x if is_same else edit.add("Pad", x, edit.sizes([*rest, *before, *rest, *after]))


def biased(edit: Editor, y: Value, bias: Value | None) -> Value:
    return y if bias is None else edit.add("Add", y, edit.reshape(bias, (*bias.dims, *[1] * (len(y.dims) - 2))))


@rewrites("Conv", "ConvTranspose")
def separate_bias(edit: Editor, node: Node) -> Value | None:
    """One that is not constant becomes part of the epilogue."""
    if (bias := node.optional(2)) is None or bias.constant is not None or not is_sized(node):
        return None
    return biased(edit, edit.clone(node, node.inputs[:2]), bias)


@rewrites("ConvTranspose")
def convolve_instead(edit: Editor, node: Node) -> Value | None:
    """One with constant weights, a stride and a kernel of several pixels stays, unless it is depthwise and the stride
    is small."""
    if not is_sized(node) or not all(is_float32(value) and 0 not in value.dims for value in node.reads):
        return None
    (x, w, *_), shape, groups = node.reads, window(node), node.attrs["group"]
    if not all(isinstance(size, int) for size in w.dims):
        return None
    suits_depthwise = groups > 1 and w.dims[:2] == (groups, 1) and math.prod(shape.strides) <= _MOST_SPACING
    if {*shape.kernel} == {1}:
        full = _spaced(edit, edit.add("Conv", x, _reversed(edit, w, groups), group=groups), shape.strides)
    elif {*shape.strides} == {1} or suits_depthwise or (w.constant is None and {*shape.dilations} != {1}):
        return _over_spaced_pixels(edit, node)
    elif w.constant is None:
        full = _by_cells(edit, x, w, shape.strides, groups)
    else:
        return None
    after = [size + begin - own for size, begin, own in zip(node.output.dims[2:], shape.pads_begin, full.dims[2:])]
    return biased(edit, padded(edit, full, [-size for size in shape.pads_begin], after), node.optional(2))


def _over_spaced_pixels(edit: Editor, node: Node) -> Value:
    shape, groups = window(node), node.attrs["group"]
    x = _spaced(edit, node.input(0), shape.strides)
    before = [extent - 1 - begin for extent, begin in zip(shape.extents, shape.pads_begin)]
    after = [size + begin - own for size, begin, own in zip(node.output.dims[2:], shape.pads_begin, x.dims[2:])]
    pads = tuple(maximum(size, 0) if isinstance(size, int) else 0 for size in (*before, *after))
    rest = [size - pad for size, pad in zip((*before, *after), pads)]
    inputs = padded(edit, x, rest[: len(before)], rest[len(before) :]), _reversed(edit, node.input(1), groups)
    return edit.add("Conv", *inputs, *node.inputs[2:], pads=pads, dilations=shape.dilations, group=groups)


def _by_cells(edit: Editor, x: Value, w: Value, cell: Sequence[int], groups: int) -> Value:
    """Each pixel of a cell gets channels of its own, in a transposed convolution without a stride."""
    (inputs, share, *kernel), rank = w.dims, len(cell)
    taps = [*map(ceil_div, kernel, cell)]
    w = padded(edit, w, [0] * rank, [count * size - own for count, size, own in zip(taps, cell, kernel)])
    w = edit.reshape(w, (inputs, share, *_interleaved(taps, cell)))
    w = edit.add("Transpose", w, perm=(0, *range(3, 2 * rank + 2, 2), 1, *range(2, 2 * rank + 2, 2)))
    cells = edit.add("ConvTranspose", x, edit.reshape(w, (inputs, math.prod(cell) * share, *taps)), group=groups)
    images, _, *counts = cells.dims
    order = (0, 1, rank + 2, *_interleaved(range(rank + 3, 2 * rank + 3), range(2, rank + 2)))
    pixels = edit.add("Transpose", edit.reshape(cells, (images, groups, *cell, share, *counts)), perm=order)
    return edit.reshape(pixels, (images, groups * share, *(count * size for count, size in zip(counts, cell))))


def _reversed(edit: Editor, w: Value, groups: int) -> Value:
    """The weights with the kernel mirrored, and each group's inputs and outputs exchanged."""
    inputs, share, *kernel = w.dims
    bounds = ([number] * len(kernel) for number in (-1, -_BEYOND))
    w = edit.add("Slice", w, *map(edit.sizes, (*bounds, range(2, len(w.dims)), [-1] * len(kernel))))
    grouped = edit.reshape(w, (groups, inputs // groups, share, *kernel))
    turned = edit.add("Transpose", grouped, perm=(0, 2, 1, *range(3, len(grouped.dims))))
    return edit.reshape(turned, (groups * share, inputs // groups, *kernel))


def _spaced(edit: Editor, x: Value, steps: Sequence[int]) -> Value:
    """With zeros after each pixel, so that the pixels lie these steps apart."""
    if {*steps} == {1}:
        return x
    images, channels, *sizes = x.dims
    cells = edit.reshape(x, (images, channels, *_interleaved(sizes, [1] * len(steps))))
    cells = padded(edit, cells, [0] * 2 * len(steps), _interleaved([0] * len(steps), [step - 1 for step in steps]))
    return edit.reshape(cells, (images, channels, *(size * step for size, step in zip(sizes, steps))))


def _interleaved(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [item for pair in zip(first, second) for item in pair]
