"""State between calls, and shapes that were not seen before."""

import threading

import numpy as np
import pytest
from small_models import assert_close, normal, onnxruntime_outputs
from test_control import parse

import stretto
from stretto.tuning import compiler

SUMMING = parse("(float[n, 4] x, float[m, 4] h) => (y, k) { k = Add (x, h) y = Relu (k) }")
CACHING = parse(
    """(float[batch, length, 4] x, float[batch, length, 4] past) => (y, present) {
        present = Concat <axis = 1> (past, x)
        y = ReduceSum (present, one) }""",
    one=[1],
)


@pytest.fixture
def compilations(monkeypatch):
    calls, specialize = [], compiler.specialize
    monkeypatch.setattr(compiler, "specialize", lambda *arguments: calls.append(1) or specialize(*arguments))
    return calls


def test_state_starts_at_zero_and_is_reset():
    model, x = stretto.load(SUMMING, state={"k": "h"}), normal(3, 4)
    for count in (1, 2, 3):
        assert_close(model.run({"x": x}), {"y": np.maximum(count * x, 0), "k": count * x})
    model.reset()
    np.testing.assert_array_equal(model.run({"x": x[:2]})["k"], x[:2])


def test_a_cache_starts_empty_and_grows_without_compiling(compilations):
    model, x = stretto.load(CACHING, state={"present": "past"}), normal(2, 6, 4)
    for start, stop in [(0, 3), (3, 4), (4, 6)]:
        np.testing.assert_array_equal(model.run({"x": x[:, start:stop]})["present"], x[:, :stop])
    assert not compilations


def test_state_is_not_copied_and_cannot_be_changed(monkeypatch):
    model, seen = stretto.load(SUMMING, state={"k": "h"}), []
    kept, run = model.run({"x": normal(3, 4)})["k"], model._variants.run
    monkeypatch.setattr(model._variants, "run", lambda arrays: seen.append(arrays[1]) or run(arrays))
    model.run({"x": normal(3, 4)})
    assert np.shares_memory(seen[0], kept) and not kept.flags.writeable


def test_a_feed_overrides_the_state_and_a_failure_keeps_it():
    model, x = stretto.load(SUMMING, state={"k": "h"}), np.ones((3, 4), "f")
    model.run({"x": x, "h": 5 * x})
    with pytest.raises(stretto.InputError):
        model.run({"x": x[:2]})
    np.testing.assert_array_equal(model.run({"x": x})["k"], 7 * x)


def test_streams_are_independent():
    model, x = stretto.load(SUMMING, state={"k": "h"}), np.ones((3, 4), "f")
    model.run({"x": x})
    other = model.stream()
    assert other.run({"x": x})["k"].max() == 1
    other.reset()
    assert model.run({"x": x})["k"].max() == 2


def test_overlapping_calls_on_one_state_are_refused():
    model, entered, leave = stretto.load(SUMMING, state={"k": "h"}), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            entered.set()
            leave.wait()
            return np.ones((3, 4), "f")

    thread = threading.Thread(target=model.run, args=[{"x": Slow()}])
    thread.start()
    entered.wait()
    try:
        with pytest.raises(stretto.StrettoError, match="stream"):
            model.run({"x": normal(3, 4)})
        model.stream().run({"x": normal(3, 4)})
    finally:
        leave.set()
        thread.join()


@pytest.mark.parametrize(
    ("state", "message"),
    [({"z": "past"}, "output 'z'"), ({"y": "z"}, "input 'z'"), (["y"], "map"), ({"y": "x", "present": "x"}, "two")],
)
def test_bad_links(state, message):
    with pytest.raises(stretto.OptionError, match=message):
        stretto.load(CACHING, state=state)


def test_empty_batches_and_long_slices_compile_nothing(compilations):
    source = parse(
        "(float[n, l, 4] x) => (y) { s = Slice (x, zero, end, one) m = MatMul (s, w) y = Relu (m) }",
        zero=[0],
        one=[1],
        end=[6],
        w=normal(4, 8),
    )
    model = stretto.load(source)
    for shape in [(2, 3, 4), (2, 9, 4), (0, 9, 4), (1, 6, 4)]:
        assert_close(model.run({"x": normal(*shape)}), onnxruntime_outputs(source, {"x": normal(*shape)}))
    assert not compilations


def test_broadcasting_an_open_size_compiles_once_for_all_sizes(compilations):
    model = stretto.load(SUMMING)
    for n in range(2, 12):
        np.testing.assert_array_equal(
            model.run({"x": normal(n, 4), "h": normal(1, 4)})["k"], normal(n, 4) + normal(1, 4)
        )
    assert len(compilations) == 1


def test_samples_of_several_sizes_are_all_timed():
    source = parse("(float[n, 32] x) => (y) { y = MatMul (x, w) }", w=normal(32, 32))
    profiler = stretto.Profiler(stretto.read(source), samples=[{"x": normal(n, 32)} for n in (90, 1, 7, 30, 4)])
    assert [group[0].sizes for group in profiler.groups] == [{"n": 7}, {"n": 1}, {"n": 90}]
    assert stretto.Optimizer(profiler).optimize().error < 1e-5
