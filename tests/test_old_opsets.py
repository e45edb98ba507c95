"""Forms of operators from before opset 7, which ONNX Runtime mostly refuses, against NumPy."""

import numpy as np
import pytest
from test_ops import SHAPE, build, image

import stretto
from stretto import ModelError

x = image()["x"]
FOUR = np.array([1, 2, 3, 4], np.float32)
CHANNELS, LISTED = FOUR[:, None, None], "#[1.0, 2.0, 3.0, 4.0]"
CASES = [
    (6, f"y = Add <broadcast = 1, axis = 1> (x, {LISTED})", x + CHANNELS),
    (1, f"y = Div <broadcast = 1, axis = -3, consumed_inputs = [0]> (x, {LISTED})", x / CHANNELS),
    (6, f"r = Relu (x); y = Greater <broadcast = 1, axis = 1> (r, {LISTED})", x > CHANNELS),
    (6, "y = Mul <broadcast = 1> (x, #[2.0])", x * 2),
    (6, f"y = PRelu (x, {LISTED})", np.where(x < 0, x * CHANNELS, x)),
    (1, 'y = Cast <to = "INT32"> (x)', x.astype(np.int32)),
    (1, "y = Concat (x, x)", np.concatenate([x, x], 1)),
    (1, "y = Reshape <shape = [0, -1]> (x)", x.reshape(2, -1)),
    (1, "y = Pad <paddings = [0, 0, 1, 0, 0, 0, 0, 2]> (x)", np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])),
    (1, "y = Clip <max = 0.5> (x)", np.minimum(x, 0.5)),
    (1, "a, y = Split <axis = 1> (x, #[1.0, 3.0])", x[:, 1:]),
    (1, "a, y = Split <axis = 1, split = [3, 1]> (x)", x[:, 3:]),
    (1, "y = Tile (x, #[3.0], #[2.0])", np.tile(x, (3, 1))),
    (1, "y = Upsample <height_scale = 2.0, width_scale = 3.0> (x)", x.repeat(2, 2).repeat(3, 3)),
    (1, "y = GlobalLpPool <p = 3.0> (x)", (abs(x) ** 3).sum((2, 3), keepdims=True) ** (1 / 3)),
    (1, "y = Selu (x)", 1.0507 * np.where(x < 0, 1.6732 * np.expm1(x), x)),
    (6, "y = Dropout <is_test = 1> (x)", x),
    (
        6,
        f"y = BatchNormalization <is_test = 1, epsilon = 0.0> (x, {', '.join([LISTED] * 4)})",
        (x - CHANNELS) * np.sqrt(CHANNELS) + CHANNELS,
    ),
]


@pytest.mark.parametrize(("opset", "body", "expected"), CASES, ids=[body for _, body, _ in CASES])
def test_old_form(opset, body, expected):
    for shape in (SHAPE, "nchw"):
        result = stretto.load(build(opset, shape, body)).run(image())["y"]
        np.testing.assert_allclose(result, expected, 2e-6, 2e-6, strict=True)


def test_alignment_needs_a_rank():
    model = build(*CASES[0][:1], SHAPE, CASES[0][1])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ModelError, match="needs inputs of known rank"):
        stretto.load(model)
