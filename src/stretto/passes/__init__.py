"""Graph in, graph out: the public toolkit, and in the other modules the pipeline's folding and fusion."""

from stretto.graph import IndexedGraph
from stretto.passes.annotation import infer_shape, infer_type
from stretto.passes.builder import GraphBuilder
from stretto.passes.devices import place_device
from stretto.passes.gradients import gradient, register_gradient, unregister_gradient
from stretto.passes.memory import plan_memory
from stretto.passes.mutation import order_mutation
from stretto.passes.mxnet import lower_mxnet
from stretto.passes.printing import print_graph_ir
from stretto.passes.registry import apply_passes, register_pass, registered_passes, unregister_pass
from stretto.passes.serialization import load_json, save_json

__all__ = [
    "GraphBuilder",
    "IndexedGraph",
    "apply_passes",
    "gradient",
    "infer_shape",
    "infer_type",
    "load_json",
    "lower_mxnet",
    "order_mutation",
    "place_device",
    "plan_memory",
    "print_graph_ir",
    "register_gradient",
    "register_pass",
    "registered_passes",
    "save_json",
    "unregister_gradient",
    "unregister_pass",
]
