"""What the options cost and save, with default plans on two threads. The models are zoo.py's; variants take turns."""

import statistics
from collections.abc import Callable

import numpy as np
from onnx import ModelProto, parser
from race import ZOO

import stretto
import stretto.onnxruntime as ort
from stretto.cli.display import duration
from stretto.cli.stopwatch import time_calls
from stretto.formats.samples import load_samples
from stretto.metrics import relative_error

TURNS, TURN_SECONDS = 4, 0.1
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
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return parser.parse_model(f"{header} g (float[{count}] x) => (float[{count}] y) {{ y = Relu (x) }}")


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


for count in (16, 4_000_000):
    print(f"Relu of {count:,}:", calls(count))
for name in ("mobilenet_v2", "resnet50", "minilm"):
    path = ZOO / name / "model.onnx"
    (feed,) = load_samples(stretto.read(path), ZOO / name / "evaluation.npz", None, 1)
    models = {variant: stretto.load(path, threads=2, **options) for variant, options in VARIANTS.items()}
    times = medians({variant: model.run for variant, model in models.items()}, feed)
    errors = {
        variant: relative_error(model.run(feed), models["default"].run(feed)) for variant, model in models.items()
    }
    print(f"{name}:", {variant: f"{times[variant]}, {errors[variant]:.0e}" for variant in models})
