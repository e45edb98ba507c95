"""Control flow, and sizes that depend on data."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from small_models import assert_close, normal, onnxruntime_outputs

import stretto
from stretto import ops


def parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def naive_steps(model):
    return [step.op for step in model.plan.walk() if step.routine.endswith("naive")]


def check(source, *feeds):
    model = stretto.load(source)
    for feed in feeds:
        expected = onnxruntime_outputs(source, feed)
        assert_close(model.run(feed), expected)
        assert_close(ops.run_reference(stretto.read(source), feed), expected)
    return model


BRANCHES = parse(
    """(float[n, 16] x, bool c) => (float[n, 16] y) {
        h = Relu (x)
        z = If (c) <then_branch = a () => (float[n, 16] t) { m = MatMul (h, w) t = Tanh (m) },
                    else_branch = b () => (float[n, 16] e) { e = Add (h, x) }>
        y = Neg (z) }""",
    w=normal(16, 16),
)
RECURRENCE = parse(
    """(float[n, 16] x, int64 count) => (float[n, 16] y, float[t, n, 16] ys) {
        y, ys = Loop (count, , x) <body = a (int64 i, bool c, float[n, 16] h) => (bool d, k, float[n, 16] s) {
            d = Identity (c)
            m = MatMul (h, w)
            f = Cast <to = 1> (i)
            k = Tanh (m)
            s = Mul (k, f) }> }""",
    w=normal(16, 16),
)
SELECTION = parse(
    """(float[n, 16] x) => (float[k, 16] y, float[16] total) {
        score = ReduceMax <keepdims = 0> (x, one)
        kept = Greater (score, threshold)
        rows = Compress <axis = 0> (x, kept)
        m = MatMul (rows, w)
        y = Relu (m)
        total = ReduceSum <keepdims = 0> (y, zero) }""",
    w=normal(16, 16),
    one=[1],
    zero=[0],
    threshold=np.float32(1.5),
)


def test_branches_run_natively():
    model = check(BRANCHES, *({"x": normal(n, 16), "c": np.array(c)} for n in (3, 1, 0) for c in (True, False)))
    assert not naive_steps(model)
    assert model.outputs[0].shape == ("n", 16)


def test_a_branch_that_is_always_taken_is_inlined():
    source = parse(
        """(float[n, 1] x) => (float[n] y) {
            s = Shape <start = 1> (x)
            c = Equal (s, one)
            y = If (c) <then_branch = a () => (float[n] t) { t = Squeeze (x, one) },
                        else_branch = b () => (float[n, 1] e) { e = Identity (x) }> }""",
        one=[1],
    )
    assert not any(step.bodies for step in check(source, {"x": normal(4, 1)}).plan.steps)


def test_branches_of_different_ranks():
    source = parse(
        """(float[n, m] x) => (y) {
            s = Shape <start = 1> (x)
            c = Equal (s, one)
            z = If (c) <then_branch = a () => (t) { t = Squeeze (x, one) }, else_branch = b () => (e) { e = Neg (x) }>
            y = Softmax (z) }""",
        one=[1],
    )
    check(source, *({"x": normal(*shape)} for shape in [(4, 1), (4, 3), (2, 1), (5, 5)]))


def test_a_branch_that_is_invalid_matters_only_when_taken():
    source = parse(
        """(float[3] x, bool c) => (float[3] y) {
            y = If (c) <then_branch = a () => (t) { t = Neg (x) }, else_branch = b () => (e) { e = Add (x, w) }> }""",
        w=normal(4),
    )
    model = stretto.load(source)
    assert_close(model.run({"x": normal(3), "c": True}), {"y": -normal(3)})
    with pytest.raises(stretto.StrettoError, match="Add"):
        model.run({"x": normal(3), "c": False})


def test_bodies_follow_their_opset():
    source = parse(
        """(float[2, 3, 4] x, bool c) => (float[2, 3, 4] y) {
            y = If (c) <then_branch = a () => (t) { t = Softmax (x) }, else_branch = b () => (e) { e = Neg (x) }> }""",
        opset=11,
    )
    check(source, {"x": normal(2, 3, 4), "c": np.array(True)})


def test_a_branch_that_broadcasts_an_open_size():
    source = parse(
        """(float[n] a, float[m] b, bool c) => (y) {
            z = If (c) <then_branch = p () => (t) { t = Add (a, b) }, else_branch = q () => (e) { e = Neg (a) }>
            y = Relu (z) }"""
    )
    sizes = [(3, 3), (3, 1), (1, 4), (1, 5)]
    check(source, *({"a": normal(n), "b": normal(m), "c": np.array(c)} for n, m in sizes for c in (True, False)))


def test_loops_run_natively():
    model = check(RECURRENCE, *({"x": normal(n, 16), "count": np.array(t)} for n, t in [(2, 5), (7, 1)]))
    assert not naive_steps(model)
    assert model.run({"x": normal(2, 16), "count": 0})["ys"].shape == (0, 2, 16)


def test_a_loop_whose_state_grows_until_it_breaks():
    source = parse(
        """(float[1] x, bool go) => (float[n] y) {
            z = Loop (, go, x) <body = a (int64 i, bool c, float[k] h) => (bool d, float[l] longer) {
                total = ReduceSum (h)
                longer = Concat <axis = 0> (h, total)
                all = ReduceSum <keepdims = 0> (longer)
                d = Less (all, limit) }>
            y = Sqrt (z) }""",
        limit=np.float32(1000),
    )
    assert not naive_steps(check(source, *({"x": np.ones(1, "f"), "go": np.array(go)} for go in (True, False))))


def test_nested_bodies_capture_from_every_level():
    source = parse(
        """(float[n] x, int64 count) => (float[n] y) {
            s = Shape (x)
            y = Loop (count, , x) <body = a (int64 i, bool c, float[n] h) => (bool d, float[n] k) {
                d = Identity (c)
                early = Less (i, two)
                k = If (early) <then_branch = p () => (t) { t = Add (h, x) },
                                else_branch = q () => (e) { o = Expand (half, s) e = Mul (h, o) }> }> }""",
        two=np.int64(2),
        half=np.float32(0.5),
    )
    assert not naive_steps(check(source, {"x": normal(5), "count": np.array(4)}))


def test_scans_take_axes_and_directions():
    source = parse(
        """(float[n] h, float[n, t] xs) => (float[n] last, float[n, t] ys) {
            last, ys = Scan (h, xs) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = a (float[n] s, float[n] x) => (float[n] k, float[n] y) { k = Add (s, x) y = Mul (k, x) }> }"""
    )
    assert not naive_steps(check(source, {"h": normal(3), "xs": normal(3, 6)}))


def test_layers_after_a_size_from_data_run_natively():
    model = check(SELECTION, *({"x": normal(n, 16)} for n in (40, 9)), {"x": np.zeros((5, 16), "f")})
    assert naive_steps(model) == ["Compress"]


def test_an_input_of_unknown_rank():
    source = parse("(float[3] x) => (y) { r = Relu (x) y = Softmax (r) }")
    source.graph.input[0].type.tensor_type.ClearField("shape")
    check(source, *({"x": normal(*shape)} for shape in [(3,), (2, 5), (4,), (1, 2, 3)]))


def test_results_share_no_memory():
    source = parse("(float[n] x) => (a, b) { a = NonZero (x) b = Identity (a) }")
    assert not np.shares_memory(*stretto.load(source).run({"x": normal(4)}).values())


@pytest.mark.parametrize(
    ("source", "samples"),
    [
        (BRANCHES, [{"x": normal(8, 16), "c": c} for c in (False, True)]),
        (RECURRENCE, [{"x": normal(8, 16), "count": 3}]),
        (SELECTION, [{"x": normal(40, 16)}]),
    ],
)
def test_bodies_are_tuned_and_saved(source, samples, tmp_path):
    tuned = stretto.tune(source, samples=samples)
    (product,) = (step for step in tuned.plan.walk() if step.op.startswith("Linear"))
    assert product not in tuned.plan.steps and product.time and product.candidates
    tuned.save(tmp_path / "tuned.onnx")
    loaded = stretto.load(tmp_path / "tuned.onnx")
    assert loaded.plan == tuned.plan
    feed = {name: np.asarray(array) for name, array in samples[-1].items()}
    assert_close(loaded.run(feed), onnxruntime_outputs(source, feed))
