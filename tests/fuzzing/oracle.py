"""Onnxruntime, given one node at a time, so that no optimization of its own can take part."""

import numpy as np
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as native

MICROSOFT = "com.microsoft"

_REFUSALS = (native.Fail, native.InvalidArgument, native.InvalidGraph, native.NotImplemented, native.RuntimeException)
_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_OPTIONS.intra_op_num_threads, _OPTIONS.log_severity_level, _OPTIONS.enable_cpu_mem_arena = 1, 4, False


class Unfit(Exception):
    """What a maker attempted is invalid, or has no answer that is certain. It is dropped."""


def need(condition):
    if not condition:
        raise Unfit


def model_of(graph, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def run_node(node, opset, feeds):
    """The node's results for each feed."""
    inputs = [helper.make_tensor_value_info(name, type_code(a.dtype), None) for name, a in feeds[0].items()]
    graph = helper.make_graph([node], "node", inputs, [*map(helper.make_empty_tensor_value_info, node.output)])
    try:
        session = onnxruntime.InferenceSession(
            model_of(graph, opset).SerializeToString(), _OPTIONS, ["CPUExecutionProvider"], enable_fallback=False
        )
        return [session.run(None, feed) for feed in feeds]
    except _REFUSALS as error:
        raise Unfit(str(error)) from error
