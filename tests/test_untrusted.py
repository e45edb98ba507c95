"""Files that are damaged, or made to do harm. Each attempt runs under caps on memory and time."""

import os
import resource
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import corruption
import numpy as np
import onnx
import pytest
from corruption import capped
from onnx import helper, numpy_helper
from small_models import FLOAT, assert_right, build, classifier, node, normal, save
from test_control import parse

import stretto
from stretto import limits, plan_store
from stretto.codegen import llvm
from stretto.origin import Origin

FEED = {"image": normal(1, 3, 8, 8)}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def ending(source, **feed):
    return capped(lambda: stretto.load(source, threads=1).run(feed), seconds=10)


def test_seeded_corruptions():
    kinds = [*corruption.FILES, "net", "samples", "descriptor", "equation"]
    done = subprocess.run([sys.executable, corruption.__file__, "45", "0", *kinds], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def chain(
    count, step, start="v0 = Identity (x)", end="y = Identity (v{})", head="(float[n] x) => (float[?] y)", **weights
):
    steps = "\n".join(step.replace("OLD", f"v{i}").replace("NEW", f"v{i + 1}") for i in range(count))
    return parse(f"{head} {{ {start}\n{steps}\n{end.format(count)} }}", opset=20, **weights)


def nested(depth, wrap):
    text = "y0 = Neg (x)"
    for level in range(1, depth + 1):
        text = wrap.replace("BODY", text).replace("INNER", f"y{level - 1}").replace("#", str(level))
    return parse(f"(float[n] x, bool c, int64 m) => (float[?] y{depth}) {{ {text} }}")


IF = "y# = If (c) <then_branch = t () => (INNER) { BODY }, else_branch = e () => (z#) { z# = Abs (x) }>"
# Each takes three rounds to find what its states' shapes may be.
LOOP = """y#, b# = Loop (m, , x, x) <body = l (int64 i#, bool c#, p#, q#) => (d#, r#, s#) {
    d# = Identity (c#) BODY r# = Concat <axis = 0> (p#, INNER) s# = Identity (p#) }>"""


def functions(depth, calls, leaf="b = Neg (a)"):
    def function(name, body):
        return f'<domain: "f", opset_import: ["": 18, "f": 1]> {name} (a) => (b) {{ {body} }}'

    def calling(level):
        names = ["a", *(f"t{i}" for i in range(calls - 1)), "b"]
        return " ".join(f"{y} = f.F{level} ({x})" for x, y in pairwise(names))

    bodies = "\n".join([function("F0", leaf), *(function(f"F{level + 1}", calling(level)) for level in range(depth))])
    head = '<ir_version: 8, opset_import: ["": 18, "f": 1]>'
    return onnx.parser.parse_model(f"{head} g (float[2] x) => (float[2] y) {{ y = f.F{depth} (x) }}\n{bodies}")


def many_nodes():
    model = build([], {"x": (FLOAT, [1])}, {"x": (FLOAT, [1])})
    model.graph.MergeFromString(onnx.GraphProto(node=[node("Neg", "x", "y")]).SerializeToString() * 500_001)
    return model


def sparse_weight():
    model = parse("(float[1] x) => (float[?] y) { y = Add (x, w) }")
    parts = numpy_helper.from_array(normal(1), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 30]))
    return model


