"""Models from the Hugging Face Hub, with mapped weights, and from PyTorch."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import assert_right, classifier, normal, save

import stretto
import stretto.onnxruntime as ort
from stretto.cli import main
from stretto.formats import onnx_source

FEED = {"image": normal(1, 3, 8, 8)}
ADDRESS = "hf://owner/repo/onnx/net.onnx"
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository behind a client that links files as the Hub's cache does. Gives the list of requests."""
    remote, cache, requests = tmp_path / "remote", tmp_path / "cache", []
    (remote / "onnx").mkdir(parents=True)
    save(classifier(), remote / "onnx/net.onnx", "net.data")

    def download(repository, name, revision):
        requests.append((repository, name, revision))
        flat = name.replace("/", "-")
        shared, blob, path = cache / flat / ("c0" * 32), cache / "blobs" / flat, cache / "snapshots" / COMMIT / name
        if not path.exists():
            for file in (shared, blob, path):
                file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / name, shared)
            blob.symlink_to(shared)
            path.symlink_to(blob)
        return str(path)

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    return requests


@pytest.mark.parametrize("revision", [None, "v1.0", "refs/pr/7", "a/branch"])
def test_weight_files_come_from_the_same_commit(hub, revision):
    spelled = f"repo@{revision}".replace("a/", "a%2F") if revision else "repo"
    stretto.read(ADDRESS.replace("repo", spelled))
    assert hub == [("owner/repo", "onnx/net.onnx", revision), ("owner/repo", "onnx/net.data", COMMIT)]


def test_an_address_serves_wherever_a_path_does(hub, capfd):
    for model in (
        stretto.load(ADDRESS),
        stretto.tune(ADDRESS, time_budget=0),
        ort.InferenceSession(ADDRESS).stretto_model,
    ):
        assert_right(model, classifier(), FEED)
    for words in (["inspect"], ["routines"], ["bench", "--seconds", "0.01"]):
        with pytest.raises(SystemExit) as ending:
            main([*words, ADDRESS])
        assert ending.value.code == 0, capfd.readouterr()


def test_bad_addresses(hub, monkeypatch):
    for address, cause in [("hf://owner/net.onnx", "is not of the form"), (f"{ADDRESS}x", "cannot download onnx/net")]:
        with pytest.raises(stretto.ModelError, match=cause):
            stretto.load(address)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(stretto.ModelError, match="pip install huggingface_hub"):
        stretto.load(ADDRESS)


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    path = save(classifier(), tmp_path / "net.onnx", "net.data")
    (inner := tmp_path / "inner").mkdir()
    (inner / "net.data").symlink_to(tmp_path / "net.data")
    with pytest.raises(stretto.ModelError, match="outside the model's folder"):
        stretto.read(path.rename(inner / "net.onnx"))


@pytest.mark.parametrize("shift", [0, 1])
def test_large_weight_files_are_mapped_unless_misaligned(tmp_path, monkeypatch, shift):
    monkeypatch.setattr(onnx_source, "_SMALLEST_MAPPED", 1)
    path, data = save(classifier(), tmp_path / "net.onnx", "net.data"), tmp_path / "net.data"
    model = onnx.load(path, load_external_data=False)
    for link in (link for tensor in model.graph.initializer for link in tensor.external_data if link.key == "offset"):
        link.value = str(int(link.value) + shift)
    path.write_bytes(model.SerializeToString())
    data.write_bytes(bytes(shift) + data.read_bytes())
    graph = stretto.read(path)
    assert_right(stretto.load(graph), classifier(), FEED)
    with data.open("r+b") as file:
        file.write(bytes(data.stat().st_size))
    assert graph.attrs["source"].weights["w"].any() == bool(shift)


def torch_case(kind, torch):
    """A module, a maker of inputs for a batch and a length, and their open axes."""
    nn = torch.nn

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    if kind == "cnn":
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
        module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 5))
        return module, lambda b, n: torch.randn(b, 3, n, n + 2), {0: "batch", 2: "height", 3: "width"}
    if kind == "encoder":
        module = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)
    else:
        module = Recurrent(16, 32, 2, batch_first=True, bidirectional=True)
    return module, lambda b, n: torch.randn(b, n, 16), {0: "batch", 1: "length"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["cnn", "encoder", "lstm"])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_pytorch_recipes(exporter, kind, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    (recipes,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/sources.md").read_text(), re.S)
    exec(recipes, names := {})
    torch.manual_seed(0)
    module, make, axes = torch_case(kind, torch)
    names[f"export_with_{exporter}"](module.eval(), {"x": make(2, 12)}, {"x": axes}, tmp_path / "net.onnx")
    model = stretto.load(tmp_path / "net.onnx")
    assert {axis: model.inputs[0].shape[axis] for axis in axes} == axes
    for x in (make(1, 12), make(3, 21)):
        if (exporter, kind, x.shape[1]) == ("torchscript", "encoder", 21):  # The fault that the page warns of.
            with pytest.raises(stretto.InputError):
                model.run({"x": x.numpy()})
        else:
            np.testing.assert_allclose(*model.run({"x": x.numpy()}).values(), module(x).detach(), 1e-4, 1e-5)
