"""Models that are already quantised, against ONNX Runtime, with default plans on two threads.

python quantized.py MODEL.onnx --lengths 16 128      # a text encoder, on random tokens
python quantized.py MODEL.onnx --samples FILE.npz

Rounding ties make any two engines drift apart. So beside Stretto's difference from ONNX Runtime without its
optimizations, the table has ONNX Runtime's own difference with them.
"""

import argparse
import os
import statistics
import time

import numpy as np

import stretto
from stretto.cli.stopwatch import time_calls
from stretto.metrics import relative_error

os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
FEEDS, TURNS = 8, 5


def session(path, level):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    run = onnxruntime.InferenceSession(path, options).run
    return lambda feed: run(None, feed)


def tokens(model, length, seed):
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, length))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {info.name: feed[info.name] for info in model.inputs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--lengths", type=int, nargs="+")
    inputs.add_argument("--samples")
    args = parser.parse_args()
    model = stretto.load(args.model, threads=2)
    plain, peer = (session(args.model, level) for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"))
    if args.samples:
        arrays = dict(np.load(args.samples))
        cases = {"samples": [dict(zip(arrays, sample)) for sample in zip(*arrays.values())][:FEEDS]}
    else:
        cases = {f"length {n}": [tokens(model, n, seed) for seed in range(FEEDS)] for n in args.lengths}
    print("| Input | ONNX Runtime, ms | Stretto, ms | Speed-up | Its difference | Stretto's |\n| --- |" + " --: |" * 5)
    for label, feeds in cases.items():
        runs, times = (peer, lambda feed: [*model.run(feed).values()]), ([], [])
        expected = np.stack([plain(feed)[0] for feed in feeds])
        errors = [relative_error(np.stack([run(feed)[0] for feed in feeds]), expected) for run in runs]
        for _ in range(TURNS):
            for run, seconds in zip(runs, times):
                time.sleep(0.05)  # The other's idle threads stop spinning.
                seconds += time_calls(run, feeds, 0.15)
        theirs, own = (1e3 * statistics.median(seconds) for seconds in times)
        print(f"| {label} | {theirs:.2f} | {own:.2f} | {theirs / own:.2f}× | {errors[0]:.1e} | {errors[1]:.1e} |")


if __name__ == "__main__":
    main()
