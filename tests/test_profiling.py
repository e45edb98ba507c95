"""``profiling_enabled``."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from small_models import FLOAT, assert_right, build, chain, classifier, node, normal, save
from test_control import BRANCHES

import stretto
import stretto.onnxruntime as ort
from stretto import profiling
from stretto.routines.routine import register, unregister

FEED = {"image": normal(1, 3, 8, 8)}


def events_of(profile, category):
    return [event for event in profile.events() if event["cat"] == category]


@pytest.mark.parametrize("make", [stretto.load, lambda *a, **k: stretto.tune(*a, time_budget=0, **k)])
def test_real_runs_are_timed_by_step_and_stage(make):
    model = make(classifier(), profiling_enabled=True)
    assert (model.profile.runs, model.profile.steps) == (0, [])
    for _ in range(3):
        assert_right(model, classifier(), FEED)
    with pytest.raises(stretto.InputError):
        model.run({})
    profile, steps = model.profile, model.profile.steps
    assert profile.runs == 3
    assert [(step.layers, step.routine, step.calls) for step in steps] == [
        (step.layers, step.routine, 3) for step in model.plan.steps
    ]
    assert all(step.time == pytest.approx(sum(stage.time for stage in step.stages)) for step in steps)
    assert all(stage.time > 0 for step in steps for stage in step.stages)
    assert 0 < sum(step.time for step in steps) < profile.time
    profile.clear()
    assert (profile.runs, profile.steps, profile.events()) == (0, [], [])


def test_a_stage_with_a_timer_is_timed_by_it():
    class Timed(stretto.Routine):
        name, ops = "timed", ("Map",)

        def init(self, params):
            super().init(params)
            self.declare(self.layer.reads, "chf")

        def compile(self, forward):
            x, y = self.layer.input(0), self.layer.output
            forward.add("own", lambda _, context: context.__setitem__(y, -context[x]), timer=lambda: (100.0, 7e6 + 100))
            forward.add("sleep", lambda *_: time.sleep(0.002))

    register(Timed)
    try:
        source = build([node("Neg", "x", "y")], {"x": (FLOAT, [4])}, {"y": (FLOAT, [4])})
        model = stretto.load(source, routines=["cpu/timed"], profiling_enabled=True)
    finally:
        unregister(Timed)
    model.run({"x": normal(4)})
    stages = dict(model.profile.steps[0].stages)
    assert stages["own"] == pytest.approx(7) and stages["sleep"] >= 0.002
    assert events_of(model.profile, "stage")[0]["dur"] == 7e6


def test_the_trace_nests_stages_in_steps_in_runs(tmp_path):
    model = stretto.load(chain(3), profiling_enabled=True)
    for _ in range(2):
        model.run({"v0": normal(4, 20)})
    model.profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["cat"] == "step"] == ["v1", "v2", "v3"] * 2
    latest = {}
    for event in events:
        assert event["ph"] == "X" and event["pid"] == os.getpid()
        if outer := latest.get({"stage": "step", "step": "run"}.get(event["cat"])):
            assert outer["ts"] <= event["ts"] and event["ts"] + event["dur"] <= outer["ts"] + outer["dur"] + 1e-3
        assert outer or event["cat"] == "run"
        latest[event["cat"]] = event


def test_overlapping_calls_are_all_counted_and_only_the_latest_traced(monkeypatch):
    monkeypatch.setattr(profiling, "MOST_TRACED", 40)
    model, feed = stretto.load(chain(3), profiling_enabled=True), {"v0": normal(4, 20)}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: model.run(feed)["v3"], range(400)))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert [model.profile.runs, *(step.calls for step in model.profile.steps)] == [400] * 4
    assert 30 <= len(events_of(model.profile, "run") + events_of(model.profile, "stage")) <= 40


@pytest.mark.parametrize("is_tuned", [False, True])
def test_the_steps_of_bodies_follow_their_holder(is_tuned):
    feeds = [{"x": normal(2, 16), "c": np.array(condition)} for condition in (True, True, False)]
    options = stretto.Options(profiling_enabled=True)
    model = stretto.load(BRANCHES, options=options)
    model = stretto.tune(BRANCHES, feeds, options=options, time_budget=0) if is_tuned else model
    for feed in feeds:
        model.run(feed)
    found = [(step.op, step.depth, step.calls) for step in model.profile.steps]
    assert found == [("Relu", 0, 3), ("If", 0, 3), ("Linear+Tanh", 1, 2), ("Add", 1, 1), ("Neg", 0, 3)]


def test_a_program_for_unusual_shapes_has_steps_of_its_own():
    source = build([node("Add", "a b", "y")], {"a": (FLOAT, ["n"]), "b": (FLOAT, ["m"])}, {"y": (FLOAT, ["n"])})
    model = stretto.load(source, profiling_enabled=True)
    model.run({"a": normal(3), "b": normal(1)})
    assert [(step.op, step.calls) for step in model.profile.steps] == [("Add", 1)]


def test_nothing_of_it_is_loaded_or_run_when_it_is_off(tmp_path):
    path = save(chain(1), tmp_path / "chain.onnx")
    assert stretto.load(path).profile is None
    script = f"import sys, stretto; stretto.load({str(path)!r}); assert 'stretto.profiling' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_session_writes_its_profile_once(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "mine")
    session = ort.InferenceSession(chain(2).SerializeToString(), options)
    session.run(None, {"v0": normal(4, 20)})
    path = Path(session.end_profiling())
    assert path.parent == tmp_path and path.name.startswith("mine_") and session.end_profiling() == ""
    events = json.loads(path.read_text())
    nodes = [(event["name"], event["args"]["op_name"]) for event in events if event["cat"] == "Node"]
    assert events[0]["name"] == "model_run" and nodes == [("v1_kernel_time", "Linear"), ("v2_kernel_time", "Softmax")]
