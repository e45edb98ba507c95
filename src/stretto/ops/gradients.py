"""What only differentiation gives a meaning."""

from __future__ import annotations

from stretto.ops.registry import FUSED, Array, operator
from stretto.ops.unifier import same_shape


@operator("StopGradient", same_shape, FUSED, backward=lambda node: [node.output.shape], moves=True)
def stop_gradient(x: Array) -> Array:
    return x
