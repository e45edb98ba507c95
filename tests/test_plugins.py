"""Users' own routines and operators."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import FLOAT, assert_right, build, node, normal, save

import stretto
from stretto import language, ops, plugins
from stretto.tuning import contender, profiler

ROOT = Path(__file__).parents[1]
FEED = {"x": normal(2, 40)}
HARDMAX = build([node("Hardmax", "x", "y")], {"x": (FLOAT, ["n", 40])}, {"y": (FLOAT, ["n", 40])})
pytestmark = pytest.mark.filterwarnings("error::stretto.PlanWarning")


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(contender, "TURNS", 2)
    known = {*ops.registry.OPERATORS}
    yield
    for key in ops.registry.OPERATORS.keys() - known:
        del ops.registry.OPERATORS[key]


class Hardmax(stretto.Routine):
    """Its timer says that it takes a nanosecond with two bands, so it wins whatever the machine does."""

    name, ops = "mine", ("Hardmax",)

    def params_recipe(self):
        return {"bands": [1, 2, 3]}

    def compile(self, forward):
        microseconds = 1e-3 if self.params["bands"] == 2 else 1.0
        forward.add("hardmax", self.run, timer=lambda: (0, microseconds))

    def run(self, task, context):
        x = context[self.layer.input(0)]
        context[self.layer.output] = np.eye(40)[x.argmax(-1)]


def variant(**members):
    return stretto.register(type("Variant", (Hardmax,), members))


def routine_of(model):
    return model.plan.steps[0].routine.rpartition("/")[2]


def test_a_routine_is_profiled_over_its_recipe_and_chosen_on_merit():
    stretto.register(Hardmax)
    model = stretto.tune(HARDMAX, samples=FEED, threads=1)
    (step,) = model.plan.steps
    assert (routine_of(model), step.params) == ("mine", {"bands": 2})
    assert {candidate.params["bands"] for candidate in step.candidates} == {1, 2, 3}
    assert_right(model, HARDMAX, {"x": normal(5, 40)})
    stretto.unregister(Hardmax)
    variant(compile=lambda self, forward: forward.add("slow", self.run, timer=lambda: (0, 1e6)))
    assert routine_of(stretto.tune(HARDMAX, samples=FEED, threads=1)) == "naive"


def test_an_unchecked_routine_is_used_only_if_it_is_named():
    variant(run=lambda self, task, context: context[self.layer.output].fill(7), estimate=lambda self: 0.0)
    assert_right(stretto.load(HARDMAX), HARDMAX, FEED)
    assert_right(stretto.load(HARDMAX, routines=["cpu/fast"]), HARDMAX, FEED)
    assert (stretto.load(HARDMAX, routines=["cpu/mine"]).run(FEED)["y"] == 7).all()


def recording(calls, failing=None):
    def method(name, then):
        def recorded(self, *args):
            vars(self).setdefault("calls", []).append(name)
            calls[id(self.calls)] = self.calls
            return 1 / 0 if name == failing else then(self, *args)

        return recorded

    names = ("__init__", "params_recipe", "init", "compile", "run", "reset", "cleanup")
    return variant(**{name: method(name, getattr(Hardmax, name)) for name in names})


def test_the_life_cycle_is_in_order():
    recording(calls := {})
    model = stretto.load(HARDMAX, routines=["cpu/mine"])
    model.run(FEED), model.reset(), model.run(FEED)
    *others, compiled = calls.values()
    assert compiled == ["__init__", "params_recipe", "init", "compile", "run", "reset", "run"]
    assert {*map(tuple, others)} == {("__init__", "params_recipe"), ("__init__", "params_recipe", "init", "cleanup")}
    del model
    gc.collect()
    assert compiled[-2:] == ["run", "cleanup"]


@pytest.mark.parametrize("failing", ["__init__", "params_recipe", "init", "compile", "run"])
def test_a_routine_that_fails_is_cleaned_up_and_dropped(failing):
    recording(calls := {}, failing)
    with pytest.warns(stretto.PlanWarning, match=r"'mine' is dropped for layer 'y'.*ZeroDivisionError in recorded"):
        model = stretto.tune(HARDMAX, samples=FEED, threads=1)
    gc.collect()
    assert_right(model, HARDMAX, FEED)
    last = [*calls.values()][-1]
    assert last[last.index(failing) + 1 :] == ([] if failing in ("__init__", "params_recipe") else ["cleanup"])
    assert all(each.count("init") == each.count("cleanup") for each in calls.values())


def only_the_first_rows(self, task, context):
    x = context[self.layer.input(0)][:2]
    context[self.layer.output][:2] = np.eye(40)[x.argmax(-1)]


def spoiling_its_input(self, task, context):
    Hardmax.run(self, task, context)
    context[self.layer.input(0)][0, 0] = 0


def overrunning(self, forward):
    Hardmax.compile(self, forward)
    with forward.kernel("overrun") as kernel:
        y = kernel.write(self.layer.output)
        y.at(y.shape[0])[0] = 0.0


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"run": lambda self, task, context: context[self.layer.output].fill(0)}, r"differs from the ref.*, by 1\.0e"),
        ({"run": only_the_first_rows}, "elements that it does not write, n=3"),
        ({"run": spoiling_its_input}, "changes an input"),
        ({"compile": overrunning}, "writes outside its tensors"),
        ({"params_recipe": lambda self: {"bands": []}}, "has a wrong recipe"),
        ({"name": "gemm"}, "Stretto uses that name"),
    ],
)
def test_a_wrong_routine_is_dropped_with_its_reason(members, reason):
    variant(**members)
    with pytest.warns(stretto.PlanWarning, match=reason):
        model = stretto.tune(HARDMAX, samples=FEED, threads=1)
    assert routine_of(model) == "naive" and not model.plan.plugins


def test_only_the_wrong_parameters_are_dropped_and_every_tuning_says_so():
    variant(run=lambda self, *call: self.params["bands"] == 3 or Hardmax.run(self, *call))
    for _ in range(2):
        with pytest.warns(stretto.PlanWarning, match="with bands=3: it differs"):
            (step,) = stretto.tune(HARDMAX, samples=FEED, threads=1).plan.steps
        assert {candidate.params["bands"] for candidate in step.candidates} == {1, 2}


def test_a_routine_that_is_right_only_alone_is_dropped():
    def init(self, params):
        self.overwrites = self.layer.reads

    def run(self, task, context):
        context[self.layer.output].fill(0)
        Hardmax.run(self, task, context)

    nodes = [node("Neg", "x", "a"), node("Hardmax", "a", "b"), node("Softmax", "b", "y")]
    source = build(nodes, {"x": (FLOAT, [2, 40])}, {"y": (FLOAT, [2, 40])})
    variant(init=init, run=run)
    with pytest.warns(stretto.PlanWarning, match="'mine' is dropped .* passes only without plug-ins"):
        assert_right(stretto.tune(source, samples=FEED, threads=1), source, FEED)


def test_the_epilogue_follows_a_routine_and_its_rivals_are_still_timed():
    @stretto.register
    class Dot(stretto.Routine):
        name, ops = "dot", ("Linear",)

        def compile(self, forward):
            x, w, y = self.layer.input(0), self.layer.input(1), self.layer.output
            forward.add("dot", lambda _, context: np.dot(context[x], context[w], context[y]), timer=lambda: (0, 1e-3))

    nodes = [node("MatMul", "x w", "a"), node("Add", "a x", "b"), node("Relu", "b", "y")]
    source = build(nodes, {"x": (FLOAT, [2, 40])}, {"y": (FLOAT, [2, 40])}, w=normal(40, 40))
    assert_right(stretto.load(source, routines=["cpu/dot"]), source, FEED)
    (step,) = stretto.tune(source, samples=FEED, threads=1).plan.steps
    assert {"dot", "gemm"} <= {candidate.routine.rpartition("/")[2] for candidate in step.candidates}


def test_a_tuned_file_names_the_plugin_that_is_missing_or_has_changed(tmp_path):
    stretto.register(Hardmax)
    stretto.tune(HARDMAX, samples=FEED, threads=1).save(path := tmp_path / "tuned.onnx")
    stretto.unregister(Hardmax)
    for _ in range(2):
        with pytest.warns(stretto.PlanWarning, match="needs the routine 'mine' of the plug-in test_plugins"):
            assert_right(stretto.load(path, threads=1), HARDMAX, FEED)
    wrong = variant(run=lambda *_: None)
    with pytest.warns(stretto.PlanWarning, match="test_plugins has changed"):
        assert_right(stretto.load(path, threads=1), HARDMAX, FEED)
    stretto.unregister(wrong)
    stretto.register(Hardmax)
    assert routine_of(stretto.load(path, threads=1)) == "mine"


def filling(number):
    class Fill(stretto.Routine):
        name, ops = "fill", ("Hardmax",)

        def compile(self, forward):
            with forward.kernel("fill", self.layer.output.dims[0]) as kernel:
                for start, count in language.vectors(40):
                    kernel.write(self.layer.output).at(kernel.task, start).store(
                        language.constant(number, lanes=self.cpu.lanes), count
                    )

    return stretto.register(Fill)


@pytest.mark.parametrize("last", ["Neg", "Det"], ids=["native", "with NumPy"])
def test_the_cache_of_programs_tells_versions_apart(tmp_path, last):
    nodes = [node("Hardmax", "x", "y"), node(last, "z", "w")]
    source = build(nodes, {"x": (FLOAT, [2, 40]), "z": (FLOAT, [2, 2])}, {"y": (FLOAT, None), "w": (FLOAT, None)})
    path = save(source, tmp_path / "net.onnx")
    for number in (1.0, 2.0):
        filling(number)
        assert (stretto.load(path, routines=["cpu/fill"]).run(FEED | {"z": normal(2, 2)})["y"] == number).all()


def test_the_cache_of_timings_tells_versions_apart(monkeypatch):
    races, race = [], profiler.race
    monkeypatch.setattr(profiler, "race", lambda *args, **more: races.append(args) or race(*args, **more))

    def is_timed():
        races.clear()
        stretto.Profiler(stretto.read(HARDMAX), stretto.Options(threads=1), FEED).profile()
        return bool(races)

    for _ in range(2):

        @stretto.register
        class Version(Hardmax):
            pass

        assert is_timed() and not is_timed()


C_STAGE = """
#include <stdint.h>
struct arguments { const float *x; float *y; int64_t width; const float *offsets; };
int scale_row(const float *factor, int task, const struct arguments *a) {
    for (int64_t i = 0; i < a->width; i++)
        a->y[task * a->width + i] = *factor * a->x[task * a->width + i] + a->offsets[i];
    return a->x[0] == 13 ? -1 : 0;
}"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_function_is_a_stage_whose_address_is_never_cached(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "stage.so", "-"]
    subprocess.run(command, input=C_STAGE, text=True, check=True)
    function, factors, offsets = ctypes.CDLL(tmp_path / "stage.so").scale_row, [2.0, 3.0], normal(40)

    def compile(self, forward):
        x, factor = self.layer.input(0), ctypes.pointer(ctypes.c_float(factors.pop()))
        arguments = [x, self.layer.output, x.dims[1], offsets]
        forward.add("scale", function, x.dims[0], failure="unlucky", obj=factor, arguments=arguments)

    variant(compile=compile)
    path, x = save(HARDMAX, tmp_path / "net.onnx"), normal(9, 40)
    for factor in (3, 2):
        model = stretto.load(path, routines=["cpu/mine"], threads=2)
        gc.collect()
        np.testing.assert_allclose(model.run({"x": x})["y"], factor * x + offsets, 1e-5, 1e-6)
    with pytest.raises(stretto.InputError, match="unlucky"):
        model.run({"x": np.full((1, 40), 13)})
    factors.append(1.0)
    with pytest.raises(stretto.PlanError, match=r"\(mine\) needs this process"):
        stretto.export(path, tmp_path / "out", shapes={"x": (1, 40)}, routines=["cpu/mine"])


