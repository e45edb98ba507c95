"""Reading, running and converting MXNet's checkpoints."""

import random
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from mxnet_files import CODES, PUBLIC, needs_public_files, params, small_net
from small_models import assert_close, normal, onnxruntime_outputs

import stretto
from stretto.cli import main
from stretto.formats.nnvm.params import read_params
from stretto.passes import gradient

GRAPH, FEED = "net-symbol.json", {"data": normal(2, 3, 6, 7)}


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(GRAPH).write_text(small_net()[0])
    write("net-0000.params")


def write(name, seed=0):
    Path(name).write_bytes(params(small_net(seed)[1]))


def expected(x, seed=0):
    p = {name[4:]: array for name, array in small_net(seed)[1].items()}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    y = (np.einsum("nchwij,fcij->nhwf", windows, p["w"]) - p["mean"]) / np.sqrt(p["var"] + 0.001) + p["beta"]
    weights = np.exp(np.maximum(y, 0).mean((1, 2)) @ p["fc_w"].T + p["fc_b"])
    return {"prob_output": weights / weights.sum(1, keepdims=True)}


def command(line):
    with pytest.raises(SystemExit) as ending:
        main(line.split())
    return ending.value.code


@pytest.mark.parametrize("version", range(4))
def test_each_version_of_record_is_read(version):
    arrays = {f"arg:{name}é": (normal(2, 3) * 9).astype(name) for name in CODES}
    arrays |= {"scalar": np.array(2, np.float32)} if version == 3 else {}
    Path("x").write_bytes(params(arrays, version))
    assert_close(read_params("x"), arrays, 0, 0)


def test_every_truncation_is_refused():
    data = params({"a": normal(2), "b": normal(1, 2)})
    for size in range(len(data)):
        Path("x").write_bytes(data[:size])
        with pytest.raises(stretto.ModelError, match="truncated"):
            read_params("x")


@pytest.mark.parametrize(
    ("offset", "field", "number", "message"),
    [
        (0, "Q", 7, "not an MXNet .params file"),
        (16, "Q", 2**60, "array 2 of"),
        (28, "i", 1, "is sparse"),
        (32, "i", 2**30, "1073741824 axes"),
        (36, "q", 2**50, "ends within array 1 of 1"),
        (36, "q", -2, "damaged"),
        (52, "i", 99, "the type 99"),
        (64, "Q", 2, "but 2 names"),
    ],
)
def test_damaged_fields_are_named(offset, field, number, message):
    struct.pack_into(f"<{field}", data := bytearray(params({"a": normal(2)})), offset, number)
    Path("x").write_bytes(data)
    with pytest.raises(stretto.ModelError, match=message):
        read_params("x")


def test_random_damage_gives_only_our_errors():
    rng, refused = random.Random(0), 0
    for version in [*range(4)] * 100:
        data = bytearray(params({"a": normal(2), "b": normal(1, 2)}, version))
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        Path("x").write_bytes(data)
        try:
            read_params("x")
        except stretto.ModelError:
            refused += 1
    assert 100 < refused < 400


def test_a_checkpoint_runs_natively_at_any_size_and_asks_for_no_label():
    assert {node.domain for node in stretto.read(GRAPH).nodes} == {"mxnet"}
    model = stretto.load(GRAPH)
    assert [(x.name, x.shape) for x in model.inputs] == [("data", ("batch", 3, "height", "width"))]
    assert model.plan.steps[0].op.startswith("Conv+") and not any("naive" in x.routine for x in model.plan.steps)
    for x in (FEED["data"], normal(1, 3, 9, 4)):
        assert_close(model.run({"data": x}), expected(x))
    assert_close(stretto.load(stretto.read(GRAPH)).run(FEED), expected(FEED["data"]))


def test_the_cache_follows_the_parameters_and_imports_no_onnx():
    stretto.load(GRAPH)
    script = f"import stretto, sys; stretto.load({GRAPH!r}); sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    write("net-0000.params", seed=1)
    assert_close(stretto.load(GRAPH).run(FEED), expected(FEED["data"], seed=1))


