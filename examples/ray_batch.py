"""Batch inference with Ray Data over a tuned model, on a running Ray cluster.

    python ray_batch.py tuned.onnx inputs/ outputs/ --workers 8 --threads 2

`inputs/` has Parquet files with a column for each of the model's inputs. The outputs are added as further columns.
All three paths must be the same on every node.
"""

import argparse
from pathlib import Path

import numpy as np
import ray

import stretto


class Predictor:
    """Ray makes one in each worker. Unpickling the model there compiles its plan for that node's processor."""

    def __init__(self, model: stretto.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return batch | self.model.run({info.name: batch[info.name] for info in self.model.inputs})


def predict(model: stretto.Model, rows: ray.data.Dataset, workers: int, batch_size: int) -> ray.data.Dataset:
    """The last batch may be smaller, so the model's batch dimension must be open unless ``batch_size`` is 1."""
    return rows.map_batches(
        Predictor,
        fn_constructor_args=(model,),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=model.options.thread_count,  # Ray only counts cores, and does not confine a worker to them.
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=lambda text: str(Path(text).absolute()))
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    model = stretto.load(args.model, threads=args.threads)
    ray.init(address="auto")
    predict(model, ray.data.read_parquet(args.inputs), args.workers, args.batch_size).write_parquet(args.outputs)


if __name__ == "__main__":
    main()
