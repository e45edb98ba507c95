"""A case and its verdict as text."""

import onnx
from onnx import helper, numpy_helper

SHOWN_ELEMENTS = 10


def describe(case, verdict=None):
    lines = [f"opset {case.draft.opset}", *_graph_lines(case.model.graph)]
    lines += [f"trial {i}: { {name: a.shape for name, a in case.feed(i).items()} }" for i in case.draft.trials]
    if verdict:
        steps = verdict.plan.walk() if verdict.plan else ()
        lines += [f"{' '.join(step.values)}: {step.op} by {step.routine} {step.params}" for step in steps]
        lines += verdict.detail.splitlines()
    return "".join(f"    {line}\n" for line in lines)


def _graph_lines(graph):
    """Small constants stand where they are used."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shown = {name: _listed(a) if a.size <= SHOWN_ELEMENTS else f"{name}{a.shape}" for name, a in arrays.items()}
    yield "inputs " + ", ".join(map(_declaration, graph.input))
    for node in graph.node:
        bodies = [attribute for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]
        keywords = [f"{a.name}={helper.get_attribute_value(a)}".strip() for a in node.attribute if a not in bodies]
        arguments = [*(shown.get(name, name) for name in node.input), *keywords]
        yield f"{', '.join(node.output)} = {node.op_type}({', '.join(arguments)})"
        for body in bodies:
            yield from (f"  {body.name}: {line}" for line in _graph_lines(body.g))
    yield "outputs " + ", ".join(output.name for output in graph.output)


def _listed(array):
    return str((array.astype(float).round(5) if array.dtype.kind == "f" else array).tolist())


def _declaration(info):
    tensor = info.type.tensor_type
    sizes = [dim.dim_param or (str(dim.dim_value) if dim.HasField("dim_value") else "?") for dim in tensor.shape.dim]
    shape = f"[{', '.join(sizes)}]" if tensor.HasField("shape") else ""
    return f"{info.name} {helper.tensor_dtype_to_np_dtype(tensor.elem_type)}{shape}"
