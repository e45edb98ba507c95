"""MXNet's dense layers, norms, softmaxes and output layers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stretto.ops.builder import Builder, Tensor, Unsupported
from stretto.ops.mxnet.definitions import Attributes, Partial, chosen, define, same_rank
from stretto.ops.mxnet.windows import bias_unless
from stretto.ops.unifier import axis_of


def _dense_shapes(a: Attributes, y: Partial, x: Partial, *_: Partial) -> list[Partial]:
    return [None if a.flatten else same_rank(a, y, x)[0], (a.num_hidden, None), (a.num_hidden,)]


@define("FullyConnected", expects=_dense_shapes)
def fully_connected(
    g: Builder,
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    bias = bias_unless(no_bias, bias)
    if data.rank != 2 and not flatten:
        return (data @ weight.transpose(1, 0)).plus(bias)
    return g.Gemm(data if data.rank == 2 else g.Flatten(data), weight, bias, transB=1)


@define(
    "Embedding",
    expects=lambda a, y, *_: [y and y[:-1], (a.input_dim, a.output_dim)],
    dtype=lambda node, types: np.dtype(np.float32) if types[1] is None else types[1],
)
def embedding(g: Builder, data: Tensor, weight: Tensor, *, input_dim: int, output_dim: int) -> Tensor:
    return g.Gather(weight, g.Clip(data.to(np.int64), 0, input_dim - 1))


def _per_channel(a: Attributes, y: Partial, x: Partial, *parameters: Partial) -> list[Partial]:
    return [y, *[(x and x[getattr(a, "axis", 1)],)] * len(parameters)]


def _at_axis(target: int, axis: int, data: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply along ``axis`` a layer that works along ``target``."""
    order, axis, target = [*range(data.rank)], axis_of(axis, data.rank), axis_of(target, data.rank)
    order[axis], order[target] = target, axis
    return layer(data) if axis == target else layer(data.transpose(*order)).transpose(*order)


@define("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm", expects=_per_channel, in_place=(0,))
def batch_norm(
    g: Builder,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    eps: float = 0.001,
    fix_gamma: bool = True,
    axis: int = 1,
) -> Tensor:
    gain = g.Expand(g.constant(1, beta.dtype), g.Shape(beta)) if fix_gamma else gamma
    return _at_axis(1, axis, data, lambda x: g.BatchNormalization(x, gain, beta, moving_mean, moving_var, epsilon=eps))


@define("InstanceNorm", expects=_per_channel)
def instance_norm(g: Builder, data: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 0.001) -> Tensor:
    return g.InstanceNormalization(data, gamma, beta, epsilon=eps)


@define("LayerNorm", expects=_per_channel)
def layer_norm(g: Builder, data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int = -1, eps: float = 1e-5) -> Tensor:
    return _at_axis(-1, axis, data, lambda x: g.LayerNormalization(x, gamma, beta, epsilon=eps))


@define("L2Normalization")
def l2_normalization(g: Builder, data: Tensor, *, eps: float = 1e-10, mode: str = "instance") -> Tensor:
    axes = {"instance": range(1, data.rank), "channel": [1], "spatial": range(2, data.rank)}
    return data / g.Sqrt(g.ReduceSum(data * data, axes[chosen("mode", mode, axes)]) + eps)


@define("LRN")
def local_response_norm(
    g: Builder, data: Tensor, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0
) -> Tensor:
    return g.LRN(data, size=nsize, alpha=alpha, beta=beta, bias=knorm)


def _softmax(op: str) -> Callable[..., Tensor]:
    def lower(
        g: Builder, data: Tensor, *, axis: int = -1, temperature: float = 1.0, dtype: str | None = None
    ) -> Tensor:
        if dtype not in (None, data.dtype.name):
            raise Unsupported(f"dtype={dtype}")
        return g.apply(op, data if temperature == 1 else data / temperature, axis=axis)

    return lower


define("softmax")(_softmax("Softmax"))
define("log_softmax")(_softmax("LogSoftmax"))


@define("SoftmaxActivation")
def softmax_activation(g: Builder, data: Tensor, *, mode: str = "instance") -> Tensor:
    return g.Softmax(data, axis=1 if chosen("mode", mode, ("instance", "channel")) == "channel" else -1)


def _label_like(expected: Partial, label: Partial) -> Partial:
    """MXNet takes labels in several ranks."""
    return expected if label is None or len(label) == len(expected or ()) else None


def _classes(a: Attributes, y: Partial, x: Partial, label: Partial = None) -> list[Partial]:
    return [y, _label_like(x and ((x[0], *x[2:]) if a.multi_output else x[:-1]), label)]


@define("SoftmaxOutput", "Softmax", expects=_classes)
def softmax_output(
    g: Builder, data: Tensor, label: Tensor | None = None, *, multi_output: bool = False, preserve_shape: bool = False
) -> Tensor:
    if multi_output or preserve_shape or data.rank == 2:
        return g.Softmax(data, axis=1 if multi_output else -1)
    return g.Reshape(g.Softmax(g.Flatten(data), axis=1), g.Shape(data), allowzero=1)


def _targets(a: Attributes, y: Partial, x: Partial, label: Partial = None) -> list[Partial]:
    return [y, _label_like(x, label)]


define("LinearRegressionOutput", "MAERegressionOutput", expects=_targets)(lambda g, data, label=None: data)
define("LogisticRegressionOutput", expects=_targets)(lambda g, data, label=None: g.Sigmoid(data))
