import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_models import (
    FLOAT,
    assert_close,
    assert_right,
    build,
    chain,
    classifier,
    embedding,
    node,
    normal,
    onnxruntime_outputs,
    save,
    unknown_operators,
)

import stretto

FEED = {"image": normal(1, 3, 8, 8)}
OPEN = ("n", 3, "h", "w")


@pytest.fixture(scope="module")
def fixed():
    return stretto.load(classifier(), threads=2)


@pytest.fixture(scope="module")
def resizable():
    return stretto.tune(classifier(OPEN), shapes={"image": (2, 3, 12, 10)}, threads=2)


def test_tune_save_load_run(tmp_path):
    np.savez(tmp_path / "calibration.npz", image=normal(4, 3, 8, 8))
    source = save(classifier(), tmp_path / "net.onnx")
    model = stretto.tune(str(source), samples=str(tmp_path / "calibration.npz"), threads=2)
    model.save(str(tmp_path / "net.tuned.onnx"))
    assert_right(stretto.load(str(tmp_path / "net.tuned.onnx")), classifier(), FEED)


def test_step_by_step(tmp_path):
    graph = stretto.read(save(classifier(), tmp_path / "net.onnx"))
    profiler = stretto.Profiler(graph, stretto.Options(threads=2))
    with stretto.Optimizer(profiler) as optimizer:
        with pytest.raises(stretto.PlanError, match="optimize"):
            _ = optimizer.plan
        plan = optimizer.optimize()
    assert optimizer.plan is plan and optimizer.profiler is profiler
    assert_right(stretto.load(graph, plan=plan), classifier(), FEED)
    assert stretto.load(graph, plan=plan, threads=2).plan == plan


@pytest.mark.parametrize("make", [stretto.load, stretto.tune])
@pytest.mark.parametrize("kind", ["str", "path", "bytes", "proto", "graph"])
def test_every_kind_of_source(make, kind, tmp_path):
    proto = classifier()
    path = save(proto, tmp_path / "net.onnx")
    sources = {"str": str(path), "path": path, "bytes": path.read_bytes(), "proto": proto, "graph": stretto.read(path)}
    assert_right(make(sources[kind]), classifier(), FEED)
    assert proto == classifier()


@pytest.mark.parametrize("kind", ["feed", "generator", "stacked", "folder"])
def test_open_sizes_are_tuned_at_the_samples(kind, tmp_path):
    feed = {"image": normal(2, 3, 12, 10)}
    (tmp_path / "feeds").mkdir()
    np.savez(tmp_path / "feeds" / "0.npz", **feed)
    np.savez(tmp_path / "stacked.npz", image=normal(3, 2, 3, 12, 10))
    samples = {
        "feed": feed,
        "generator": iter([feed, feed]),
        "stacked": tmp_path / "stacked.npz",
        "folder": tmp_path / "feeds",
    }
    plan = stretto.tune(classifier(OPEN), samples=samples[kind], time_budget=0).plan
    assert sorted(plan.sizes.values()) == [2, 10, 12]


def test_without_samples_only_the_batch_may_be_open():
    assert list(stretto.tune(classifier(("n", 3, 8, 8)), time_budget=0).plan.sizes.values()) == [1]
    with pytest.raises(stretto.InputError, match="--shapes"):
        stretto.tune(classifier(OPEN))


@pytest.mark.parametrize("shape", [(2, 3, 12, 10), (1, 3, 1, 1), (3, 3, 1, 37), (1, 3, 41, 5), (0, 3, 8, 8)])
def test_runs_at_other_sizes_than_it_was_tuned_at(resizable, shape):
    feed = {"image": normal(*shape)}
    empty = {"scores": normal(0, 5), "features": normal(0, 16)}
    assert_close(resizable.run(feed), onnxruntime_outputs(classifier(OPEN), feed) if shape[0] else empty)


def test_sizes_that_do_not_fit_each_other():
    source = build([node("Add", "a b", "y")], {"a": (FLOAT, ["n"]), "b": (FLOAT, ["m"])}, {"y": (FLOAT, [None])})
    model = stretto.load(source)
    with pytest.raises(stretto.InputError, match=r"'a' \[3\], 'b' \[4\]"):
        model.run({"a": normal(3), "b": normal(4)})
    assert_right(model, source, {"a": normal(3), "b": normal(1)})


def test_inputs_and_outputs_are_described(resizable):
    described = [(info.name, info.dtype, info.shape) for info in (*resizable.inputs, *resizable.outputs)]
    assert described == [("image", "f4", OPEN), ("scores", "f4", ("n", 5)), ("features", "f4", ("n", 16))]


