"""MXNet's two formats, written from their descriptions, and the public checkpoints if they are at hand."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

PUBLIC = Path(__file__).parents[2] / "shared/data/mxnet"
needs_public_files = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public MXNet checkpoints are not there")
CODES = {"float32": 0, "float64": 1, "float16": 2, "uint8": 3, "int32": 4, "int64": 6, "bool": 7}


def symbol(*layers, version=10901):
    """Each layer is (name, operator, inputs, attributes). Other names are variables, and the last layer is the head."""
    nodes, ids = [], {}

    def add(name, op, inputs, attrs):
        entries = [[ids[x] if x in ids else add(x, "null", [], {}), 0, 0] for x in inputs]
        nodes.append({"op": op, "name": name, "attrs": {k: str(v) for k, v in attrs.items()}, "inputs": entries})
        return ids.setdefault(name, len(nodes) - 1)

    heads = [[add(*layer), 0, 0] for layer in layers][-1:]
    arguments = [at for at, node in enumerate(nodes) if node["op"] == "null"]
    attrs = {"attrs": {"mxnet_version": ["int", version]}} if version else {}
    return json.dumps({"nodes": nodes, "arg_nodes": arguments, "heads": heads, **attrs}, indent=1)


def params(arrays, version=2):
    def record(array):
        header = [b"", struct.pack("<I", 0xF993FAC8), *(struct.pack("<Ii", 0xF993FAC7 + v, 0) for v in (2, 3))][version]
        shape = struct.pack(f"<i{array.ndim}{'q' if version else 'I'}", array.ndim, *array.shape)
        return header + shape + struct.pack("<3i", 1, 0, CODES[array.dtype.name]) + array.tobytes()

    names = [struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays]
    count = struct.pack("<Q", len(arrays))
    return b"".join([struct.pack("<QQ", 0x112, 0), count, *map(record, arrays.values()), count, *names])


def small_net(seed=0):
    """A graph and its parameters."""
    statistics = ["gamma", "beta", "mean", "var"]
    text = symbol(
        ("conv", "Convolution", ["data", "w"], {"kernel": (3, 3), "pad": (1, 1), "num_filter": 8, "no_bias": True}),
        ("norm", "BatchNorm", ["conv", *statistics], {"eps": 0.001}),
        ("relu", "Activation", ["norm"], {"act_type": "relu"}),
        ("pool", "Pooling", ["relu"], {"global_pool": True, "pool_type": "avg"}),
        ("fc", "FullyConnected", ["pool", "fc_w", "fc_b"], {"num_hidden": 5}),
        ("prob", "SoftmaxOutput", ["fc", "prob_label"], {}),
    )
    shapes = {"arg:w": (8, 3, 3, 3), "arg:fc_w": (5, 8), "arg:fc_b": (5,), "arg:gamma": (8,), "arg:beta": (8,)}
    rng = np.random.default_rng(seed)
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return text, arrays | {name: rng.random(8, np.float32) + 0.5 for name in ("aux:mean", "aux:var")}
