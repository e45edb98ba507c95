"""Seeded corruptions of what Stretto reads: ``python tests/corruption.py COUNT [FIRST] [KIND...]``.

Each runs in a forked process, under caps on memory and processor time. It must work, or end in a ``StrettoError`` or a
``MemoryError``. A damaged plan or cache entry must not fail the load or change the result.
"""

import io
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

import numpy as np
import onnx
from fuzzing.cases import random_case
from google.protobuf.message import Message
from small_models import FLOAT, assert_close, build, classifier, node, normal, save

import stretto
from stretto import plan_store
from stretto.cli.app import app
from stretto.formats.samples import load_samples
from stretto.nets import net_entries
from stretto.origin import Origin
from stretto.plan import METADATA_KEY
from stretto.runtime import basics, pool

SPARE_BYTES, SECONDS = 2 << 30, 20
WHOLES = [0, 1, -1, 2, 3, -3, 7, 64, 255, 1000, 65536, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 0.5, 1e-30, 1e9, 3e38, float("inf"), float("nan")]
TEXTS = ["", "x", "0", "-1", "?", "../w", "/", "a\0b", '"; ret i64 0', "%s{0}", "n + 1", "\udcff", "é" * 300]
FEED = {"image": normal(2, 3, 8, 8)}


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 50])
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        choices = [flipped] * 4 + [b"", rng.randbytes(length), b"\xff" * length, 2 * data[at : at + length]]
        piece = rng.choice(choices)
        data[at : at + (1 if piece is flipped else length)] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def messages_in(message):
    yield message
    for field, content in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [content] if isinstance(content, Message) else content:
                yield from messages_in(inner)


