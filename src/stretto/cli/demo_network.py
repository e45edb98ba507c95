"""A MobileNet-like classifier with seeded weights, so that the demo needs no download."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGE_SHAPE = (1, 3, 160, 160)
CLASSES = 1000


class _Block(NamedTuple):
    kernel: int
    expanded: int
    channels: int
    stride: int
    activation: str
    has_excitation: bool


_BLOCKS = (
    _Block(3, 64, 24, 2, "relu6", False),
    _Block(3, 72, 24, 1, "relu6", False),
    _Block(5, 96, 40, 2, "relu6", True),
    _Block(5, 120, 40, 1, "relu6", True),
    _Block(3, 240, 80, 2, "hard_swish", False),
    _Block(3, 480, 80, 1, "hard_swish", True),
    _Block(5, 480, 160, 2, "hard_swish", True),
    _Block(5, 960, 160, 1, "hard_swish", True),
)

# What restores a mean square of about 1 after each activation of a unit normal.
_GAINS = {None: 1.0, "relu6": 1.41, "hard_swish": 1.5}


def demo_network() -> onnx.ModelProto:
    """The same model on every call, from ``image`` to ``logits``."""
    net = _Builder()
    x = net.conv_norm(_Map("image", 3), 16, kernel=3, stride=2, activation="hard_swish")
    for block in _BLOCKS:
        x = net.inverted_residual(x, block)
    x = net.conv_norm(x, 960, activation="hard_swish")
    features = net.node("Flatten", net.node("GlobalAveragePool", x.name))
    net.node("Gemm", features, net.weights(CLASSES, x.channels), net.noise(CLASSES), transB=1)
    net.nodes[-1].output[0] = "logits"
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, IMAGE_SHAPE)
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, (IMAGE_SHAPE[0], CLASSES))
    graph = helper.make_graph(net.nodes, "demo", [image], [logits], net.constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)], producer_name="stretto")


class _Map(NamedTuple):
    name: str
    channels: int


class _Builder:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def constant(self, values: np.ndarray | float) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, np.float32), f"weight_{len(self.constants)}"))
        return self.constants[-1].name

    def noise(self, size: int, around: float = 0.0) -> str:
        return self.constant(around + self.rng.uniform(-0.1, 0.1, size))

    def weights(self, *shape: int) -> str:
        """Scaled so that a layer keeps the mean square of its input."""
        return self.constant(self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    def conv_norm(
        self, x: _Map, channels: int, kernel: int = 1, stride: int = 1, group: int = 1, activation: str | None = None
    ) -> _Map:
        weights = self.weights(channels, x.channels // group, kernel, kernel)
        geometry = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        y = self.node("Conv", x.name, weights, group=group, **geometry)
        scale, bias, mean, variance = (self.noise(channels, around) for around in (_GAINS[activation], 0, 0, 1))
        y = self.node("BatchNormalization", y, scale, bias, mean, variance)
        if activation == "relu6":
            y = self.node("Clip", y, self.constant(0), self.constant(6))
        elif activation == "hard_swish":
            y = self.node("HardSwish", y)
        return _Map(y, channels)

    def squeeze_excite(self, x: _Map) -> _Map:
        narrow = x.channels // 4
        y = self.node("GlobalAveragePool", x.name)
        y = self.node("Relu", self.node("Conv", y, self.weights(narrow, x.channels, 1, 1), self.noise(narrow)))
        # Gates start mostly open, or each would halve the signal.
        y = self.node("Conv", y, self.weights(x.channels, narrow, 1, 1), self.noise(x.channels, around=2))
        return _Map(self.node("Mul", x.name, self.node("HardSigmoid", y, alpha=1 / 6)), x.channels)

    def inverted_residual(self, x: _Map, block: _Block) -> _Map:
        y = self.conv_norm(x, block.expanded, activation=block.activation)
        y = self.conv_norm(y, y.channels, block.kernel, block.stride, y.channels, block.activation)
        if block.has_excitation:
            y = self.squeeze_excite(y)
        y = self.conv_norm(y, block.channels)
        if block.stride == 1 and x.channels == y.channels:
            return _Map(self.node("Add", x.name, y.name), y.channels)
        return y
