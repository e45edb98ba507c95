"""Graph in, graph out: the public toolkit, and in the other modules the pipeline's folding and fusion."""

from stretto.graph import IndexedGraph
from stretto.passes.builder import GraphBuilder
from stretto.passes.gradients import gradient, register_gradient, unregister_gradient
from stretto.passes.registry import apply_passes, register_pass, registered_passes, unregister_pass

__all__ = [
    "GraphBuilder",
    "IndexedGraph",
    "apply_passes",
    "gradient",
    "register_gradient",
    "register_pass",
    "registered_passes",
    "unregister_gradient",
    "unregister_pass",
]
