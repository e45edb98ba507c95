"""Sequences, optionals, strings and narrow types as inputs, as outputs and in between."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from test_ops import SHAPE, build, image, inferred, oracle

import stretto
from stretto import InputError


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def number(name, value):
    return f"{name} = Constant <value_int: int = {value}> ()"


KNOWN_ITEMS = [
    f"{number('i', -1)}; s = SplitToSequence <axis = 1, keepdims = 0> (x); a = SequenceAt (s, i); y = Relu (a)",
    f"{number('i', 2)}; {number('n', 3)}; s = SplitToSequence <axis = 2> (x, n); y = SequenceAt (s, i)",
    f"{number('i', 1)}; s = SplitToSequence <axis = -1> (x, #[1, 3, 2]); y = SequenceAt (s, i)",
    "r = Relu (x); s = SequenceConstruct (x, r); y = ConcatFromSequence <axis = -1, new_axis = 1> (s)",
    "e = SequenceEmpty (); r = Neg (x); s = SequenceInsert (e, x); t = SequenceInsert (s, r);"
    "y = ConcatFromSequence <axis = 1> (t)",
]
OTHERS = [
    f"{number('i', 1)}; r = Neg (x); s = SequenceConstruct (x); t = SequenceInsert (s, r, i); y = SequenceAt (t, i)",
    "s = SplitToSequence <axis = 1> (x); t = SequenceErase (s); y = ConcatFromSequence <axis = 0> (t)",
    "o = Optional (x); y = OptionalGetElement (o)",
    "s = SplitToSequence (x); o = Optional (s); t = OptionalGetElement (o); y = ConcatFromSequence <axis = 1> (t)",
    "s = SplitToSequence (x); t = SequenceMap <body = b (float[1, 4, 7, 6] a) => (float[1, 4, 7, 6] r)"
    "{ r = Relu (a) }> (s); y = ConcatFromSequence <axis = 0> (t)",
]


@pytest.mark.parametrize("shape", [SHAPE, ("n", *SHAPE[1:])])
@pytest.mark.parametrize("body", KNOWN_ITEMS + OTHERS)
def test_tensor_from_a_container_has_type_and_rank(body, shape):
    model = build(21, shape, body)
    (expected,), loaded, result = oracle(model, image()), stretto.load(model), inferred(model).outputs[0]
    np.testing.assert_array_equal(loaded.run(image())["y"], expected, strict=True)
    assert (result.dtype, len(result.shape)) == (expected.dtype, expected.ndim)
    if body in KNOWN_ITEMS:
        assert not [step.op for step in loaded.plan.walk() if step.routine.endswith("/naive")]


APPEND = "(seq(float[n]) s, float[2] x, int64 i) => (seq(float[n]) y) { y = SequenceInsert (s, x, i) }"


def test_sequence_result_is_the_callers_own():
    model, first = stretto.load(parse(APPEND)), np.ones(1, np.float32)
    feed = {"s": [first, [2, 3]], "x": np.zeros(2, np.float32), "i": -1}
    result = model.run(feed)["y"]
    assert [item.tolist() for item in result] == [[1], [0, 0], [2, 3]]
    assert {item.dtype for item in result} == {first.dtype} and len(feed["s"]) == 2
    assert not np.shares_memory(result[0], first) and not np.shares_memory(result[1], feed["x"])


@pytest.mark.parametrize(
    ("items", "position", "message"),
    [
        (np.ones(2), 0, r"'s' is a sequence\(float32\), so it takes a list, but got ndarray"),
        ([[1.0], ["a"]], 0, r"'s\[1\]' holds strings"),
        ([np.ones((1, 1))], 0, r"'s\[0\]' has 2 dimensions, but the model expects 1"),
        ([[1.0]], 2, "position 2 is out of range for a sequence of length 1"),
    ],
)
def test_bad_sequence_is_named(items, position, message):
    with pytest.raises(InputError, match=message):
        stretto.load(parse(APPEND)).run({"s": items, "x": [0, 0], "i": position})


def test_optional_input_may_be_none_or_absent():
    test = stretto.load(parse("(optional(float[2]) o) => (bool y) { y = OptionalHasElement (o) }"))
    assert [test.run(feed)["y"] for feed in ({}, {"o": None}, {"o": [1, 2]})] == [False, False, True]
    use = stretto.load(parse("(optional(float[2]) o) => (float[2] y) { x = OptionalGetElement (o) y = Neg (x) }"))
    assert use.run({"o": [1, 2]})["y"].tolist() == [-1, -2]
    with pytest.raises(InputError, match="the optional is empty"):
        use.run({})


def test_strings():
    body = "{ d = StringConcat (x, x) c = Concat <axis = 0> (x, d) y = Pad (c, pads) }"
    model = stretto.load(parse(f"(string[n] x) => (string[m] y) <int64[2] pads = {{1, 0}}> {body}"))
    for words in (["a", "ü"], np.array(["a", "ü"]), [b"a", "ü".encode()]):
        np.testing.assert_array_equal(
            model.run({"x": words})["y"], np.array(["", *"aü", "aa", "üü"], object), strict=True
        )
    for words, message in ((np.array(["a", 1], object), "holds int values"), ([b"\xff"], "not UTF-8")):
        with pytest.raises(InputError, match=message):
            model.run({"x": words})


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_narrow_type_passes_through(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    kind = onnx.TensorProto.DataType.Name(code).lower()
    body = f"{{ t = Transpose (x) f = Cast <to = 1> (t) d = Add (f, f) y = Cast <to = {code}> (d) }}"
    model = stretto.load(parse(f"({kind}[n, 3] x) => ({kind}[3, n] y) {body}"))
    for x in ([[1, 2, 3]], np.array([[1, 2, 3]]).astype(dtype)):
        result = model.run({"x": x})["y"]
        assert (result.dtype, result.astype(float).tolist()) == (dtype, [[2], [4], [6]])
    if "int" in name:
        with pytest.raises(InputError, match="cannot hold its value 16"):
            model.run({"x": [[1, 2, 16]]})