def other_number(rng, old):
    if isinstance(old, float):
        return rng.choice([*REALS, -old, 2 * old])
    near = [number for number in (old - 1, old + 1, 2 * old, old // 2, -old) if abs(number) < 2**63]
    return rng.choice(rng.choice([WHOLES, near or WHOLES]))


def damage_tensor(rng, tensor):
    """Give it another element or another shape, and data to match."""
    array = onnx.numpy_helper.to_array(tensor).copy()
    if array.size and array.dtype.kind in "if" and rng.random() < (0.7 if array.size < 9 else 0.1):
        at = rng.randrange(array.size)
        array.flat[at] = np.array(other_number(rng, array.flat[at].item())).astype(array.dtype)
    else:
        shape, at = [*array.shape], rng.randrange(array.ndim + 1)
        shape[at : at + rng.randrange(2)] = rng.choice([[], [0], [1], [2], [sum(shape[at : at + 1]) + 1]])
        array = np.resize(array, shape)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def add_attribute(rng, node, opset):
    declared = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
    name, kind = rng.choice(sorted((name, int(each.type)) for name, each in declared.items()))
    numbers = [other_number(rng, 1) if rng.random() < 0.4 else 1 for _ in range(rng.choice([1, 2, 2, 4]))]
    value = {1: rng.choice(REALS), 2: other_number(rng, 1), 3: rng.choice(TEXTS), 7: numbers}[kind]
    node.attribute.append(onnx.helper.make_attribute(name, value))


def damage_field(rng, message, names):
    """Change, drop or repeat something, so that the file still parses."""
    fields = message.ListFields()
    if isinstance(message, onnx.AttributeProto) and rng.random() < 0.9:
        fields = [(field, content) for field, content in fields if field.name not in ("name", "type")]
    field, content = rng.choice(fields)

    def other(old):
        if field.name == "op_type":
            return rng.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
        if field.enum_type or field.name in ("data_type", "elem_type", "version"):
            return rng.randrange(28)
        if isinstance(old, str):
            return rng.choice(rng.choice([names, TEXTS]))
        return damaged_bytes(rng, old) if isinstance(old, bytes) else other_number(rng, old)

    if isinstance(content, Message) or (way := rng.random()) < 0.1:
        message.ClearField(field.name)
    elif isinstance(content, str | bytes | int | float):
        setattr(message, field.name, other(content))
    elif way < 0.25:
        del content[rng.randrange(len(content))]
    elif way < 0.4 or isinstance(content[0], Message):
        content.append(rng.choice(content))
    else:
        at = rng.randrange(len(content))
        content[at] = other(content[at])


def damage_model(rng, model):
    whole, found = model.SerializeToString(), {}
    for message in messages_in(model):
        found.setdefault(type(message).__name__, []).append(message)
    names = [name for each in found.get("NodeProto", ()) for name in (*each.input, *each.output)]
    favoured = [kind for kind in ("AttributeProto", "TensorProto", "NodeProto", "Dimension") if kind in found]
    while model.SerializeToString() == whole:
        message = rng.choice(found[rng.choice([*found, *favoured * 8])])
        with suppress(Exception):  # Not every change suits every message.
            if isinstance(message, onnx.TensorProto) and rng.random() < 0.8:
                damage_tensor(rng, message)
            elif isinstance(message, onnx.NodeProto) and rng.random() < 0.5:
                add_attribute(rng, message, model.opset_import[0].version)
            else:
                damage_field(rng, message, names)


def damaged_json(rng, data):
    if isinstance(data, dict | list) and data and rng.random() < 0.9:
        keys = [*data] if isinstance(data, dict) else range(len(data))
        key = rng.choice([*keys, *(key for key in ("steps", "params", "layers") if key in keys for _ in range(6))])
        if rng.random() < 0.1:
            del data[key]
        else:
            data[key] = damaged_json(rng, data[key])
        return data
    alike = {int: WHOLES, float: REALS, str: [*TEXTS, "cpu/naive", "cpu:qint8:chl/faster/gemm", "chf"]}.get(type(data))
    return rng.choice(alike if alike and rng.random() < 0.7 else [None, True, [], {}, [[]], ["n"], {"n": 0}, 1, "a"])


def fitted(array, shape):
    sizes = [n if isinstance(n, int) else (*array.shape, *[1] * 99)[axis] for axis, n in enumerate(shape or ())]
    return np.resize(array, sizes) if shape and math.prod(sizes) < 1 << 22 else array


def model(rng, folder):
    """A small random graph, from the makers that test the passes."""
    while len((case := random_case(rng.randrange(1 << 30))).model.graph.node) > 8:
        pass
    source, path = case.model, folder / "net.onnx"
    if rng.random() < 0.1:
        source = onnx.load(save(source, path, "weights"), load_external_data=False)
    if rng.random() < 0.15:
        path.write_bytes(damaged_bytes(rng, source.SerializeToString()))
    else:
        for _ in range(rng.choice([1, 1, 1, 2])):
            damage_model(rng, source)
        path.write_bytes(source.SerializeToString())
    loaded = stretto.load(path, threads=1)
    if b"Loop" not in path.read_bytes():  # One may rightly never end.
        feed = {x.name: fitted(case.feed(0).get(x.name, np.ones(1)), x.shape) for x in loaded.inputs}
        loaded.run(feed)


@cache
def tuned(is_narrow):
    """A source, its plan and its results. A narrow plan has calibrated scales."""
    source = classifier(("n", 3, 8, 8))
    options = {"tolerance": 0.1, "routines": ["cpu:int16"]} if is_narrow else {}
    made = stretto.tune(source, [FEED, {"image": -FEED["image"]}], threads=1, time_budget=0, **options)
    return source, made.plan, made.run(FEED)


def must_load(*arguments, **options):
    try:
        return stretto.load(*arguments, threads=1, **options).run(FEED)
    except stretto.StrettoError as error:
        raise AssertionError("the load failed") from error


def plan(rng, folder):
    """Most of these have no checksum, so that what lies behind it is reached. Their scales are the author's affair."""
    source, whole, expected = tuned(is_narrow=(is_narrow := rng.random() < 0.4))
    text = damaged_bytes(rng, whole.to_json().encode()).decode(errors="replace")
    if is_unsealed := rng.random() < 0.8:
        data = json.loads(whole.to_json())
        del data["checksum"]
        text = json.dumps(damaged_json(rng, data))
    onnx.helper.set_model_props(source, {METADATA_KEY: text})
    path = save(source, folder / "net.onnx")
    for _ in ("compiled", "cached"):
        results = must_load(path)
        if not (is_narrow and is_unsealed):
            assert_close(results, expected, *[0.02 if is_narrow else 1e-4] * 2)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app(["routines", "--all", str(path)], standalone_mode=False)


def net(rng, folder):
    steps = [{"type": "resize", "size": 9}, {"type": "crop", "size": 8}, {"type": "normalize", "mean": [1, 2, 3]}]
    entries = net_entries(steps, [{"type": "top_k", "k": 2}, {"type": "labels", "labels": [*"abcde"]}])
    key, source = rng.choice([*entries]), classifier()
    onnx.helper.set_model_props(source, entries | {key: json.dumps(damaged_json(rng, json.loads(entries[key])))})
    stretto.load(source, threads=1).run({"photo": np.zeros((1, 5, 7, 3), np.uint8)})


@cache
def filled_cache():
    """With entries of every kind, a stored plan among them."""
    tuned(is_narrow=True)  # Each attempt would tune otherwise.
    source, whole, _ = tuned(is_narrow=False)
    data = source.SerializeToString()
    plan_store.store_plan(Origin(data).digest(), stretto.Options(threads=1), whole)
    stretto.load(data, threads=1)
    stretto.load(data, threads=1, routines=["cpu/naive@1"]).run(FEED)
    return Path(os.environ["STRETTO_CACHE"])


def entry(rng, folder):
    data, routines = tuned(is_narrow=False)[0].SerializeToString(), rng.choice([[], [], ["cpu/naive@1"]])
    expected = must_load(data, routines=routines)
    paths = sorted(path for path in (folder / "cache").rglob("*") if path.is_file())
    for path in rng.sample(paths, rng.choice([1, 3, len(paths)])):
        original = rng.choice([path, path, path, rng.choice(paths)])  # Another's whole entry is damage too.
        content = damaged_bytes(rng, path.read_bytes()) if original is path else original.read_bytes()
        path.unlink()  # The model above has it mapped.
        path.touch(0o600)
        path.write_bytes(content)
    for function in (basics.known_host, pool._only_pool):  # These have entries too.
        function.cache_clear()
    for _ in ("damaged", "mended"):
        assert_close(must_load(data, routines=routines), expected, 0, 0)


def samples(rng, folder):
    path = folder / rng.choice(["samples.npy", "samples.npz"])
    write = np.save if path.suffix == ".npy" else rng.choice([np.savez, np.savez_compressed])
    write(path, normal(rng.choice([1, 3]), 3, 1, 2))
    data = path.read_bytes()
    if rng.random() < 0.3:
        data = data.replace(b", 3, 1, 2), }" + b" " * 20, f", {rng.choice(WHOLES)}, 1, 2), }}".encode().ljust(33))
    path.write_bytes(damaged_bytes(rng, data))
    graph = stretto.read(classifier(("n", "c", "h", "w")))
    load_samples(graph, path, None)


def descriptor(rng, folder):
    parts = [
        "cpu",
        ":",
        "/",
        "@",
        "..",
        ",",
        "qint8",
        "chl",
        "fast",
        "naive",
        "gemm",
        "0",
        "1",
        "9" * 5000,
        "٣",
        *TEXTS,
    ]
    text = rng.choice(["cpu", "cpu/fast@", ""]) + "".join(rng.choices(parts, k=rng.randrange(5)))
    stretto.load(build([node("Neg", "x", "y")], {"x": (FLOAT, [2])}, {"y": (FLOAT, [2])}), routines=[text])


def equation(rng, folder):
    text = list(rng.choice(["ab,bc->ac", "...a,...a", "aa,ab->b", "ab,cd"]))
    for _ in range(rng.randrange(1, 3)):
        at = rng.randrange(len(text) + 1)
        text[at : at + rng.randrange(2)] = [
            rng.choice(["", "a", "c", "Z", ",", ".", "...", "->", " ", "é", "b" * 10**5])
        ]
    source = build([node("Einsum", "x x", "y", equation="".join(text))], {"x": (FLOAT, [2, 2])}, {"y": (FLOAT, None)})
    x = normal(2, 2)
    result = stretto.load(source).run({"x": x})["y"]
    np.testing.assert_allclose(result, np.einsum("".join(text), x, x), 1e-4, 1e-5)


KINDS = {function.__name__: function for function in (model, plan, entry, net, samples, descriptor, equation)}
FILES = ["model", "model", "plan", "model", "entry"]


def capped(work, seconds=SECONDS):
    """How ``work()`` ends in a process of its own: "worked", "refused: …", "out of memory", or else a fault."""
    return started(work, seconds)()


def started(work, seconds=SECONDS):
    """Returns a function that waits for the ending."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
            for kind, limit in ((resource.RLIMIT_AS, most), (resource.RLIMIT_CORE, 0)):
                resource.setrlimit(kind, (limit, limit))
            resource.setrlimit(resource.RLIMIT_CPU, (seconds + 2, seconds + 2))
            signal.signal(signal.SIGPROF, lambda *_: sys.exit("no end"))
            signal.setitimer(signal.ITIMER_PROF, seconds)
            warnings.simplefilter("ignore")
            sys.dont_write_bytecode = True  # Under a limit on the size of files, it would be left cut short.
            work()
            outcome = "worked"
        except stretto.StrettoError as error:
            outcome = f"refused: {error}"
        except MemoryError:
            outcome = "out of memory"
        except BaseException:
            outcome = traceback.format_exc(-4)
        os.write(writer, outcome[:4000].encode(errors="replace"))
        os._exit(0)
    os.close(writer)

    def wait():
        with os.fdopen(reader, errors="replace") as pipe:
            outcome = pipe.read()
        status = os.waitpid(child, 0)[1]
        return f"killed by {signal.strsignal(os.WTERMSIG(status))}" if os.WIFSIGNALED(status) else outcome

    return wait


def attempt(kind, seed):
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(filled_cache(), Path(name, "cache"))

        def work():
            os.environ["STRETTO_CACHE"] = str(Path(name, "cache"))
            KINDS[kind](random.Random(f"{kind} {seed}"), Path(name))

        return capped(work)


def main(count, first=0, *kinds):
    kinds, tally, faults = kinds or FILES, Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STRETTO_CACHE"] = folder
        for seed in range(int(first), int(first) + int(count)):
            outcome = attempt(kind := kinds[seed % len(kinds)], seed)
            if (ending := outcome.partition(":")[0]) not in ("worked", "refused", "out of memory"):
                ending, faults = "FAULT", faults + 1
                print(f"--- {kind} {seed}\n{outcome}", flush=True)
            tally[kind, ending] += 1
    print(*(f"{kind}: {number} {ending}" for (kind, ending), number in sorted(tally.items())), sep="\n")
    return faults


if __name__ == "__main__":
    sys.exit(min(main(*sys.argv[1:]), 1))
