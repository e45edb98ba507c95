import ml_dtypes
import numpy as np
import pytest

from stretto.errors import InputError
from stretto.signature import TensorInfo, conform

FLOAT = np.dtype("float32")
INPUTS = [TensorInfo("image", FLOAT, ("n", 3, None)), TensorInfo("scale", FLOAT, ())]
IMAGE, SCALE = np.ones((2, 3, 4), FLOAT), np.array(2, FLOAT)
GRID = np.arange(6).reshape(2, 3)


def conform_one(data, dtype, shape=None):
    return conform([TensorInfo("x", np.dtype(dtype), shape)], {"x": data}, {})[0]


def test_suitable_arrays_come_in_order_and_are_not_copied():
    image, scale = conform(INPUTS, {"scale": SCALE, "image": IMAGE}, {})
    assert image is IMAGE and scale is SCALE


def test_defaults_fill_gaps_only():
    assert conform(INPUTS, {"image": IMAGE}, {"scale": SCALE})[1] is SCALE
    scale = conform(INPUTS, {"image": IMAGE, "scale": 5.0}, {"scale": SCALE})[1]
    assert (scale, scale.shape, scale.dtype) == (5, (), FLOAT)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize(
    "data",
    [
        *(GRID.astype(dtype) for dtype in ["float64", "float16", "int32", ">f4", ">i8", ml_dtypes.bfloat16]),
        GRID.tolist(),
        np.asfortranarray(GRID, FLOAT),
        np.frombuffer(b"\0" + GRID.astype(FLOAT).tobytes(), FLOAT, offset=1).reshape(2, 3),
    ],
)
def test_conversions(data, dtype):
    array = conform_one(data, dtype, (2, 3))
    assert array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    np.testing.assert_array_equal(array, GRID)


def test_strings_and_values_that_are_not_tensors():
    assert conform_one(["a", "bc"], object).tolist() == ["a", "bc"]
    sequence = [IMAGE, SCALE]
    assert conform([TensorInfo("s", None, None)], {"s": sequence}, {})[0] is sequence


def test_equal_names_need_not_have_equal_sizes():
    assert conform_one(GRID, "int64", ("n", "n")) is GRID


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        ([2**40], "int32", f"cannot hold its value {2**40}"),
        (1.5, "int64", "value 1.5"),
        ([np.nan], "int64", "value nan"),
        ([-1], "uint64", "value -1"),
        ([0, 2], "bool", "value 2"),
        ([1j], "float32", "complex128"),
        (["1"], "float32", "holds strings"),
        (None, "float32", "object values"),
        ([1], "object", "expects strings"),
        ([[1], [1, 2]], "float32", "not an array"),
    ],
)
def test_refused_conversions(data, dtype, message):
    with pytest.raises(InputError, match=f"input 'x' .*{message}"):
        conform_one(data, dtype)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (IMAGE, "must map input names .*'image'.*ndarray"),
        ({}, "^missing input 'image'; the model's inputs are 'image', 'scale'"),
        ({"imag": IMAGE}, "unknown input 'imag' .did you mean 'image'.*missing input 'image'"),
        ({"image": IMAGE, "scales": SCALE}, "unknown input 'scales' .did you mean 'scale'"),
        ({"image": IMAGE, 0: SCALE}, "unknown input 0"),
        ({"image": IMAGE[0]}, r"'image' has shape \[3, 4\], but the model expects \[n, 3, \?\]"),
        ({"image": IMAGE[:, :2]}, r"shape \[2, 2, 4\]"),
        ({"image": IMAGE, "scale": [1.0]}, r"expects \[\]"),
    ],
)
def test_bad_feeds(feed, message):
    with pytest.raises(InputError, match=message):
        conform(INPUTS, feed, {"scale": SCALE})
