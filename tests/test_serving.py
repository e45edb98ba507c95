"""Threads, fork, pickling, closing, quotas and interruption."""

import copy
import ctypes
import gc
import os
import pickle
import platform
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_models import FLOAT, build, chain, classifier, node, normal, save

import stretto
import stretto.onnxruntime as ort
from stretto import passes, system
from stretto.runtime.executable import Frame
from stretto.runtime.pool import ThreadPool
from stretto.tuning import profiler

OPEN = ("batch", 3, "height", "width")
FEED = {"image": normal(2, 3, 8, 8)}


@pytest.fixture
def path(tmp_path):
    return save(classifier(OPEN), tmp_path / "net.onnx")


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 2)


def bits(outputs):
    return {name: array.tobytes() for name, array in outputs.items()}


def adder():
    vector = FLOAT, ["size"]
    return build([node("Add", "x total", "sum")], {"x": vector, "total": vector}, {"sum": vector})


def test_eight_threads_get_the_results_of_one(path, two_cores):
    model = stretto.load(path, threads=2)
    feeds = [{"image": normal(1 + seed % 3, 3, 8 + seed, 8, seed=seed)} for seed in range(7)]
    expected = [bits(model.run(feed)) for feed in feeds]

    def count_right(start):
        return sum(bits(model.run(feeds[i % 7])) == expected[i % 7] for i in range(start, start + 1250))

    with ThreadPoolExecutor(8) as callers:
        assert sum(callers.map(count_right, range(8))) == 10_000


def test_models_share_workers_and_want_no_more_than_there_are_cores(path, two_cores):
    stretto.load(path, threads=2).run(FEED)
    workers = threading.enumerate()
    assert "stretto-1" in [worker.name for worker in workers]
    for model in [stretto.load(path, threads=threads) for threads in (2, 64)]:
        model.run({"image": normal(8, 3, 32, 32)})
    assert {*threading.enumerate()} <= {*workers}


def test_no_worker_is_started_twice_after_an_interruption(monkeypatch):
    pool, started = ThreadPool(), []

    def start(thread):
        started.append(thread.name)
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        pool.grow(4)
    pool.grow(4)
    assert started == ["stretto-1", "stretto-2", "stretto-3"]


FORKS = """
import gc, os, signal, sys, threading, time
import numpy as np, stretto

path, adder = sys.argv[1:]
stretto.system.usable_cores = lambda: 2
feed, ready, children = {"image": np.ones((4, 3, 32, 32), "f")}, [], []

def use():
    model = stretto.load(path, threads=2)
    ready.append((model, stretto.load(adder, state={"sum": "total"})))
    while len(children) < 3:
        model.run(feed), ready[0][1].run({"x": np.ones(1 << 14, "f")})
    ready[0][1].run({"x": np.ones(1, "f"), "total": np.ones(3, "f")})  # Broadcasting takes a compilation.

def in_child():
    signal.alarm(600)
    model = ready[0][0] if ready else stretto.load(path, threads=2)
    stream = ready[0][1] if ready else stretto.load(adder, state={"sum": "total"})
    assert [*stream.run({"x": np.ones(3, "f"), "total": np.ones(1, "f")})["sum"]] == [2, 2, 2]
    scores = model.run(feed)["scores"]
    assert gc.isenabled() and threading.active_count() == 2 and (scores == scores[0]).all() and scores.any()

def fork_when(condition):
    while busy.is_alive() and not condition():
        time.sleep(1e-4)
    if not (child := os.fork()):
        try:
            in_child()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    children.append(child)

sys.setswitchinterval(1e-4)
(busy := threading.Thread(target=use)).start()
fork_when(lambda: "stretto.routines.cpu" in sys.modules)
fork_when(lambda: not gc.isenabled() or ready)
fork_when(lambda: ready and ready[0][1]._state._lock.locked())
fork_when(lambda: ready[0][1]._variants._compiling.locked())
print(*[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
"""


