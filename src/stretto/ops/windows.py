"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stretto import limits
from stretto.graph import Dim, Node, Shape, dims
from stretto.ops.registry import Array, describe
from stretto.ops.unifier import Unifier


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis.

    A pool's pads exclude what ``ceil_mode`` lets a window overhang. A transposed convolution's pads are cropped
    from its result after ``output_padding`` is added; ``pads_end`` is negative where ``output_shape`` asks for more.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_begin: Shape
    pads_end: Shape

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations))

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each place in the kernel, the index of the padded elements that it meets in ``counts`` windows."""
        for place in np.ndindex(self.kernel):
            axes = zip(place, self.dilations, self.strides, counts)
            yield (..., *(slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in axes))


def window(node: Node) -> Window:
    """The window of an inferred convolution or pool, with explicit pads."""
    weights = node.optional(1)
    return resolve(node, node.input(0).dims, weights.dims if weights else None)


def resolve(node: Node, x: Shape, weights: Any = None) -> Window:
    """The window of a node whose input and weights have these shapes."""
    attrs, sizes = node.attrs, x[2:]
    rank, mode = len(sizes), attrs.get("auto_pad", "NOTSET")
    kernel = tuple(attrs.get("kernel_shape") or weights[2:])
    strides, dilations = (tuple(attrs.get(name) or (1,) * rank) for name in ("strides", "dilations"))
    pads = tuple(attrs.get("pads") or ()) if mode in ("NOTSET", "") else ()
    pads = pads or (0,) * (2 * rank)
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank or min(strides + dilations) < 1:
        raise ValueError(f"the kernel, strides, dilations or pads do not suit {rank} spatial axes")
    if any(isinstance(size, int) and size < 1 for size in kernel):
        raise ValueError("the kernel is empty")
    spans = math.prod(map(dims.scale, kernel)), *strides, *dilations, *map(abs, pads)
    limits.check(max(spans), limits.MOST_WINDOW, f"the window, stride, dilation or padding of {describe(node)}")
    given = Window(kernel, strides, dilations, pads[:rank], pads[rank:])
    is_same = mode in ("SAME_UPPER", "SAME_LOWER")
    if node.op == "ConvTranspose" and (is_same or attrs.get("output_shape")):
        wanted = (attrs.get("output_shape") or [size * stride for size, stride in zip(sizes, strides)])[-rank:]
        totals = [full - size for full, size in zip(spread_sizes(node, given, sizes), wanted, strict=True)]
    elif is_same:
        axes = zip(sizes, strides, given.extents)
        totals = [dims.maximum((dims.ceil_div(n, s) - 1) * s + extent - n, 0) for n, s, extent in axes]
    else:
        return given
    begins = tuple((dims.maximum(total, 0) + (mode != "SAME_UPPER")) // 2 for total in totals)
    return Window(kernel, strides, dilations, begins, tuple(total - begin for total, begin in zip(totals, begins)))


def spread_sizes(node: Node, window: Window, sizes: Shape) -> tuple[Any, ...]:
    """The sizes of a transposed convolution's result before its pads are cropped."""
    axes = zip(sizes, window.strides, window.extents, node.attrs.get("output_padding") or [0] * len(sizes))
    return tuple((size - 1) * stride + extent + extra for size, stride, extent, extra in axes)


def window_counts(node: Node, unifier: Unifier, window: Window, sizes: Shape) -> tuple[Any, ...]:
    """How many windows lie along each spatial axis."""

    def count(size: Dim, stride: int, extent: int, begin: Dim, end: Dim) -> Dim:
        if node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
            result = dims.ceil_div(size, stride)
        elif node.attrs.get("ceil_mode"):  # The last window must start before the trailing pads.
            result = dims.ceil_div(size + begin + dims.minimum(end - extent + stride, 0), stride)
        else:
            result = (size + begin + end - extent) // stride + 1
        unifier.at_least(result, 1, "the window does not fit")
        return result

    return tuple(map(count, sizes, window.strides, window.extents, window.pads_begin, window.pads_end))


def gather_taps(node: Node, window: Window, x: Array, fill: Any = 0) -> list[Array]:
    """For each place in the kernel, the element that it meets in every window."""
    counts = window_counts(node, Unifier(), window, x.shape[2:])
    axes = zip(x.shape[2:], counts, window.strides, window.extents, window.pads_begin)
    margins: Any = [
        (begin, dims.maximum((count - 1) * s + extent - begin - n, 0)) for n, count, s, extent, begin in axes
    ]
    padded = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill) if np.any(margins) else x
    return [padded[tap] for tap in window.taps(counts)]