class Split(stretto.Operator):
    """It has the name of a standard operator, but gives the first columns and the indices of the positive numbers."""

    domain, name = "com.example", "Split"

    def shapes(self, x):
        return [(x[0], self.attrs["count"]), (None,)]

    def dtypes(self, x):
        return [x, np.int64]

    def compute(self, x):
        return [x[:, : self.attrs["count"]], np.flatnonzero(x > 0)]


def test_a_custom_operator_runs_and_is_named_when_it_is_missing(tmp_path):
    split = onnx.helper.make_node("Split", ["x"], ["a", "places"], domain="com.example", count=3)
    outputs = {"y": (FLOAT, None), "places": (onnx.TensorProto.INT64, None)}
    source = build([split, node("Neg", "a", "y")], {"x": (FLOAT, ["n", 40])}, outputs)
    source.opset_import.add(domain="com.example", version=1)
    stretto.register(Split)
    stretto.tune(source, samples=FEED, threads=1).save(path := tmp_path / "tuned.onnx")
    results = stretto.load(path, threads=1).run(FEED)
    np.testing.assert_array_equal(results["y"], -FEED["x"][:, :3])
    np.testing.assert_array_equal(results["places"], np.flatnonzero(FEED["x"] > 0))
    stretto.unregister(Split)
    with pytest.raises(stretto.ModelError, match=r"'com\.example\.Split' of the plug-in test_plugins"):
        stretto.load(path, threads=1)


