"""``import_enabled``, ``export_enabled`` and ``run(feed, out=...)``."""

import numpy as np
import pytest
from small_models import FLOAT, INT64, assert_close, build, classifier, node, normal, onnxruntime_outputs

import stretto
import stretto.onnxruntime as ort
from stretto.routines.routine import register, unregister

NEGATION = build([node("Neg", "x", "y")], {"x": (FLOAT, ["n", 4])}, {"y": (FLOAT, ["n", 4])})
FEED = {"image": normal(1, 3, 8, 8)}
EXPECTED = onnxruntime_outputs(classifier(), FEED)


class Foreign:
    """Another library's tensor, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def addresses():
    """Those at which the routine for Neg found its input and its output, for each run."""
    seen = []

    class Spy(stretto.Routine):
        name, ops = "spy", ("Map",)

        def init(self, params):
            super().init(params)
            self.declare(self.layer.reads, "chf")

        def estimate(self):
            return 0.0

        def compile(self, forward):
            def negate(task, context):
                x, y = context[self.layer.input(0)], context[self.layer.output]
                seen.append((x.ctypes.data, y.ctypes.data))
                np.negative(x, out=y)

            forward.add("spy", negate)

    register(Spy)
    yield seen
    unregister(Spy)


def unaligned(*shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, memoryview])
@pytest.mark.parametrize("make", [stretto.load, lambda *a, **k: stretto.tune(*a, time_budget=0, **k)])
def test_routines_work_at_the_callers_addresses(addresses, make, wrap):
    model = make(NEGATION, routines=["cpu/spy"], import_enabled=True, export_enabled=True)
    x, y = normal(3, 4), np.zeros((3, 4), np.float32)
    result = model.run({"x": wrap(x)}, out={"y": wrap(y)})["y"]
    assert addresses[-1] == (x.ctypes.data, y.ctypes.data) and result.ctypes.data == y.ctypes.data
    np.testing.assert_array_equal(y, -x)


def test_native_kernels_write_some_or_all_outputs_in_place():
    model, block = stretto.load(classifier(), export_enabled=True), np.full(23, 7, np.float32)
    out = {"scores": block[1:6].reshape(1, 5), "features": block[6:22].reshape(1, 16)}
    results = model.run(FEED, out)
    assert all(results[name] is out[name] for name in out) and block[0] == block[22] == 7
    assert_close(results, EXPECTED)
    assert_close(model.run(FEED, {"features": out["features"]}), EXPECTED)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (normal(3, 4).astype(np.float64), "float64, not float32"),
        (normal(4, 3).T, "not C-contiguous"),
        (Foreign(normal(4, 3).T), "not C-contiguous"),
        (unaligned(3, 4), "not aligned"),
        ([[1.0] * 4], "is a list"),
    ],
)
def test_an_input_that_needs_a_copy_is_refused_only_under_import(x, cause):
    assert stretto.load(NEGATION).run({"x": x})["y"].shape[1] == 4
    with pytest.raises(stretto.InputError, match=f"'x'.*{cause}"):
        stretto.load(NEGATION, import_enabled=True).run({"x": x})


@pytest.mark.parametrize(("y", "cause"), [(normal(4, 3).T, "not C-contiguous"), (unaligned(3, 4), "not aligned")])
def test_a_buffer_that_needs_a_copy_is_refused_only_under_export(y, cause):
    feed = {"x": normal(3, 4, seed=1)}
    assert stretto.load(NEGATION).run(feed, {"y": y})["y"] is y
    np.testing.assert_array_equal(y, -feed["x"])
    with pytest.raises(stretto.InputError, match=f"'y' cannot be written in place.*{cause}"):
        stretto.load(NEGATION, export_enabled=True).run(feed, {"y": y})


def test_an_output_whose_size_depends_on_data_cannot_be_exported():
    source = build([node("NonZero", "x", "y")], {"x": (FLOAT, [3])}, {"y": (INT64, [1, "k"])})
    feed, y = {"x": np.array([1, 0, 2], np.float32)}, np.zeros((1, 2), np.int64)
    stretto.load(source).run(feed, {"y": y})
    assert y.tolist() == [[0, 2]]
    with pytest.raises(stretto.InputError, match="known only once it is computed"):
        stretto.load(source, export_enabled=True).run(feed, {"y": y})


@pytest.mark.parametrize("export_enabled", [False, True])
def test_unsuitable_buffers_are_refused_and_left_alone(export_enabled):
    model, block = stretto.load(NEGATION, export_enabled=export_enabled), normal(5, 4)
    for out, cause in [
        ({"z": block}, "unknown output 'z'"),
        ([block], "must map output names"),
        ({"y": [[0.0] * 4] * 3}, "is a list"),
        ({"y": np.zeros((3, 4))}, "float64, but the output is float32"),
        ({"y": np.broadcast_to(np.float32(0), (3, 4))}, "read-only"),
        ({"y": normal(3, 5)}, r"\[3, 5\], but the output has \[n, 4\]"),
        ({"y": block[3:]}, r"\[2, 4\], but the output has \[3, 4\]"),
        ({"y": block[:3]}, "overlaps the input 'x'"),
        ({"y": Foreign(block[2:])}, "overlaps the input 'x'"),
    ]:
        with pytest.raises(stretto.InputError, match=cause):
            model.run({"x": block[:3]}, out)
    np.testing.assert_array_equal(block, normal(5, 4))


def test_buffers_may_not_overlap_each_other_or_hold_state():
    block = normal(1, 20)
    with pytest.raises(stretto.InputError, match="'scores' and 'features' overlap"):
        stretto.load(classifier()).run(FEED, {"scores": block[:, :5], "features": block[:, 4:]})
    with pytest.raises(stretto.InputError, match="kept as state"):
        stretto.load(NEGATION, state={"y": "x"}).run({}, {"y": normal(1, 4)})


def test_a_binding_is_written_in_place_unless_it_is_an_input_too(addresses):
    session, x, y = ort.InferenceSession(NEGATION.SerializeToString()), normal(5000, 4), normal(5000, 4)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for buffer in (y, x):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(buffer))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(buffer, -normal(5000, 4))
    assert addresses[0] == (x.ctypes.data, y.ctypes.data) and addresses[1][1] != x.ctypes.data
