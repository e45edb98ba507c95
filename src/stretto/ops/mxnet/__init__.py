"""MXNet's operators, as they behave in inference. Each is written once, in ONNX's operators."""

from stretto.ops.mxnet import elementwise, layers, tensors, windows  # noqa: F401
from stretto.ops.mxnet.definitions import DEFINITIONS, MXNET

__all__ = ["DEFINITIONS", "MXNET"]
