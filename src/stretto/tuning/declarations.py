"""Holding the shapes that a model declares against those that its layers produce."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stretto.errors import InputError, ModelError
from stretto.formats.layers import LayerOutput, layer_outputs
from stretto.graph import Graph, Value
from stretto.options import INFER_ONLY, VALIDATE_ONLY, Options
from stretto.passes.inference import inferred_copy
from stretto.signature import format_shape, squeezed


def check_declarations(source: Graph, options: Options) -> None:
    """Raise an error for the first layer whose declared shape is wrong, or is lacking if the options demand it."""
    if (method := options.shape_inference_method) == INFER_ONLY:
        return
    source = source.attrs.get("main", source)  # Without its preprocess and postprocess nets.
    outputs, values = layer_outputs(source), _by_name(inferred_copy(source))
    at_ones = functools.cache(lambda: _inferred_at_ones(source))
    for name, output in outputs.items():
        value, declared = values[name], output.declared
        if declared is not None and not declared and value.shape:  # Many exporters write this for an unknown rank.
            declared = None
        if method == VALIDATE_ONLY and value.dtype is not None and (declared is None or None in declared):
            stated = "no shape" if declared is None else f"only the shape {format_shape(declared)}"
            raise ModelError(f"{_label(output)} declares {stated} for {name!r}, and validate_only fills no gaps")
        agrees = functools.partial(_agrees, declared, expands=options.allow_expanded_dims)
        if not agrees(value) and not (name in at_ones() and agrees(at_ones()[name])):
            remedy = "allow_expanded_dims" if agrees(value, expands=True) else f"shape_inference_method={INFER_ONLY!r}"
            raise ModelError(
                f"{_label(output)} gives {name!r} the shape {format_shape([*map(_size, value.shape or ())])}, "
                f"but the model declares {format_shape(declared or ())}; {remedy} accepts that"
            )


def _agrees(declared: Sequence[Any] | None, value: Value, expands: bool) -> bool:
    """Only fixed sizes can contradict. Old exporters declare an open size as 0."""
    if declared is None or value.shape is None:
        return True
    stated = tuple(size if isinstance(size, int) and size else None for size in declared)
    found = tuple(size if isinstance(size, int) else None for size in value.shape)
    if expands:
        return _match_but_for_ones(squeezed(stated), squeezed(found))
    return len(stated) == len(found) and all(None in pair or pair[0] == pair[1] for pair in zip(stated, found))


@functools.lru_cache(1024)
def _match_but_for_ones(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> bool:
    """An open size matches any, and may also be 1."""
    if not (a and b):
        return not any(size is not None for size in (*a, *b))
    return (
        ((None in (a[0], b[0]) or a[0] == b[0]) and _match_but_for_ones(a[1:], b[1:]))
        or (a[0] is None and _match_but_for_ones(a[1:], b))
        or (b[0] is None and _match_but_for_ones(a, b[1:]))
    )


def _inferred_at_ones(source: Graph) -> dict[str, Value]:
    """Inference takes open sizes not to be 1, as where it squeezes, whereas the model may have been declared for 1."""
    shapes = {x.name: tuple(n if isinstance(n, int) else 1 for n in x.shape) for x in source.inputs if x.shape}
    with suppress(ModelError, InputError):
        return {name: value for name, value in _by_name(inferred_copy(source, shapes)).items() if value.is_sized}
    return {}


def _by_name(graph: Graph) -> dict[str, Value]:
    return {value.name: value for node in graph.nodes for value in node.outputs}


def _label(output: LayerOutput) -> str:
    return f"the layer {output.layer!r} ({output.op})"


def _size(size: Any) -> int | str | None:
    return size if size is None or isinstance(size, int) else str(size)
