"""Functions that exporters spell out, recognised as the operators that they are."""

from __future__ import annotations

import math

import numpy as np

from stretto.graph import Node, Value
from stretto.passes.editor import Editor, rewrites
from stretto.passes.patterns import Pattern, call, is_close, match, scalar
from stretto.passes.queries import is_broadcast, is_float32, reduced_axes

x, gate, epsilon = Pattern(), Pattern(), Pattern()

_GELU_FORMS = {
    "none": [0.5 * x * (1 + call("Erf", x / math.sqrt(2)))],
    "tanh": [
        0.5 * x * (1 + call("Tanh", math.sqrt(2 / math.pi) * cubic))
        for cubic in (x + 0.044715 * x * x * x, x * (1 + 0.044715 * x * x))
    ],
}

hard_sigmoid = call("HardSigmoid", x)

mean = call("ReduceMean", x)
centred = x - mean
variance = call("ReduceMean", centred * centred)
mean_square = call("ReduceMean", x * x)


def _normalized(value: Pattern, spread: Pattern) -> list[Pattern]:
    root = call("Sqrt", spread + epsilon)
    return [value / root, value * call("Reciprocal", root), value * (1 / root)]


_NORM_FORMS = {
    "LayerNormalization": (_normalized(centred, variance), (mean, variance)),
    "RMSNormalization": (_normalized(x, mean_square), (mean_square,)),
}


@rewrites("Mul")
def recognize_gelu(edit: Editor, node: Node) -> Value | None:
    for approximate, forms in _GELU_FORMS.items():
        if (found := match(edit, node, *forms)) and _keeps_shape(found[x], node):
            return edit.add("Gelu", found[x], approximate=approximate)
    return None


@rewrites("Mul")
def recognize_hard_swish(edit: Editor, node: Node) -> Value | None:
    found = match(edit, node, x * call("Clip", x + 3, 0, 6) / 6, x * hard_sigmoid)
    if found is None or not _keeps_shape(found[x], node):
        return None
    step = found[hard_sigmoid].producer if hard_sigmoid in found else None
    if step is not None and not (is_close(step.attrs["alpha"], 1 / 6) and is_close(step.attrs["beta"], 0.5)):
        return None
    return edit.add("HardSwish", found[x])


@rewrites("Div", "Mul")
def recognize_norm(edit: Editor, node: Node) -> Value | None:
    """Layer and RMS norms over the last axes. The gain is one; folding then absorbs the real gain and shift."""
    for op, (forms, means) in _NORM_FORMS.items():
        found = match(edit, node, *forms)
        if found is None or not _keeps_shape(found[x], node) or (small := scalar(found[epsilon])) is None:
            continue
        first_axes = {_first_of_last_axes(found[part].producer) for part in means}
        if len(first_axes) != 1 or (axis := first_axes.pop()) is None:
            continue
        shape = [size for size in found[x].dims[axis:] if isinstance(size, int)]
        if len(shape) == -axis:
            gain = edit.constant(np.ones(shape, np.float32))
            return edit.add(op, found[x], gain, axis=axis, epsilon=small, stash_type=1)
    return None


@rewrites("Add")
def factor_out_shortcut(edit: Editor, node: Node) -> Value | None:
    """x + x·s is x · (1 + s), which moves the addition to the smaller tensor."""
    found = match(edit, node, x + x * gate)
    if found is None or not _keeps_shape(found[x], node) or not is_broadcast(found[gate].dims, found[x].dims):
        return None
    return edit.add("Mul", found[x], edit.add("Add", found[gate], edit.constant(1, np.float32)))


def _keeps_shape(value: Value, node: Node) -> bool:
    return is_float32(value) and value.shape == node.output.shape


def _first_of_last_axes(reduction: Node | None) -> int | None:
    """Counted from the end, if the node reduces the last axes and keeps them."""
    if reduction is None or not reduction.attrs["keepdims"] or (axes := reduced_axes(reduction)) is None:
        return None
    return -len(axes) if axes[0] == len(reduction.output.dims) - len(axes) else None
