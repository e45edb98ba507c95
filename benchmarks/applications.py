"""Run unchanged applications on ONNX Runtime and on Stretto, compare their answers, and time their model calls.

    pip install rapidocr-onnxruntime magika silero-vad piper-tts huggingface_hub torch transformers timm
    PHOTOS=photos.zip python applications.py [NAME ...] [--record DIR]        # default: all

Each engine has a process of its own, and they take turns at a pass over all inputs. A time is the median pass: the
part of it inside InferenceSession.run, and the whole. The error is ||y - ref|| / ||ref|| of the application's scores
or samples. PHOTOS is as for zoo.py. For tuned plans, run once with --record, then `stretto tune DIR`, then again.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import textwrap
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from zoo import PHOTOS, ZOO

os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
PROSE = [" ".join(p.split()) for _, topic in sorted(topics.items()) for p in topic.split("\n\n") if p[:1].isupper()]
Pass = Callable[[], tuple[list, list]]
"""Goes through an application's inputs. It returns answers that must be equal, and numbers that should be close."""


def ocr() -> Pass:
    from rapidocr_onnxruntime import RapidOCR

    def page(number: int, width: int, height: int, size: int) -> np.ndarray:
        image = Image.new("RGB", (width, height), "white")
        lines = textwrap.wrap(" ".join(PROSE[20 * number :][:20]), int(1.7 * width / size))
        text = "\n".join(lines[: height // (3 * size)])
        ImageDraw.Draw(image).text((size, size), text, "black", ImageFont.load_default(size), spacing=1.8 * size)
        return np.asarray(image)

    sizes = [(640, 480, 20), (850, 1100, 28), (400, 900, 18), (1280, 720, 36), (500, 200, 24), (1240, 1754, 48)]
    engine, pages = RapidOCR(), [page(number, *size) for number, size in enumerate(sizes)]

    def read() -> tuple[list, list]:
        lines = [line for page in pages for line in engine(page)[0]]
        return [(box, text) for box, text, _ in lines], [score for *_, score in lines]

    return read


def magika() -> Pass:
    """Up to five files of each suffix in Python's own installation."""
    from magika import Magika

    by_suffix = defaultdict(list)
    for path in sorted(filter(Path.is_file, Path(os.__file__).parent.rglob("*"))):
        by_suffix[path.suffix].append(path)
    engine, paths = Magika(), [path for group in by_suffix.values() for path in group[:5]]

    def identify() -> tuple[list, list]:
        results = [engine.identify_path(path) for path in paths]
        return [str(result.output.label) for result in results], [result.score for result in results]

    return identify


def speaker() -> Callable[[str], list[np.ndarray]]:
    """Piper without its noise. It gives the samples of each sentence."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: [chunk.audio_float_array for chunk in voice.synthesize(text, config)]


def piper() -> Pass:
    speak = speaker()

    def narrate() -> tuple[list, list]:
        sentences = speak(" ".join(["Hello there.", *PROSE[:6]]))
        return [*map(len, sentences)], sentences

    return narrate


def silero() -> Pass:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    if not (saved := ZOO / "speech.npy").exists():  # ONNX Runtime's process comes first, and makes it for both.
        parts = speaker()(" ".join(PROSE[:6]))
        speech = np.concatenate([np.pad(part, (0, 8000 * (1 + i % 4))) for i, part in enumerate(parts)])
        speech = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
        np.save(saved, np.float32(speech + np.random.default_rng(0).normal(0, 0.01, len(speech))))
    model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(saved))
    return lambda: (get_speech_timestamps(audio, model), [model.audio_forward(audio, 16000).numpy()])


def detr() -> Pass:
    import onnxruntime

    if not (saved := ZOO / "detr.onnx").exists():
        import torch
        from transformers import DetrForObjectDetection

        module = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")
        example, axes = (torch.zeros(1, 3, 224, 288),), {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
        names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
        torch.onnx.export(module.eval(), example, saved, **names, dynamic_axes=axes, opset_version=17, dynamo=False)
    with zipfile.ZipFile(PHOTOS) as archive:
        sizes = zip(archive.namelist()[::40], [(640, 480), (1066, 800), (427, 640)])
        photos = [np.asarray(Image.open(archive.open(name)).resize(size)) for name, size in sizes]
    images = [np.float32((photo / 255 - 0.45) / 0.226).transpose(2, 0, 1)[None].copy() for photo in photos]
    session = onnxruntime.InferenceSession(saved)

    def detect() -> tuple[list, list]:
        results = [session.run(["logits", "pred_boxes"], {"pixel_values": image}) for image in images]
        return [logits.argmax(-1).tolist() for logits, _ in results], [array for pair in results for array in pair]

    return detect


APPLICATIONS = {make.__name__: make for make in (ocr, magika, silero, piper, detr)}


def clocked(owner: type, method: str) -> list[float]:
    """The list to which each call of the method adds its seconds."""
    original, seconds = getattr(owner, method), []

    def timed(*args, **kwargs):
        began = time.perf_counter()
        result = original(*args, **kwargs)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, method, timed)
    return seconds


def serve(pipe: Connection, name: str, engine: str, record: Path | None) -> None:
    if engine == "stretto":
        import stretto.onnxruntime

        stretto.onnxruntime.install(record=record)
    from onnxruntime import InferenceSession

    loads, calls = clocked(InferenceSession, "__init__"), clocked(InferenceSession, "run")
    run = APPLICATIONS[name]()
    answers, numbers = run()
    pipe.send((answers, np.concatenate([*map(np.ravel, numbers)]), sum(loads), sum(calls)))
    with contextlib.suppress(EOFError):
        while pipe.recv():
            calls.clear()
            began = time.perf_counter()
            run()
            pipe.send((len(calls), sum(calls), time.perf_counter() - began))


def race(name: str, rounds: int, record: Path | None) -> bool:
    """Print the figures, and tell whether the answers are the same."""
    context, pipes, firsts, passes = multiprocessing.get_context("spawn"), {}, {}, defaultdict(list)
    for engine in ("onnxruntime", "stretto"):
        pipes[engine], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, engine, record), daemon=True).start()
        theirs.close()
        firsts[engine] = pipes[engine].recv()
    for _ in range(rounds):
        for engine, pipe in pipes.items():
            time.sleep(0.15)  # lets the last engine's threads stop spinning
            pipe.send(True)
            passes[engine].append(pipe.recv())
    medians = {engine: np.median(times, 0) for engine, times in passes.items()}
    for engine, (count, inside, whole) in medians.items():
        pipes[engine].close()
        start = "load {:.2f} s, first pass {:.2f} s in calls".format(*firsts[engine][2:])
        print(f"{name:8}{engine:13}{count:.0f} calls {1e3 * inside:9.1f} ms, pass {1e3 * whole:9.1f} ms, {start}")
    (wanted, reference, *_), (answers, numbers, *_) = firsts.values()
    verdict = f"{sum(a == b for a, b in zip(answers, wanted))} of {len(wanted)} answers equal"
    if numbers.shape == reference.shape:
        verdict += f", error {np.linalg.norm(numbers - reference) / np.linalg.norm(reference):.1e}"
    _, inside, whole = medians["onnxruntime"] / medians["stretto"]
    print(f"{name:8}calls {inside:.2f}x, pass {whole:.2f}x, {verdict}", flush=True)
    return answers == wanted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(APPLICATIONS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", type=Path, help="keep the models and some feeds here, for `stretto tune`")
    args = parser.parse_args()
    ZOO.mkdir(parents=True, exist_ok=True)
    agreements = [race(name, args.rounds, args.record) for name in args.names]
    sys.exit(not all(agreements))
