"""From a JPEG file to its label: Stretto with its nets, against Pillow and NumPy with ONNX Runtime.

    python benchmarks/photos.py MODEL PHOTO... --labels FILE [--threads N]

MODEL is an ImageNet classifier of 224 by 224, tuned or not. Each engine runs in processes of its own, in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SHORTER, SIDE = 256, 224

# What one would write without Stretto. Each program is given a model, a photo, a thread count, labels and `draft`.
PEER = f"""
import sys
import numpy as np, onnxruntime
from PIL import Image, ImageOps

model, photo, threads, labels, draft = sys.argv[1:6]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
names = open(labels).read().splitlines()

def label():
    image = Image.open(photo)
    if draft:
        image.draft(None, ({2 * SHORTER}, {2 * SHORTER}))
    ImageOps.exif_transpose(image, in_place=True)
    image = image if image.mode == "RGB" else image.convert("RGB")
    width, height = (int({SHORTER} * size / min(image.size)) for size in image.size)
    left, top = round((width - {SIDE}) / 2), round((height - {SIDE}) / 2)
    image = image.resize((width, height), Image.BILINEAR).crop((left, top, left + {SIDE}, top + {SIDE}))
    x = (np.asarray(image, np.float32) / 255 - np.float32({MEAN})) / np.float32({STD})
    logits = session.run(None, {{session.get_inputs()[0].name: x.transpose(2, 0, 1)[None]}})[0][0]
    chances = np.exp(logits - logits.max())
    return names[np.argsort(-chances / chances.sum())[:5][0]]

print(label())
"""
OURS = """
import sys
import stretto

model = stretto.load(sys.argv[1], threads=int(sys.argv[3]))

def label():
    return model.label(sys.argv[2])[0].label

print(label())
"""
REPEAT = """
import timeit
print(*timeit.repeat(label, number=1, repeat=8))
"""


def run(*arguments: object) -> tuple[float, str]:
    began, quiet = time.perf_counter(), {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | quiet, stdout=subprocess.PIPE, check=True
    )
    return time.perf_counter() - began, done.stdout.decode()


def attach(model: Path, labels: Path, folder: Path, draft: bool) -> Path:
    resize, normalize = {"type": "resize", "size": SHORTER}, {"type": "normalize", "mean": MEAN, "std": STD}
    (before := folder / "before.json").write_text(json.dumps([resize | {"draft": draft}, normalize]))
    names = {"type": "labels", "labels": str(labels.absolute())}
    (after := folder / "after.json").write_text(json.dumps([{"type": "softmax"}, names]))
    path = folder / f"{draft}.onnx"
    run("-m", "stretto", "attach", model, "-o", path, "--preprocess", before, "--postprocess", after)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--labels", type=Path, required=True, help="a name on each line")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    print("| Photo | Draft | Engine | Label | Whole command, ms | Each photo, ms |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for draft in (False, True):
            whole = attach(given.model, given.labels, Path(folder), draft)
            run("-m", "stretto", "run", whole, given.photos[0], "--threads", given.threads)  # Fills the cache.
            for photo in given.photos[-1:] if draft else given.photos:
                compare(whole, photo, draft, given)


def compare(model: Path, photo: Path, draft: bool, given: argparse.Namespace) -> None:
    arguments = model, photo, given.threads, given.labels, "draft" * draft
    engines = {
        "Stretto": (("-m", "stretto", "run", model, photo, "--threads", given.threads), OURS),
        "Pillow, ONNX Runtime": (("-c", PEER, *arguments), PEER),
    }
    wholes, calls, labels = {name: [] for name in engines}, {name: [] for name in engines}, {}
    for _ in range(given.turns):
        for name, (command, program) in engines.items():
            wholes[name] += [run(*command)[0] for _ in range(2)]
            labels[name], times = run("-c", program + REPEAT, *arguments)[1].splitlines()
            calls[name] += map(float, times.split())
    for name in engines:
        figures = [f"{1e3 * statistics.median(times[name]):.1f}" for times in (wholes, calls)]
        print("|", " | ".join([photo.name, "yes" if draft else "no", name, labels[name], *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
