"""``debug``, ``debug_to_file`` and ``compare``."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper
from small_models import FLOAT, assert_close, build, chain, classifier, node, normal, onnxruntime_outputs, save
from test_control import BRANCHES

import stretto
from stretto.routines.cpu.matrices import Matrices

FEED = {"image": normal(1, 3, 8, 8)}


def every_value(source, feed):
    exposed = onnx.ModelProto.FromString(source.SerializeToString())
    names = [name for layer in source.graph.node for name in layer.output]
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return onnxruntime_outputs(exposed, feed)


def saved_values(folder):
    index = json.loads((folder / "index.json").read_text())
    return index, {entry["value"]: np.load(folder / entry["file"]) for entry in index}


@pytest.mark.parametrize("make", [stretto.load, lambda *a, **k: stretto.tune(*a, time_budget=0, **k)])
def test_every_layer_of_the_source_gets_a_record(make, tmp_path, capsys):
    path, expected = save(classifier(), tmp_path / "net.onnx"), every_value(classifier(), FEED)
    plain, model = stretto.load(path), make(path, debug=True)
    np.testing.assert_equal(model.run(FEED), plain.run(FEED))
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(entry["name"], entry["slot"], entry["nans"]) for entry in printed] == [(name, 0, 0) for name in expected]
    for record, entry, array in zip(model.debug_records, printed, expected.values()):
        assert record.shape == tuple(entry["shape"]) == array.shape
        assert (
            (record.min, record.max) == (entry["min"], entry["max"]) == pytest.approx((array.min(), array.max()), 1e-4)
        )
    assert [record.name for record in model.debug_records if record.fused][:1] == ["conv"]
    assert plain.debug_records == []


def test_slots_nans_and_infinities(capsys):
    nodes = [helper.make_node("Split", ["x"], ["a", "b"]), helper.make_node("Log", ["b"], ["y"], "log")]
    model = stretto.load(build(nodes, {"x": (FLOAT, ["n"])}, {"y": (FLOAT, [None])}), debug=True)
    model.run({"x": np.array([np.nan] * 3 + [-1, 0, 1], np.float32)})
    found = [json.loads(line, parse_constant=pytest.fail) for line in capsys.readouterr().out.splitlines()]
    assert [[entry[key] for key in ("name", "slot", "min", "max", "nans")] for entry in found] == [
        ["Split", 0, None, None, 3],
        ["Split", 1, -1, 1, 0],
        ["log", 0, "-inf", 0, 1],
    ]
    model.run({"x": np.zeros(0, np.float32)})
    assert [record.shape for record in model.debug_records] == [(0,)] * 3


def test_any_layer_name_stays_text_inside_the_folder(tmp_path, capsys):
    names = ["<script>alert(1)</script>", "../../up", "/etc/x", "a'b\"c\n", "same", "same", "SAME", "层" * 999, ".."]
    source, feed, folder = chain(len(names)), {"v0": normal(4, 20)}, tmp_path / "a" / "b"
    for layer, name in zip(source.graph.node, names):
        layer.name = name
    stretto.load(source, debug_to_file=folder).run(feed)
    index, values = saved_values(folder)
    assert [entry["name"] for entry in index] == names and capsys.readouterr().out == ""
    assert_close(values, every_value(chain(len(names)), feed))
    written = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {folder / name for name in ("index.json", *(entry["file"] for entry in index))}
    assert len({path.name.lower() for path in written}) == len(names) + 1


def test_files_hold_what_the_plan_really_stored(tmp_path):
    model = stretto.load(chain(3), reduce_fp32_to_bf16=True, debug_to_file=tmp_path)
    y = model.run({"v0": normal(4, 20)})["v3"]
    _, values = saved_values(tmp_path)
    assert values["v1"].dtype == np.float32 and not (values["v1"].view(np.uint32) & 0xFFFF).any()
    np.testing.assert_array_equal(values["v3"], y)


def test_overlapping_calls_leave_the_files_of_one_run(tmp_path):
    model = stretto.load(BRANCHES, debug_to_file=tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.run, [{"x": normal(n, 16), "c": np.array(False)} for n in range(1, 13)]))
    index, values = saved_values(tmp_path)
    assert (
        {tuple(entry["shape"]) for entry in index} == {array.shape for array in values.values()} == {values["y"].shape}
    )
    np.testing.assert_array_equal(values["y"], -values["z"])


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(stretto.StrettoError, match="cannot make the debug folder"):
        stretto.load(chain(1), debug_to_file=tmp_path / "file")


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """The weights of the layer v3 are packed wrongly. Nothing that is compiled so may stay in the shared cache."""

    def plant(factor):
        monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
        right = Matrices.weights
        monkeypatch.setattr(Matrices, "weights", lambda self: right(self) * (factor if self.layer.name == "v3" else 1))

    return plant


def test_compare_blames_only_the_layer_with_the_fault(planted):
    sound = stretto.compare(chain(5))
    assert [check.layer for check in sound.layers] == ["v1", "v2", "v3", "v4", "v5"]
    assert sound.first_departure is None and sound.errors["v5"] < 1e-5
    planted(1.002)
    faulty = stretto.compare(chain(5))
    assert [check.layer for check in faulty.layers if check.departs] == [faulty.first_departure.layer] == ["v3"]
    assert faulty.layers[-1].total_error == faulty.errors["v5"] > 1e-4


def test_compare_tells_the_rounding_of_a_tolerance_from_a_fault(planted):
    samples = [{"v0": normal(4, 20, seed=seed)} for seed in range(4)]
    plan = stretto.tune(chain(5), samples, tolerance=0.3, routines=["cpu:qint8"], time_budget=0, threads=1).plan
    options = stretto.Options(threads=1, routines=["cpu:qint8"])
    sound = stretto.compare(chain(5), samples, plan=plan, options=options)
    assert sound.first_departure is None and [check.error > 1e-3 for check in sound.layers[:2]] == [True, False]
    planted(1.3)
    assert stretto.compare(chain(5), samples, plan=plan, options=options).first_departure.layer == "v3"


@pytest.mark.parametrize("keywords", [{"tolerance": 0.1}, {"time_budget": 1}, {"debug": True}, {"plan": "tuned.onnx"}])
def test_compare_refuses_what_it_would_ignore(keywords):
    with pytest.raises(stretto.OptionError, match=next(iter(keywords))):
        stretto.compare(chain(1), **keywords)


def test_compare_allows_for_narrow_steps_in_a_body():
    comparison = stretto.compare(BRANCHES, {"x": normal(2, 16), "c": np.array(True)}, reduce_fp32_to_bf16=True)
    assert comparison.layers[1].error > 1e-4 and comparison.first_departure is None


def test_compare_allows_for_terms_that_cancel():
    nodes = [node("MatMul", "x w", "a"), node("Sub", "a near", "y")]
    x, w = normal(4, 200), normal(200, 20)
    source = build(nodes, {"x": (FLOAT, [4, 200])}, {"y": (FLOAT, [4, 20])}, w=w, near=x @ w + np.float32(1e-4))
    (check,) = stretto.compare(source, {"x": x}).layers
    assert 1e-3 < check.error < check.allowed
