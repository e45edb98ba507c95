"""What the options cost and save, with default plans on two threads. The models are zoo.py's; variants take turns."""

import statistics
from collections.abc import Callable

import numpy as np
from onnx import ModelProto, numpy_helper, parser
from race import ZOO

import stretto
import stretto.onnxruntime as ort
from stretto.cli.display import duration
from stretto.cli.stopwatch import time_calls
from stretto.formats.samples import load_samples
from stretto.metrics import relative_error
from stretto.origin import Source

TURNS, TURN_SECONDS = 4, 0.1
HEADER = '<ir_version: 8, opset_import: ["": 18]>'
VARIANTS = {
    "default": {},
    "profiled": {"profiling_enabled": True},
    "float16": {"reduce_fp32_to_fp16": True},
    "bfloat16": {"reduce_fp32_to_bf16": True},
    "no fast math": {"model_options": {"cpu": {"fast_math": False}}},
}


def medians(runs: dict[str, Callable], feed: dict[str, np.ndarray]) -> dict[str, str]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(TURNS):
        for name, run in runs.items():
            times[name] += time_calls(run, [feed], TURN_SECONDS)
    return {name: duration(statistics.median(seconds)) for name, seconds in times.items()}


def rectifier(count: int) -> ModelProto:
    return parser.parse_model(f"{HEADER} g (float[{count}] x) => (float[{count}] y) {{ y = Relu (x) }}")


def calls(count: int) -> dict[str, str]:
    source, x, y = rectifier(count), np.ones(count, np.float32), np.empty(count, np.float32)
    strict = stretto.load(source, threads=2, import_enabled=True, export_enabled=True)
    session = ort.InferenceSession(source.SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    plain = stretto.load(source, threads=2)
    runs = {
        "default": plain.run,
        "then a copy": lambda feed: np.copyto(y, plain.run(feed)["y"]),
        "in place": lambda feed: strict.run(feed, {"y": y}),
        "binding": lambda _: session.run_with_iobinding(binding),
        "profiled": stretto.load(source, threads=2, profiling_enabled=True).run,
    }
    return medians(runs, {"x": x})


def variants(source: Source, feed: dict[str, np.ndarray]) -> dict[str, str]:
    """Each one's time, and its relative difference from the default."""
    runs = {name: stretto.load(source, threads=2, **options).run for name, options in VARIANTS.items()}
    errors = {name: relative_error(run(feed), runs["default"](feed)) for name, run in runs.items()}
    return {name: f"{time}, {errors[name]:.0e}" for name, time in medians(runs, feed).items()}


for count in (16, 4_000_000):
    print(f"Relu of {count:,}:", calls(count))

rng, wide = np.random.default_rng(0), "(float[1, 4096] x) => (float[1, 4096] y) { y = MatMul (x, w) }"
dense = parser.parse_model(f"{HEADER} g {wide}")
dense.graph.initializer.append(numpy_helper.from_array(rng.standard_normal((4096, 4096), np.float32), "w"))
print("One row by 4096 x 4096:", variants(dense, {"x": rng.standard_normal((1, 4096), np.float32)}))
for name in ("mobilenet_v2", "resnet50", "minilm"):
    path = ZOO / name / "model.onnx"
    (feed,) = load_samples(stretto.read(path), ZOO / name / "evaluation.npz", None, 1)
    print(f"{name}:", variants(path, feed))
