"""Replacing functions by their bodies."""

from __future__ import annotations

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from stretto.errors import ModelError
from stretto.formats.expansions import EXPANSIONS
from stretto.formats.onnx_source import all_nodes
from stretto.formats.onnx_vetting import check_nodes
from stretto.ops.registry import OPERATORS
from stretto.ops.schemas import schema_of


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without the model's own functions, and without the standard operators that have a body but no rule."""
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
            check_nodes(model)
    except (RuntimeError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error}") from error
    tried: set[tuple[str, str]] = set()
    while not (composite := _composite_operators(model)) <= tried:  # A body may use further such operators.
        tried |= composite
        try:
            typed = onnx.shape_inference.infer_shapes(model)  # Some bodies depend on the types of their inputs.
            inlined = onnx.inliner.inline_selected_functions(typed, list(composite), inline_schema_functions=True)
        except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            break  # They stay whole and fall back, or the reader names the faulty node.
        del inlined.graph.output[:]  # Inference has added to what the author declared.
        inlined.graph.output.extend(model.graph.output)
        model = inlined
    return model


def _composite_operators(model: onnx.ModelProto) -> set[tuple[str, str]]:
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    used = {(node.domain, node.op_type) for node in all_nodes(model.graph.node)} - OPERATORS.keys() - EXPANSIONS.keys()
    schemas = (schema_of(op, domain, opsets.get(domain)) for domain, op in used)
    return {(s.domain, s.name) for s in schemas if s and (s.has_function or s.has_context_dependent_function)}  # type: ignore[attr-defined]
