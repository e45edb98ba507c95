"""What a server cares about, on models from zoo.py that race.py has tuned (Linux).

    python production.py start resnet50 bert_base   # time to the first result and peak memory, against ONNX Runtime
    python production.py threads resnet50           # concurrent callers, too many threads, idling and denormals
    python production.py cycles mobilenet_v2        # memory over 200 cycles of load and close
    python production.py interrupt mobilenet_v2     # how soon Ctrl-C ends tuning
    python production.py depth minilm@20            # cold and warm loads of up to 20 copies in a row

Python must be allowed to keep bytecode, as it does by default.
"""

import argparse
import mmap
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node
from race import ZOO, Feed, feeds

import stretto
from stretto import system

FIRST_RESULT = """
import pickle, sys, time
began = time.perf_counter()
import {engine}
with open(sys.argv[2], "rb") as file:
    feed = pickle.load(file)
{call}
print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
CALLS = {
    "stretto": "stretto.load(sys.argv[1], threads=2).run(feed)",
    "onnxruntime": "options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 2\n"
    "onnxruntime.InferenceSession(sys.argv[1], options).run(None, feed)",
}
CALLS["stretto.onnxruntime as onnxruntime"] = CALLS["onnxruntime"]


def tuned(name: str) -> tuple[Path, Feed]:
    return ZOO / name / "stretto_fp32.onnx", feeds(ZOO / name / "calibration.npz", 1)[0]


def first_result(engine: str, model: Path, feed: Feed, cache: str) -> tuple[float, float]:
    """Seconds from before the import, and peak resident megabytes, in a new process."""
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(feed, file)
        file.flush()
        command = [sys.executable, "-c", FIRST_RESULT.format(engine=engine, call=CALLS[engine]), model, file.name]
        seconds, kilobytes = subprocess.check_output(command, env=os.environ | {"STRETTO_CACHE": cache}).split()
    return float(seconds), int(kilobytes) * 1024 / 1e6


def start(name: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        model, feed = tuned(name)
        print("cold cache: {:.2f} s, {:.0f} MB".format(*first_result("stretto", model, feed, cache)))
        rounds = [[first_result(engine, model, feed, cache) for engine in CALLS] for _ in range(5)]
    for engine, (seconds, megabytes) in zip(CALLS, np.median(rounds, axis=0)):
        print(f"{engine.split()[0]}: {seconds:.3f} s, {megabytes:.0f} MB")


def calls_per_second(model: stretto.Model, feed: Feed, callers: int = 1, seconds: float = 0.5) -> float:
    def call(_: int) -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            count += bool(model.run(feed))
        return count

    with ThreadPoolExecutor(callers) as pool:
        began = time.perf_counter()
        return sum(pool.map(call, range(callers))) / (time.perf_counter() - began)


def threads(name: str) -> None:
    (path, feed), cores = tuned(name), system.usable_cores()
    models = {count: stretto.load(path, threads=count) for count in (cores, 2 * cores, 8 * cores)}
    model, tiny = models[cores], {key: x * x.dtype.type(1e-40) if x.dtype.kind == "f" else x for key, x in feed.items()}

    def on_one_core() -> float:
        everywhere, ids = os.sched_getaffinity(0), [thread.native_id for thread in threading.enumerate()]
        try:
            for thread in ids:
                os.sched_setaffinity(thread, [min(everywhere)])
            return calls_per_second(model, feed)
        finally:
            for thread in ids:
                os.sched_setaffinity(thread, everywhere)

    def beside_busy_processes() -> float:
        hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(cores - 1)]
        try:
            return calls_per_second(model, feed)
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()

    alone = stretto.load(path, threads=1)
    cases = {f"{n} threads": lambda n=n: calls_per_second(models[n], feed) for n in models}
    cases |= {f"{n} callers": lambda n=n: calls_per_second(model, feed, n) for n in (2, 8)}
    cases["denormal inputs"] = lambda: calls_per_second(model, tiny)
    cases["1 thread"] = lambda: calls_per_second(alone, feed)
    cases[f"{cores} threads on one core"], cases[f"{cores} threads, one core free"] = on_one_core, beside_busy_processes
    for each in (alone, *models.values()):
        each.run(feed)
    for case, rate in zip(cases, np.median([[case() for case in cases.values()] for _ in range(3)], axis=0)):
        print(f"{case}: {rate:.1f} calls a second")
    spins = []
    for _ in range(9):
        model.run(feed)
        spins.append(busy_seconds(0.02) / (cores - 1))
    print(f"a worker spins for {1e3 * statistics.median(spins):.2f} ms")
    print(f"idling takes {busy_seconds(1):.3%} of a core")


def busy_seconds(pause: float) -> float:
    """The processor time that all threads use during a pause. Reading a running thread's own clock updates it."""
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()]
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(pause)
    return sum(map(time.clock_gettime, clocks)) - before