def test_a_child_works_though_another_thread_was_importing_compiling_or_running(path, tmp_path):
    command = [sys.executable, "-c", FORKS, path, save(adder(), tmp_path / "adder.onnx")]
    environment = os.environ | {"STRETTO_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output(command, env=environment, text=True).split() == ["0"] * 4


FORK_AND_LOGGING = """
import os, signal, threading, time
import stretto
import logging

def late_import():
    with stretto.system.fork_lock:
        is_importing.set()
        is_forking.wait()
        time.sleep(0.05)
        logging.getLogger("library")

is_importing, is_forking = threading.Event(), threading.Event()
os.register_at_fork(before=is_forking.set)
threading.Thread(target=late_import).start()
is_importing.wait()
signal.alarm(600)
os.fork()
"""


def test_a_fork_does_not_block_the_import_that_it_waits_for():
    assert subprocess.call([sys.executable, "-c", FORK_AND_LOGGING]) == 0


def test_a_pickle_refers_to_the_file_and_holds_no_code(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model = stretto.load(path.name, threads=2)
    data = pickle.dumps(model)
    assert len(data) < 1000 and b"ELF" not in data
    monkeypatch.chdir("/")
    other = pickle.loads(data)
    assert (other.options, other.plan, bits(other.run(FEED))) == (model.options, model.plan, bits(model.run(FEED)))
    save(classifier(OPEN, seed=1), path)
    with pytest.raises(stretto.ModelError, match="has changed"):
        pickle.loads(data)


def test_a_tuned_plan_gives_the_same_bits_saved_or_pickled(path):
    samples = [{"image": normal(2, 3, 8, 8, seed=seed)} for seed in range(2)]
    model = stretto.tune(path, samples, threads=2, tolerance=0, metric=lambda *_: 0.0, time_budget=0)
    others = [pickle.loads(pickle.dumps(model))]
    model.save(path)  # The file is no longer the one that was tuned, so the next pickle must hold the graph.
    others += [pickle.loads(pickle.dumps(model)), stretto.load(path, threads=2), stretto.load(path, threads=2)]
    for other in others:
        assert other.plan.time == model.plan.time and bits(other.run(FEED)) == bits(model.run(FEED))


def test_a_deep_graph_can_be_pickled():
    graph = pickle.loads(pickle.dumps(stretto.read(chain(2000))))
    assert graph.outputs[0].producer is graph.nodes[1999]


@pytest.mark.parametrize("source", [adder(), adder().SerializeToString()], ids=["object", "bytes"])
def test_a_pickle_has_a_copy_of_the_state(source):
    model, feed = stretto.load(source, state={"sum": "total"}), {"x": np.ones(2, np.float32)}
    model.run(feed)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert [*other.run(feed)["sum"]] == [2, 2]


def test_a_session_can_be_pickled(path):
    options = ort.SessionOptions(intra_op_num_threads=1)
    options.add_initializer("head", np.ones((16, 5), np.float32))
    session = ort.InferenceSession(path, options)
    other = pickle.loads(pickle.dumps(session))
    assert other.stretto_model.options.threads == 1 and other.get_inputs()[0].shape == [*OPEN]
    np.testing.assert_array_equal(*(each.run(["scores"], FEED) for each in (session, other)))


def test_a_pickled_model_keeps_its_variables_and_a_session_none(tmp_path):
    b, feed = passes.GraphBuilder(), {"x": np.ones(1, np.float32)}
    total = b.variable("total", value=np.zeros(1))
    b.assign(total, total + b.variable("x", (1,)))
    model = stretto.load(b.graph(b.Neg(total, name="y")))
    model.save(tmp_path / "counter.onnx")
    other, session = pickle.loads(pickle.dumps([model, ort.InferenceSession(tmp_path / "counter.onnx")]))
    assert [other.run(feed)["y"].item() for _ in range(2)] == [-1, -2]
    assert [[y.item() for y in session.run(None, feed)] for _ in range(2)] == [[-1, 1]] * 2


def storage_of(model):
    """Weak references to the pages of its code, weights and arena."""
    model.run(FEED)
    (executable,) = model._variants.executables
    arrays = executable.code._pages, executable.program.weights, executable.idle_frames[0].arena
    return [weakref.ref(array if isinstance(array.base, memoryview) else array.base) for array in arrays]


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def test_closing_or_dropping_frees_code_weights_and_arena(path, without_collector):
    with stretto.load(path, threads=3) as model:
        storage, results = storage_of(model), model.run(FEED)
        assert all(ref() is not None for ref in storage)
    assert all(ref() is None for ref in storage)
    model.close()
    for use in (
        lambda: model.run(FEED),
        model.reset,
        model.stream,
        lambda: model.save(path),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(stretto.StrettoError, match="the model is closed"):
            use()
    dropped = stretto.load(path, threads=3)
    assert bits(dropped.run(FEED)) == bits(results)
    storage = storage_of(dropped)
    del dropped
    assert all(ref() is None for ref in storage)


def test_a_call_in_progress_and_other_streams_outlast_closing(path, monkeypatch):
    model, run_job = stretto.load(path, threads=2), Frame._run_job
    storage, expected, stream = storage_of(model), bits(model.run(FEED)), model.stream()
    model.close()

    def close_and_run(frame):
        with ThreadPoolExecutor(1) as other:
            other.submit(stream.close).result()
        run_job(frame)

    monkeypatch.setattr(Frame, "_run_job", close_and_run)
    assert bits(stream.run(FEED)) == expected
    assert all(ref() is None for ref in storage)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 6),
        ("0::/", {"cpu.max": "900000 100000"}, 6),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "2:cpu,cpuacct:/job\n1:cpuset:/",
            {"cpu/job/cpu.cfs_quota_us": "5000", "cpu/job/cpu.cfs_period_us": "50000"},
            1,
        ),
        ("2:cpu:/docker/hidden", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_the_default_thread_count_follows_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 8, 9, 10})
    assert stretto.Options().thread_count == cores


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constants are those of x86")
def test_a_run_neither_follows_nor_changes_the_callers_floating_point_mode():
    libm, upward, all_exceptions = ctypes.CDLL("libm.so.6"), 0x800, 0x3D
    model, one = stretto.load(adder(), threads=1), np.float32(1)
    feed = {"x": np.float32([1, 1e-40, 3e38]), "total": np.float32([1e-10, 1e-40, 3e38])}
    model.run(feed)
    libm.fesetround(upward), libm.feclearexcept(all_exceptions)
    try:
        result, raised = model.run(feed)["sum"], libm.fetestexcept(all_exceptions)
        assert one + np.float32(1e-10) > one and np.float32(1e-38) / np.float32(4) > 0
    finally:
        libm.fesetround(0)
    assert [*result] == [1, 0, np.inf] and not raised


def test_tuning_resumes_after_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    measure, layers = profiler.Profiler._measure, []

    def interrupted_once(self, offers, refine):
        layers.append(offers[0].layers[-1].op)
        if len(layers) == 2:
            raise KeyboardInterrupt
        return measure(self, offers, refine=False)

    monkeypatch.setattr(profiler.Profiler, "_measure", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        stretto.tune(chain(2))
    assert all(step.candidates for step in stretto.tune(chain(2)).plan.steps)
    assert len(layers) == 3 and layers[0] != layers[1] == layers[2]