SQUARING = {"start": "s = Shape (x) v0 = Add (s, one)", "end": "y = ConstantOfShape (v{})", "one": [1]}
BEYOND_LIMITS = {
    "number of nodes is": many_nodes,
    "nodes, with functions inlined": lambda: functions(40, 2),
    "growth in bytes": lambda: functions(15, 2, f"b = Constant <value_floats = {[1.0] * 10000}> ()"),
    "depth of functions": lambda: functions(70, 1),
    "must not be recursive": lambda: functions(1, 1, "b = f.F1 (a)"),
    "graphs are nested": lambda: nested(limits.MOST_NESTING + 1, IF),
    "rank of the result": lambda: chain(40, "NEW = Unsqueeze (OLD, zero)", zero=[0]),
    "elements in the input 'x'": lambda: parse("(float[1000000, 1000000] x) => (y) { y = Neg (x) }"),
    "elements in the result": lambda: chain(50, "NEW = Concat <axis = 0> (OLD, OLD)"),
    "sparse tensor 'w'": sparse_weight,
    "window": lambda: parse("(float[1, 1, n] x) => (y) { y = MaxPool <kernel_shape = [1000000000]> (x) }"),
    "formula for a size": lambda: chain(40, "NEW = Mul (OLD, OLD)", **SQUARING),
    "length of the formula": lambda: chain(40, "aNEW = Div (OLD, two) NEW = Div (OLD, aNEW)", two=[2], **SQUARING),
}


@pytest.mark.parametrize("problem", BEYOND_LIMITS)
def test_a_model_beyond_a_limit_is_refused(problem):
    outcome = ending(BEYOND_LIMITS[problem]())
    assert outcome.startswith("refused") and problem in outcome and "Stretto's limit" in outcome


def test_a_file_beyond_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(limits.MOST_FILE_BYTES + 1)
    assert "size in bytes" in capped(lambda: stretto.read(path))


@pytest.mark.parametrize(
    "source",
    [
        lambda: chain(33, "aNEW = Neg (OLD) NEW = Concat <axis = 0> (OLD, aNEW)", "v0 = Neg (w)", w=normal(1)),
        lambda: chain(50, "NEW = StringConcat (OLD, OLD)", 'v0 = Constant <value_string = "a"> ()', head="() => (y)"),
        lambda: chain(
            60, "NEW = Mul (OLD, OLD)", "s = Shape (x) z = Mul (s, zero) v0 = Add (z, three)", zero=0, three=3
        ),
        lambda: nested(limits.MOST_NESTING, IF),
        lambda: nested(limits.MOST_NESTING, LOOP),
    ],
    ids=["doubling constants", "doubling strings", "squaring numbers", "branches", "loops"],
)
def test_what_would_grow_without_bound_is_left_to_the_run(source):
    assert capped(lambda: stretto.load(source(), threads=1), seconds=10) == "worked"


@pytest.mark.parametrize("size", [1 << 13, 1 << 15, 1 << 16])
def test_sizes_that_overflow_in_a_run_touch_no_memory(size):
    source = parse(
        """(float[n] x) => (float y) {
            n = Shape (x) s = Concat <axis = 0> (n, n, n, n) e = Expand (x, s) t = Softmax (e)
            y = ReduceSum <keepdims = 0> (t) }"""
    )
    outcome = ending(source, x=normal(size))
    assert outcome == "out of memory" or "Stretto's limit" in outcome


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("y = Add (x, i)", "input B is int64, and must be float32"),
        ("y = Sqrt (i)", "input X cannot be int64"),
        ("y = Softmax <axis = 1.5> (x)", "attribute 'axis' of a wrong type"),
        ('y = Neg <captures = ["x"]> (x)', "attribute 'captures'"),
        ('y = Gelu <approximate = "Tanh"> (x)', "must be one of none, tanh"),
        ("y = MaxPool <kernel_shape = [2], pads = [-1, 0]> (x)", "pads must not be negative"),
        ("y = CumSum (x, i)", "axis 7 is out of range"),
    ],
)
def test_an_invalid_node_is_named(line, problem):
    with pytest.raises(stretto.ModelError, match=problem):
        stretto.load(parse(f"(float[1, 2, 4] x) => (y) {{ {line} }}", opset=20, i=7))