def cycles(name: str) -> None:
    path, feed = tuned(name)
    for cycle in range(201):
        with stretto.load(path) as model:
            model.run(feed)
        if cycle in (1, 10, 100, 200):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6
            mappings, files = Path("/proc/self/maps").read_text().count("\n"), len([*Path("/proc/self/fd").iterdir()])
            print(f"after {cycle} cycles: {resident:.1f} MB resident, {mappings} mappings, {files} open files")


def interrupt(name: str) -> None:
    path, feed = tuned(name)
    with tempfile.TemporaryDirectory() as os.environ["STRETTO_CACHE"]:
        for delay in (0.5, 2, 4, 5, 6):
            began, reports = time.perf_counter(), [("Reading", 0, 1)]
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                stretto.tune(path, feed, progress=lambda *report: reports.append(report))
                return timer.cancel()
            except KeyboardInterrupt:
                late = time.perf_counter() - began - delay
                print("ended {:.2f} s after Ctrl-C, in: {}, {} of {}".format(late, *reports[-1]))


def in_a_row(model: onnx.ModelProto, copies: int) -> onnx.ModelProto:
    """Each copy's inputs get a zero added that depends on the copy before it."""
    row, last = onnx.ModelProto.FromString(model.SerializeToString()), model.graph.output[0].name
    for prefix in (f"copy{number}/" for number in range(1, copies)):
        graph = onnx.compose.add_prefix_graph(model.graph, prefix, rename_initializers=False)
        row.graph.node.append(make_node("ReduceMax", [last], [f"{prefix}largest"], keepdims=0))
        row.graph.node.append(make_node("IsNaN", [f"{prefix}largest"], [f"{prefix}false"]))
        for x in model.graph.input:
            zero = f"{prefix}zero/{x.name}"
            row.graph.node.append(make_node("Cast", [f"{prefix}false"], [zero], to=x.type.tensor_type.elem_type))
            row.graph.node.append(make_node("Add", [x.name, zero], [prefix + x.name]))
        row.graph.node.extend(graph.node)
        last = row.graph.output[0].name = graph.output[0].name
    return row


def depth(argument: str) -> None:
    name, _, most = argument.partition("@")
    model, feed = onnx.load(ZOO / name / "model.onnx"), feeds(ZOO / name / "calibration.npz", 1)[0]
    for copies in (1, int(most or 10) // 3, int(most or 10)):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(deep := in_a_row(model, copies), path := Path(folder, "deep.onnx"))
            cold, warm = ("{:.2f} s, {:.0f} MB".format(*first_result("stretto", path, feed, folder)) for _ in range(2))
            print(f"{copies} copies, {len(deep.graph.node)} nodes: cold {cold}; warm {warm}")


if __name__ == "__main__":
    measurements = {function.__name__: function for function in (start, threads, cycles, interrupt, depth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    for model_name in args.models:
        print(f"# {model_name}")
        measurements[args.measurement](model_name)
