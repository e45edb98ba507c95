"""Runs a page's examples in order, in the current folder: ``python tests/doc_examples.py docs/python.md``.

The ``python`` blocks of a page share their names. Of its ``sh`` blocks, the lines that start with ``stretto`` or
``python -c`` are run. The files of ``provide`` are there from the start. Comments that readers do not see say more:

    <!-- given
    Python code that makes the files and names which the next examples take for granted
    -->
    <!-- needs PACKAGE -->      The next block is left out where that cannot be imported.
    <!-- not run: REASON -->    The next block is left out.
"""

import importlib.util
import re
import shlex
import sys
import types
from pathlib import Path

import numpy as np
from small_models import FLOAT, build, node, normal, save

import stretto.cli
from stretto.cli import demo_network
from stretto.tuning import contender

PIECE = re.compile(
    r"<!-- given\n(?P<given>.*?)-->"
    r"|(?:<!-- (?:needs (?P<package>\S+)|(?P<excused>not run): [^\n]+) -->\s*)?"
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```",
    re.DOTALL | re.MULTILINE,
)


def small_network(ops, image_shape, output, weight_shape):
    """These operators and then a MatMul, which tune in a moment."""
    names = ["image", *(f"v{i}" for i in range(len(ops)))]
    nodes = [*(node(op, x, y) for op, x, y in zip(ops, names, names[1:])), node("MatMul", f"{names[-1]} w", output)]
    return build(
        nodes, {"image": (FLOAT, image_shape)}, {output: (FLOAT, (1, weight_shape[1]))}, w=normal(*weight_shape)
    )


def provide():
    """``demo.onnx`` takes ``image`` (1, 3, 160, 160) and gives ``logits``. ``model.onnx`` takes ``image`` (1, 3, 8, 8)
    and gives ``scores``, and ``samples.npz`` suits it."""
    ops = ["GlobalAveragePool", "Flatten", *["Softmax"] * 5]
    demo = small_network(ops, demo_network.IMAGE_SHAPE, "logits", (3, demo_network.CLASSES))
    demo_network.demo_network = lambda: demo
    save(demo, "demo.onnx")
    save(small_network(["Flatten"], (1, 3, 8, 8), "scores", (192, 8)), "model.onnx")
    np.savez("samples.npz", image=normal(4, 3, 8, 8))


def run_command(words):
    words = [word for word in words if word != "openvino"]  # The tests do not depend on it.
    try:
        stretto.cli.main([*words, "--seconds", "0.01"] if words[0] == "bench" else words)
    except SystemExit as end:
        assert not end.code, f"stretto {shlex.join(words)} ended with status {end.code}"


def examples(page):
    """Each is Python code, whose lines have the page's numbers, or the arguments of a ``stretto`` command."""
    text = page.read_text()
    for piece in PIECE.finditer(text):
        if piece["excused"] or (piece["package"] and not importlib.util.find_spec(piece["package"])):
            continue
        if piece["given"] or piece["language"] == "python":
            part = "given" if piece["given"] else "code"
            yield "\n" * text.count("\n", 0, piece.start(part)) + piece[part]
        elif piece["language"] == "sh":
            for line in piece["code"].replace("\\\n", " ").splitlines():
                match shlex.split(line, comments=True):
                    case ["python", "-c", code]:
                        yield code
                    case ["stretto", *words] if "hf://" not in line:
                        yield words


def run(page):
    module = sys.modules["example"] = types.ModuleType("example")
    contender.TURNS = 1  # What is timed here does not matter.
    provide()
    for example in examples(page):
        if isinstance(example, str):
            exec(compile(example, page, "exec"), vars(module))
        else:
            run_command(example)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
