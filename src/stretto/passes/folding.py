"""Work that can be done before any input is known, or need not be done twice."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from stretto.errors import StrettoError
from stretto.graph import Node, Value
from stretto.graph.dims import symbols_of
from stretto.limits import FREE_ELEMENTS
from stretto.ops import evaluate
from stretto.ops.fallback import CAPTURES
from stretto.ops.registry import FUSED
from stretto.passes.editor import Editor, Rewrite
from stretto.passes.inference import infer_node

MIRROR = "_mirror"  # In the name of a node that repeats another on purpose, to save memory. ONNX files keep it.
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_CONVOLUTIONS = ("Conv", "ConvTranspose")  # Their fast routines need constant weights, whatever those cost.
_COMPARED_ELEMENTS = 16  # Larger constants are equal only if they are the same value, which spares reading weights.


def fold_constants(edit: Editor, node: Node) -> Sequence[Value] | None:
    """Compute a node whose inputs are all constant, unless that is random or makes the model much larger."""
    arrays = {value: value.constant for value in node.reads if value.constant is not None}
    if not all(value.is_sized for value in node.outputs):
        infer_node(edit.graph, node)  # Earlier folding may have settled what the shape depends on.
    if _reads_sizes(node) or len(arrays) < len(set(node.reads)) or not is_pure(node):
        return None
    if any(array.dtype.hasobject for array in arrays.values()):  # Work on strings has no bound in time or room.
        return None
    count = sum(math.prod(s for s in value.shape or () if isinstance(s, int)) for value in node.outputs)
    sizes = [array.size for array in arrays.values()]
    is_kernel = any(r.op in _CONVOLUTIONS and r.optional(1) is node.output for r in edit.readers(node.output))
    growth = max(0, count - max(sizes, default=0))
    if growth > edit.foldable_elements or (not is_kernel and count > max(FREE_ELEMENTS, sum(sizes))):
        return None
    edit.foldable_elements -= growth
    try:
        results = evaluate(node, arrays)
    except StrettoError:
        return None  # The run reports it.
    return [edit.constant(array) for array in results] if all(isinstance(r, np.ndarray) for r in results) else None


def fold_sizes(edit: Editor, node: Node) -> Sequence[Value] | None:
    """Replace arithmetic on shapes by its result, so that it no longer reads the tensors."""
    known = [(value.sizes, value.dtype) for value in node.outputs if value.sizes is not None]
    # An Identity that names a second output would be folded and merged with the first for ever.
    if len(known) < len(node.outputs) or node.op in ("Sizes", "Identity"):
        return None
    return [edit.sizes(sizes, dtype) for sizes, dtype in known]


def common_subexpressions() -> Rewrite:
    """A rewrite that replaces a node by an equal one that it has seen."""
    seen: dict[Hashable, Node] = {}

    def merge_equal_nodes(edit: Editor, node: Node) -> Sequence[Value] | None:
        if not is_pure(node):
            return None
        key = _signature(node)
        twin = seen.setdefault(key, node)
        if twin is node or node.op == "Identity":
            return None
        if edit.is_live(twin) and _signature(twin) == key:
            return twin.outputs
        seen[key] = node
        return None

    return merge_equal_nodes


def _reads_sizes(node: Node) -> bool:
    views = [node.attrs["view"]] if node.op == "Strided" else [factor.view for factor in node.attrs.get("factors", ())]
    sizes = (size for view in views for size in (*view.shape, *view.strides, view.offset))
    return node.op == "Sizes" or any(map(symbols_of, sizes))


def is_pure(node: Node) -> bool:
    """Whether equal inputs give equal results. A body, or a user's own operator, might be random."""
    return node.domain in ("", FUSED) and CAPTURES not in node.attrs and not node.op.startswith(_RANDOM)


def _signature(node: Node) -> Hashable:
    inputs = tuple(_identity(value) for value in (*node.inputs, *node.extras))
    attrs = tuple((name, _frozen(attr)) for name, attr in sorted(node.attrs.items()))
    return node.domain, node.op, node.opset, inputs, attrs, node.epilogue, len(node.outputs), MIRROR in node.name


def _identity(value: Value | None) -> Hashable:
    if value is not None and value.constant is not None and value.constant.size <= _COMPARED_ELEMENTS:
        return _frozen(value.constant)
    return value


def _frozen(attr: Any) -> Hashable:
    if isinstance(attr, np.ndarray):
        return attr.dtype, attr.shape, tuple(attr.flat) if attr.dtype == object else attr.tobytes()
    if isinstance(attr, tuple | list):
        return tuple(map(_frozen, attr))
    return attr if isinstance(attr, Hashable) else id(attr)