def test_names_stay_out_of_generated_code_whatever_their_bytes(monkeypatch):
    texts, optimized = [], llvm._optimized
    monkeypatch.setattr(llvm, "_compiled", type(llvm._compiled)())
    monkeypatch.setattr(llvm, "_optimized", lambda text, *rest: texts.append(text) or optimized(text, *rest))
    name = 'MARK"\n}@x;#'
    nodes = [helper.make_node("Softmax", [name], [f"{name}y"], name)]
    data = build(nodes, {name: (FLOAT, [name, 3])}, {f"{name}y": (FLOAT, None)}).SerializeToString()
    model = stretto.load(data.replace(b";#", b";\xe9"))
    (result,) = model.run({name.replace("#", r"\xe9"): np.zeros((2, 3))}).values()
    np.testing.assert_allclose(result, 1 / 3, 1e-6)
    assert texts and not any("MARK" in text for text in texts)


def test_a_weight_file_must_be_an_ordinary_one_inside_the_folder(tmp_path):
    (inner := tmp_path / "model/inner").mkdir(parents=True)
    path, weights = save(classifier(), tmp_path / "model/net.onnx", "net.data"), tmp_path / "model/net.data"
    weights.rename(secret := tmp_path / "secret")
    os.mkfifo(weights)
    assert "not an ordinary file" in ending(path)
    weights.unlink()
    weights.symlink_to(weights)
    assert "circle" in ending(path) or "symbolic links" in ending(path)
    weights.unlink()
    path.symlink_to(path.rename(inner / "net.onnx"))  # Like a hub's cache, but the second link leads out.
    weights.symlink_to(inner / "link")
    (inner / "link").symlink_to(secret)
    assert "outside the model's folder" in ending(path)


def test_a_kill_while_saving_leaves_the_old_file_whole_and_private(tmp_path):
    path = save(classifier(seed=1), tmp_path / "net.onnx")
    path.chmod(0o600)
    old, model = path.read_bytes(), stretto.load(classifier())

    def killed_halfway():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2,) * 2)
        model.save(path)

    assert capped(killed_halfway).startswith("killed") and path.read_bytes() == old
    model.save(path)
    assert path.read_bytes() != old and not any(file.stat().st_mode & 0o077 for file in tmp_path.iterdir())


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    stretto.load(classifier(), threads=1)  # Forked processes then have little to compile.
    return tmp_path / "cache"


def loads_rightly(path, expected):
    np.testing.assert_array_equal(stretto.load(path, threads=1).run(FEED)["scores"], expected)


def test_a_full_cache_is_done_without(tmp_path, own_cache):
    path, expected = save(classifier(), tmp_path / "net.onnx"), stretto.load(classifier(), threads=1).run(FEED)
    before = {*own_cache.rglob("*")}

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        loads_rightly(path, expected["scores"])

    assert capped(work) == "worked"
    assert not [file for file in own_cache.rglob("*.entry") if file not in before]


def test_processes_may_write_and_trim_one_cache_at_once(tmp_path, own_cache, monkeypatch):
    monkeypatch.setattr(stretto.runtime.cache, "MOST_ENTRIES", 1)
    paths = [save(classifier(seed=seed), tmp_path / f"{seed}.onnx") for seed in range(2)]
    expected = [stretto.load(path, threads=1).run(FEED)["scores"] for path in paths]

    def work():
        for number in np.random.default_rng(os.getpid()).integers(2, size=5):
            loads_rightly(paths[number], expected[number])

    endings = [corruption.started(work) for _ in range(3)]
    assert [wait() for wait in endings] == ["worked"] * 3


def test_a_stored_plan_with_one_wrong_digit_is_not_used(tmp_path, own_cache):
    path, options = save(classifier(), tmp_path / "net.onnx"), stretto.Options(threads=1)
    stored = plan_store.store_plan(Origin(path).digest(), options, stretto.load(path, threads=1).plan)
    stored.write_text(stored.read_text().replace('"threads":1', '"threads":3'))
    with pytest.warns(stretto.PlanWarning, match="does not match its checksum"):
        assert_right(stretto.load(path, threads=1), classifier(), FEED)


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[1] / "docs/untrusted.md").read_text()
    assert not [name for name, limit in vars(limits).items() if name.isupper() and f"{limit:,}" not in page]
