"""Time models whose shapes change from call to call, in float32 and with Stretto's default plans.

    python sequences.py gpt2_cached whisper whisper_lean minilm minilm_single [--rounds 3]

decoders.py builds the first three, which are decoded greedily with a cache of keys and values, and must give ONNX
Runtime's tokens. minilm, from zoo.py, takes batches of 1 to 32 sentences of 5 to 256 tokens, or single ones. Engines
run in processes of their own, in turns, with open shapes. A time is the median over the rounds of the total for all
inputs.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from race import FLOAT32_ERROR, ZOO, Feed

NEW_TOKENS = 100
WHISPER_PROMPT, WHISPER_END = [50258, 50259, 50359, 50363], 50257  # Transcribe English, without timestamps.
Run = Callable[[Feed], Feed]
Load = Callable[[Path], Run]


def onnxruntime(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    # Otherwise the encoder's idle threads would hold up the decoder's.
    options.add_session_config_entry("session.force_spinning_stop", "1" if "encoder" in path.name else "0")
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs() if "attentions" not in output.name]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def openvino(path: Path) -> Run:
    import openvino

    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 2, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: {port.any_name: array for port, array in request.infer(feed, share_inputs=True).items()}


def stretto(path: Path) -> Run:
    import stretto

    return stretto.load(path, threads=2).run


def carried(outputs: Feed, part: str = "") -> Feed:
    return {
        name.replace("present", "past_key_values"): x
        for name, x in outputs.items()
        if "present" in name and part in name
    }


def gpt2(load: Load, folder: Path) -> Callable[[], np.ndarray]:
    run, prompts = load(folder / "model.onnx"), list(np.load(folder / "inputs.npz").values())
    names = [f"past_key_values.{layer}.{kind}" for layer in range(12) for kind in ("key", "value")]

    def decode(tokens: np.ndarray) -> Iterator[int]:
        past, known = dict.fromkeys(names, np.zeros((1, 12, 0, 64), np.float32)), 0
        for _ in range(NEW_TOKENS):
            positions, known = known + np.arange(tokens.size)[None], known + tokens.size
            mask = np.ones((1, known), np.int64)
            outputs = run({"input_ids": tokens, "attention_mask": mask, "position_ids": positions, **past})
            tokens, past = outputs["logits"][:, -1:].argmax(-1), carried(outputs)
            yield tokens.item()

    return lambda: np.array([token for prompt in prompts for token in decode(prompt)])


def whisper(load: Load, folder: Path) -> Callable[[], np.ndarray]:
    encode, run = load(folder / "encoder.onnx"), load(folder / "model.onnx")
    sounds = list(np.load(folder / "inputs.npz").values())
    parts = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    names = [f"past_key_values.{layer}.{part}" for layer in range(4) for part in parts]

    def decode(sound: np.ndarray) -> Iterator[int]:
        feed = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32)) | {"input_ids": np.array([WHISPER_PROMPT])}
        feed["encoder_hidden_states"] = encode({"input_features": sound})["last_hidden_state"]
        for step in range(NEW_TOKENS):
            outputs = run(feed | {"use_cache_branch": np.array([step > 0])})
            feed |= carried(outputs, "decoder" if step else "") | {"input_ids": outputs["logits"][:, -1:].argmax(-1)}
            if (token := feed["input_ids"].item()) == WHISPER_END:
                return
            yield token

    return lambda: np.array([token for sound in sounds for token in decode(sound)])


def sentences(lengths: np.ndarray, rng: np.random.Generator) -> Feed:
    """Random words, padded to the longest sentence."""
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    words = rng.integers(1000, 30_000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def minilm(load: Load, folder: Path, most_sentences: int = 32, count: int = 24) -> Callable[[], np.ndarray]:
    run, rng = load(folder / "model.onnx"), np.random.default_rng(0)
    feeds = []
    for longest, size in zip(rng.integers(5, 257, count), rng.integers(1, most_sentences + 1, count)):
        feeds.append(sentences(np.append(rng.integers(5, longest + 1, size - 1), longest), rng))
    return lambda: np.concatenate([run(feed)["last_hidden_state"][:, 0].copy() for feed in feeds])


TASKS = {
    "gpt2_cached": ("gpt2_cached", gpt2, [onnxruntime]),
    "whisper": ("whisper", whisper, [onnxruntime]),
    "whisper_lean": ("whisper_lean", whisper, [onnxruntime]),
    "minilm": ("minilm", minilm, [onnxruntime, openvino]),
    "minilm_single": ("minilm", lambda *args: minilm(*args, most_sentences=1, count=100), [onnxruntime, openvino]),
}


def serve(pipe: Connection, name: str, load: Load) -> None:
    folder, prepare, _ = TASKS[name]
    task = prepare(load, ZOO / folder)
    while True:
        began = time.perf_counter()
        pipe.send((task(), time.perf_counter() - began))
        pipe.recv()


def race(name: str, rounds: int) -> None:
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    for load in (*TASKS[name][2], stretto):
        pipes[load], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, load), daemon=True).start()
        theirs.close()
        results[load], _ = pipes[load].recv()
    ours, expected = results[stretto], results[onnxruntime]
    if ours.dtype.kind == "i":
        assert np.array_equal(ours, expected), f"{name}: the tokens differ"
    assert np.linalg.norm(ours - expected) <= FLOAT32_ERROR * np.linalg.norm(expected), f"{name}: the results differ"
    times = {load: [] for load in pipes}
    for load in [*pipes] * rounds:
        time.sleep(0.15)  # lets the last engine's threads stop spinning
        pipes[load].send(None)
        times[load].append(pipes[load].recv()[1])
    *peers, own = seconds = [statistics.median(series) for series in times.values()]
    listed = ", ".join(f"{load.__name__} {1e3 * total:.0f} ms" for load, total in zip(times, seconds))
    print(f"{name}, {len(ours)} results: {listed}; {min(peers) / own:.2f}x the fastest peer", flush=True)
    for process in multiprocessing.active_children():
        process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        race(task, arguments.rounds)