def test_parameters_are_found_unless_there_are_several():
    def inputs(**keywords):
        return len(stretto.read(GRAPH, **keywords).inputs)

    write("other-0001.params")
    assert inputs() == 2
    write("net-0001.params")
    with pytest.raises(stretto.ModelError, match=r"several .* \(net-0000.params, net-0001.params\)"):
        inputs()
    assert inputs(params="net-0001.params") == 2
    for path in Path().glob("net-*.params"):
        path.unlink()
    assert inputs() == 2
    Path("other-symbol.json").touch()
    with pytest.warns(match="its weights are inputs"):
        assert inputs() == 9


def test_wrong_parameters_are_refused():
    arrays = small_net()[1]
    Path("few").write_bytes(params({"arg:w": arrays["arg:w"]}))
    Path("wide").write_bytes(params(arrays | {"arg:fc_w": normal(5, 9)}))
    for name, message in {"few": "lacks 'gamma' and 5 more", "wide": "'fc", "none": "cannot read .*none"}.items():
        with pytest.raises(stretto.ModelError, match=message):
            stretto.load(GRAPH, params=name)
    with pytest.raises(stretto.OptionError, match="params"):
        stretto.load("net.onnx", params="few")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", [str, stretto.read])
def test_a_tuned_checkpoint_is_saved_as_onnx_with_its_plan(source):
    stretto.tune(source(GRAPH), FEED, time_budget=0.1).save("tuned.onnx")
    model = stretto.load("tuned.onnx")
    assert model.plan.fingerprint
    assert_close(model.run(FEED), expected(FEED["data"]))
    assert_close(onnxruntime_outputs(onnx.load("tuned.onnx"), FEED), expected(FEED["data"]))


@pytest.mark.parametrize(("shapes", "sizes"), [("", [0, 3, 0, 0]), ("--shapes 2x3x6x7", [2, 3, 6, 7])])
def test_convert_writes_valid_onnx(shapes, sizes):
    write("net-0001.params", seed=1)
    assert command(f"convert {GRAPH} --params net-0001.params -o net.onnx {shapes}") == 0
    onnx.checker.check_model(model := onnx.load("net.onnx"), full_check=True)
    assert [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim] == sizes
    assert_close(onnxruntime_outputs(model, FEED), expected(FEED["data"], seed=1))


def test_commands_take_the_parameters():
    write("net-0001.params")
    np.save("x.npy", FEED["data"])
    assert command(f"inspect {GRAPH}") == 1
    for line in (
        "run {} x.npy -o y.npy",
        "inspect {} --layers",
        "routines {}",
        "bench {} --samples x.npy --seconds .01",
    ):
        assert command(line.format(f"{GRAPH} --params net-0001.params")) == 0
    assert_close({"prob_output": np.load("y.npy")}, expected(FEED["data"]))


@needs_public_files
def test_legacy_arrays():
    np.testing.assert_array_equal(read_params(PUBLIC / "legacy_ndarray.v0"), [np.arange(128)] * 6)


@needs_public_files
@pytest.mark.parametrize("name", ["det1", "det2", "det3", "lffd-plate-small"])
def test_public_checkpoints_give_what_mxnet_does(name):
    def assert_matches(result, key):
        assert result.shape == wanted[key].shape and abs(result - wanted[key]).max() <= 1e-4 * abs(wanted[key]).max()

    path, wanted = PUBLIC / f"{name}-symbol.json", np.load(PUBLIC / f"{name}-expected.npz")
    outputs = stretto.load(path).run({"data": wanted["data"]})
    for index, output in enumerate(outputs.values()):
        assert_matches(output, f"output_{index}")
    if "data_gradient" in wanted:
        last = [*outputs][-1]
        (result,) = (
            stretto.load(gradient(stretto.read(path), [last], ["data"], [last])).run({"data": wanted["data"]}).values()
        )
        assert_matches(result, "data_gradient")
