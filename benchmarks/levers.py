"""What each family of routines contributes: default plans with ever more of them, timed in turns with the tuned one.

python levers.py resnet50 minilm --json levers.json        # after race.py, which leaves the tuned models
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from race import ZOO, feeds, fixed_model

import stretto
import stretto.routines.cpu
from stretto.routines.routine import ROUTINES, register, unregister

LEVERS = ("winograd", "paired", "sparse", "chain")


def measure(name: str, threads: int) -> dict[str, float]:
    """Milliseconds a call."""
    folder = ZOO / name
    graph, inputs = stretto.read(fixed_model(folder)), feeds(folder / "evaluation.npz", 8)
    optional = [routine for routine in ROUTINES if routine.name.startswith(LEVERS)]
    for routine in optional:
        unregister(routine)
    models = {"plain": stretto.load(graph, threads=threads)}
    for lever in LEVERS:
        for routine in optional:
            if routine.name.startswith(lever):
                register(routine)
        models[lever] = stretto.load(graph, threads=threads)
    models["tuned"] = stretto.load(folder / "stretto_fp32.onnx", threads=threads)
    times = {label: [] for label in models}
    for _ in range(8):
        for label, model in models.items():
            model.run(inputs[-1])
            for feed in inputs[:4]:
                began = time.perf_counter()
                model.run(feed)
                times[label].append(time.perf_counter() - began)
    return {label: 1e3 * statistics.median(seconds) for label, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    args.json.write_text(json.dumps({name: measure(name, args.threads) for name in args.models}, indent=1))


if __name__ == "__main__":
    main()
