"""An exported model, called from C, against the same file in Python.

python benchmarks/exported.py MODEL SAMPLES         outputs and times on this machine
python benchmarks/exported.py MODEL SAMPLES --arm   errors under qemu, for each set of features
"""

import argparse
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import stretto
from stretto.formats.samples import load_samples
from stretto.metrics import relative_error

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from c_programs import ARM, FEATURE_SETS, call, emulated_processor, execute, link_caller

THREADS, TURNS, RUNS, WARM_UP = 2, 8, 25, 5


def race(path: str, feed: dict[str, np.ndarray], folder: Path) -> None:
    model, exported = stretto.load(path, threads=THREADS), stretto.export(path, folder, threads=THREADS)
    inputs, outputs = [*feed.values()], [*model.run(feed).values()]
    link_caller(folder, exported.header.stem, inputs, outputs, threads=THREADS)
    print("the same bits:", all(map(np.array_equal, call(folder, inputs, outputs), outputs)))

    def in_python() -> float:
        start = time.perf_counter()
        model.run(feed)
        return time.perf_counter() - start

    times: dict[str, list[float]] = {"Python": [], "C": []}
    for _ in range(TURNS):
        times["Python"] += [in_python() for _ in range(RUNS)][WARM_UP:]
        done = execute(folder, data=b"".join(array.tobytes() for array in inputs), arguments=[str(RUNS)])
        times["C"] += [*map(float, done.stderr.split())][WARM_UP:]
    for caller, seconds in times.items():
        print(f"{caller}: {1e3 * np.median(seconds):.2f} ms")


def emulate(path: str, feeds: list[dict[str, np.ndarray]], folder: Path) -> None:
    warnings.simplefilter("ignore", stretto.PlanWarning)

    def report(label: str, plan: stretto.Plan, results: list[list[np.ndarray]]) -> None:
        error = max(relative_error(np.stack(a), np.stack(b)) for a, b in zip(zip(*results), zip(*wanted)))
        layers = Counter(step.narrow_type for step in plan.steps for _ in step.noises)
        print(f"{label}: error {error:.2e}, narrow layers {dict(layers)}", flush=True)

    exact, here = stretto.load(path, routines=["cpu:float32"]), stretto.load(path)
    wanted, results = ([[*model.run(feed).values()] for feed in feeds] for model in (exact, here))
    report("this machine", here.plan, results)
    for features in FEATURE_SETS:
        exported = stretto.export(path, folder, target=ARM, features=features)
        link_caller(folder, exported.header.stem, [*feeds[0].values()], wanted[0], ARM)
        results = [call(folder, [*feed.values()], wanted[0], emulated_processor(features)) for feed in feeds]
        report(",".join(features) or "baseline", exported.plan, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("samples")
    parser.add_argument("--arm", action="store_true")
    parser.add_argument("--count", type=int, default=2, help="How many samples to emulate.")
    options = parser.parse_args()
    feeds = load_samples(stretto.read(options.model), options.samples, None, options.count)
    with tempfile.TemporaryDirectory() as name:
        if options.arm:
            emulate(options.model, feeds, Path(name))
        else:
            race(options.model, feeds[0], Path(name))