@pytest.mark.parametrize(
    ("cls", "problem"),
    [
        (int, "neither"),
        (type("Nameless", (Hardmax,), {"name": "a/b"}), "needs a name"),
        (type("Idle", (Hardmax,), {"ops": "Conv"}), "needs ops"),
        (type("Standard", (Split,), {"domain": ""}), "needs a domain"),
        (type("Twin", (Hardmax,), {}), "has that name"),
    ],
)
def test_what_cannot_be_a_plugin_is_refused(cls, problem):
    stretto.register(Hardmax)
    with pytest.raises(stretto.OptionError, match=problem):
        stretto.register(cls)


def test_the_example_package_wins_its_layer_and_survives_saving(tmp_path):
    pytest.importorskip("hatchling")
    site, shape = tmp_path / "site", [1, 24, 40, 40]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, ROOT / "examples/plugin"]
    subprocess.run(install, check=True)
    source = build([node("LRN", "x", "y", size=5, alpha=0.5)], {"x": (FLOAT, shape)}, {"y": (FLOAT, shape)})
    save(source, tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", x := normal(*shape))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}

    def python(code):
        command = [sys.executable, "-c", f"import sys, numpy, stretto\n{code}"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)

    load = """
model = stretto.load("tuned.onnx", threads=1)
numpy.save("y.npy", model.run({"x": numpy.load("x.npy")})["y"])
print(model.plan.steps[0].routine.rpartition("/")[2], bool({"onnx", "ml_dtypes"} & {*sys.modules}))"""
    first = python(f'stretto.tune("net.onnx", threads=1).save("tuned.onnx"){load}')
    assert (first.stdout, first.stderr, python(load).stdout) == ("lrn True\n", "", "lrn False\n")
    with warnings.catch_warnings(record=True, action="always") as seen:
        expected = stretto.load(tmp_path / "tuned.onnx", threads=1).run({"x": x})["y"]
    assert "'lrn' of the plug-in stretto_lrn, which is not installed" in str(seen[0].message)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, 1e-5, 1e-6)


def test_a_broken_entry_point_is_reported_and_a_plain_load_looks_for_none(tmp_path, monkeypatch):
    (folder := tmp_path / "broken-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[stretto.plugins]\nbroken = absent_module\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.discover.cache_clear()
    try:
        path = save(HARDMAX, tmp_path / "net.onnx")
        stretto.load(path), stretto.load(path)
        assert not plugins.discover.cache_info().misses
        with pytest.warns(stretto.PlanWarning, match="absent_module failed to load: ModuleNotFoundError"):
            stretto.tune(path, samples=FEED, threads=1)
    finally:
        plugins.discover.cache_clear()