def test_steps_are_described(resizable):
    steps = resizable.plan.steps
    convolution = next(step for step in steps if "conv" in step.layers)
    assert convolution.op.startswith("Conv+Relu") and convolution.layers[:2] == ("conv", "relu")
    assert convolution.time > 0 and convolution.params and convolution.candidates
    assert all(step.routine.startswith("cpu:float32:") and "naive" not in step.routine for step in steps)
    assert resizable.plan.error < 1e-4


def test_load_measures_nothing(fixed):
    assert {fixed.plan.time, *(step.time for step in fixed.plan.steps)} == {None}


@pytest.mark.parametrize("make", [stretto.load, stretto.tune])
def test_routines_restrict_the_choice(make):
    model = make(chain(10), routines=["cpu/naive@3..7"])
    assert [n for step in model.plan.steps if step.routine.endswith("/naive") for n in step.numbers] == [3, 4, 5, 6, 7]
    assert_right(model, chain(10), {"v0": normal(4, 20)})


def test_no_time_budget_gives_the_default_plan(fixed):
    model = stretto.tune(classifier(), time_budget=0, threads=2)
    assert [(s.routine, s.params) for s in model.plan.steps] == [(s.routine, s.params) for s in fixed.plan.steps]
    assert not model.plan.proven and not any(step.candidates for step in model.plan.steps)
    assert_right(model, classifier(), FEED)


def test_progress_is_reported():
    calls = []
    stretto.tune(classifier(), progress=lambda *call: calls.append(call))
    assert calls and all(text and 0 <= done <= total for text, done, total in calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "did you mean 'threads'"),
        ({"threads": 0}, "threads must be"),
        ({"isa": "sse"}, "isa must be"),
        ({"routines": "cpu/naive"}, "list of strings"),
        ({"routines": ["cpu/naive@99"]}, "no layer 99"),
        ({"time_budget": 5}, "applies to tune"),
        ({"plan": "plan.json"}, "must be a Plan"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(stretto.OptionError, match=message):
        stretto.load(classifier(), **options)


def test_errors_share_a_base():
    errors = (stretto.InputError, stretto.ModelError, stretto.OptionError, stretto.PlanError)
    assert all(issubclass(error, stretto.StrettoError) for error in errors)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (classifier().SerializeToString()[:900], "truncated"),
        (b"just some text\n", "not an ONNX model"),
        (b"", "empty"),
        (unknown_operators().SerializeToString(), "Warp, Weft"),
    ],
    ids=["truncated", "text", "empty", "operators"],
)
def test_bad_models(content, message):
    with pytest.raises(stretto.ModelError, match=message):
        stretto.load(content)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "missing input 'image'"),
        ({"imag": FEED["image"]}, "did you mean 'image'"),
        (FEED | {"extra": 1}, "unknown input 'extra'"),
        ({"image": normal(1, 8, 8, 3)}, r"\[1, 8, 8, 3\], but the model expects \[1, 3, 8, 8\]"),
        (FEED["image"], "must map input names"),
    ],
)
def test_bad_feeds(fixed, feed, message):
    with pytest.raises(stretto.InputError, match=message):
        fixed.run(feed)


@pytest.mark.parametrize(
    "image",
    [normal(1, 3, 8, 8).astype(np.float64), normal(1, 8, 8, 3).transpose(0, 3, 1, 2), normal(1, 3, 16, 8)[:, :, ::-2]],
    ids=["float64", "transposed", "strided"],
)
def test_feeds_are_converted(fixed, image):
    assert_close(fixed.run({"image": image}), onnxruntime_outputs(classifier(), {"image": image.astype(np.float32)}))


def test_an_index_out_of_range_is_an_error():
    model = stretto.tune(embedding(), shapes={"ids": (2, 6)})
    for index in (10, -11, 2**32, 2**62, -(2**63)):
        with pytest.raises(stretto.InputError, match=r"(?i)index"):
            model.run({"ids": np.array([[0, index]]), "scale": normal(8)})
    assert_right(model, embedding(), {"ids": np.array([[9, -10, -1]]), "scale": normal(8)})


def test_threads_may_run_one_model_at_once(resizable):
    feeds = [{"image": normal(1 + seed % 3, 3, 20 + seed, 24, seed=seed)} for seed in range(8)]
    expected = [resizable.run(feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        for outputs, wanted in zip(pool.map(resizable.run, feeds * 25), expected * 25):
            assert_close(outputs, wanted, 0, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_run_the_model(resizable):
    feed = {"image": normal(2, 3, 64, 64)}
    expected = resizable.run(feed)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(resizable.run(feed), expected))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert_close(resizable.run(feed), expected)
