"""The arena, the driver, the Routine protocol, and the storage that steps share."""

import gc
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from routine_cases import Builder

import stretto
from stretto.graph.lifetimes import Lifetime, assign_slots
from stretto.routines.layout import FIRST
from stretto.routines.routine import register, unregister


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 12), st.integers(0, 4)), max_size=30))
def test_buffers_that_live_together_never_share_a_slot(buffers):
    lifetimes = [Lifetime(size, first, first + length) for size, first, length in buffers]
    placed = list(zip(lifetimes, assign_slots(lifetimes)))
    for index, (a, slot) in enumerate(placed):
        assert all(a.last < b.first or b.last < a.first for b, other in placed[:index] if other == slot)


def test_a_buffer_is_overwritten_only_at_its_last_use():
    assert assign_slots([Lifetime(8, 0, 1), Lifetime(8, 1, 2, replaces=(0,))]) == [0, 0]
    assert assign_slots([Lifetime(8, 0, 2), Lifetime(8, 1, 2, replaces=(0,))]) == [0, 1]


class Counting(stretto.Routine):
    """Computes Hardmax wrongly: a kernel counts how often each task ran, and Python adds the runs since a reset."""

    name = "counting"
    ops = ("Hardmax",)
    events: ClassVar[list[str]] = []

    def init(self, params):
        super().init(params)
        self.declare(self.layer.reads, FIRST)

    def compile(self, forward):
        self.events.append("compile")
        y, self.runs = self.layer.output, 0
        forward.add("clear", lambda task, context: context.__setitem__(y, np.full(context[y].shape, self.runs)))
        with forward.kernel("count", y.dims[0]) as kernel:
            kernel.write(y).data[kernel.task] += 1.0
        forward.add("remember", lambda task, context: setattr(self, "runs", self.runs + 1))

    def reset(self):
        self.runs = 0

    def cleanup(self):
        self.events.append("cleanup")


@pytest.fixture
def counting_model():
    g = Builder("counting", is_open=True)
    model, _ = g.finish([g.Hardmax(g.tensor(3))])
    register(Counting)
    yield model
    unregister(Counting)
    gc.collect()
    Counting.events.clear()


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_exactly_once(counting_model, threads, monkeypatch):
    monkeypatch.setattr(stretto.system, "usable_cores", lambda: 5)
    model = stretto.load(counting_model, threads=threads)
    for runs, tasks in enumerate([1, 2, 3, 5, 64, 1000] * 30):
        (result,) = model.run({"x0": np.zeros(tasks)}).values()
        np.testing.assert_array_equal(result, np.full(tasks, runs + 1))


def test_a_routine_is_reset_and_cleaned_up(counting_model):
    model, feed = stretto.load(counting_model), {"x0": np.zeros(1)}
    model.run(feed)
    model.reset()
    assert [*model.run(feed).values()] == [1]
    assert Counting.events == ["compile"]
    del model
    gc.collect()
    assert Counting.events == ["compile", "cleanup"]


def test_growing_concatenations_copy_nothing():
    g = Builder("dense", is_open=False)
    parts = [g.conv(g.input(1, 16, 6, 6), 16, 16, 1)]
    for count in range(1, 5):
        parts.append(g.conv(g.Concat(*parts, axis=1), 16 * count, 16))
    loaded = stretto.load(g.finish([parts[-1]])[0])
    assert sum(step.op == "Concat" for step in loaded.plan.steps) == 3
    assert not any(stage.name == "concat" for stage in loaded._program.stages)


def test_a_fixed_index_is_checked_against_an_open_size():
    g = Builder("pick", is_open=True)
    model, feeds = g.finish([g.Relu(g.Gather(g.tensor(6, 4), g.const(5, np.int64)))])
    loaded = stretto.load(model)
    np.testing.assert_array_equal(*loaded.run(feeds).values(), np.maximum(feeds["x0"][5], 0))
    with pytest.raises(stretto.InputError):
        loaded.run({"x0": feeds["x0"][:5]})


def test_samples_that_broadcast_along_an_open_size_are_tuned_as_they_are(tmp_path):
    g = Builder("broadcast", is_open=True)
    model, feeds = g.finish([g.Add(g.tensor(5, 8), g.tensor(1, 8))])
    stretto.tune(model, samples=feeds).save(tmp_path / "tuned.onnx")
    for loaded in [stretto.load(tmp_path / "tuned.onnx") for _ in range(2)]:
        assert loaded.plan.pinned
        for feed in (feeds, {"x0": feeds["x0"][:3], "x1": feeds["x0"][2:]}):
            np.testing.assert_array_equal(*loaded.run(feed).values(), feed["x0"] + feed["x1"])


def test_an_inaccurate_routine_is_backed_off_from():
    class Wrong(stretto.Routine):
        name, level, ops = "wrong", "faster", ("Linear",)

        def init(self, params):
            super().init(params)
            self.declare([self.layer.input(0)], FIRST)

        def estimate(self):
            return None

        def compile(self, forward):
            with forward.kernel("nothing") as kernel:
                kernel.write(self.layer.output).data[0] = 0.0

    g = Builder("inexact", is_open=False)
    model, feeds = g.finish([g.linear(g.input(64, 256), 256, 256)])
    register(Wrong)
    try:
        plan = stretto.tune(model, samples=feeds).plan
    finally:
        unregister(Wrong)
    assert any(candidate.routine.endswith("wrong") for candidate in plan.steps[0].candidates)
    assert not plan.steps[0].routine.endswith("wrong")
    assert plan.error < 1e-5


def test_a_stage_is_timed_by_its_own_timer(counting_model, monkeypatch):
    def compile(self, forward):
        forward.add("discarded", lambda task, context: 1 / 0)
        forward.clear()
        forward.add("timed", lambda task, context: context[self.layer.output].fill(0), timer=lambda: (10.0, 52.0))

    monkeypatch.setattr(Counting, "compile", compile)
    with pytest.warns(stretto.PlanWarning, match="every plan differs from the reference"):
        (step,) = stretto.tune(counting_model, samples={"x0": np.zeros(1)}).plan.steps
    assert step.time == pytest.approx(42e-6)
