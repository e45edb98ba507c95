"""What changing shapes cost minilm, from zoo.py: the first call at each shape, and memory over 10,000 calls (Linux)."""

import mmap
import time
from pathlib import Path

import numpy as np
from race import ZOO
from sequences import sentences

import stretto

model, rng = stretto.load(ZOO / "minilm" / "model.onnx", threads=2), np.random.default_rng(0)


def seconds(feed: dict[str, np.ndarray]) -> float:
    began = time.perf_counter()
    model.run(feed)
    return time.perf_counter() - began


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


seconds(sentences(np.array([4]), rng))
extras, most_tokens = {"any other new shape": [], "the largest shape so far": []}, 0
for size, length in dict.fromkeys(zip(rng.integers(1, 33, 40).tolist(), rng.integers(5, 257, 40).tolist())):
    feed = sentences(np.full(size, length), rng)
    first, *later = (seconds(feed) for _ in range(3))
    kind, most_tokens = list(extras)[size * length > most_tokens], max(most_tokens, size * length)
    extras[kind].append(1e3 * (first - np.mean(later)))
for kind, times in extras.items():
    print(f"{kind} ({len(times)}) adds {np.median(times):.1f} ms, from {min(times):.1f} to {max(times):.1f}")

for call in range(10_001):
    size, length = rng.integers((1, 5), (33, 257) if call % 500 == 0 else (4, 33))  # Mostly small, to be quick.
    seconds(sentences(rng.integers(5, length + 1, size), rng))
    if call % 2000 == 0:
        print(f"{resident_megabytes():.0f} MB resident after {call} calls")
