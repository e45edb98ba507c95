"""Recording an application's models, tuning them, and finding the plans again."""

import shutil
import sys

import numpy as np
import pytest
from small_models import assert_right, classifier, normal, save

import stretto
import stretto.onnxruntime as ort
from stretto import plan_store, recording
from stretto.cli import main
from stretto.formats.samples import load_samples
from stretto.runtime import cache

SHAPE = ("n", 3, "h", "w")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Sessions are recorded there, and plans are stored apart from those of other tests."""
    monkeypatch.setattr(plan_store, "folder", lambda: tmp_path / "plans")
    monkeypatch.setattr(ort.session, "record_folder", None)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    real = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "onnxruntime"}
    with pytest.warns(UserWarning, match="already imported"):
        ort.install(record=tmp_path / "record")
    sys.modules.update(real)
    return tmp_path / "record"


@pytest.fixture
def command(capfd):
    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main([*map(str, words)])
        return ending.value.code, "".join(capfd.readouterr())

    return run


def use(source, sides=(8, 20), **fixed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for name, size in fixed.items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(source, options)
    for side in sides:
        session.run(None, {"image": normal(1, 3, side, side + 1)})
    return session.stretto_model


def test_plans_are_found_by_content_and_outlive_the_cache(folder, tmp_path, command, monkeypatch):
    path = save(classifier(SHAPE), tmp_path / "net.onnx")
    assert not use(path).plan.fingerprint
    assert command("tune", folder, "--time-budget", 1)[0] == 0
    monkeypatch.setattr(cache, "_code_digest", lambda: "a later release")
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "empty"))
    moved = shutil.move(path, tmp_path / "moved.onnx")
    for model in (use(moved), use(moved.read_bytes()), stretto.load(moved, threads=1)):
        assert model.plan.threads == 1 and model.plan.time
        assert_right(model, classifier(SHAPE), {"image": normal(2, 3, 5, 7)})
    assert stretto.load(moved, threads=2).plan.fingerprint
    assert "tuned for" in command("inspect", moved)[1] and "Time after" in command("routines", moved)[1]
    assert not stretto.load(classifier(SHAPE, seed=1).SerializeToString()).plan.fingerprint


def test_bytes_weight_files_and_overrides_are_recorded(folder, tmp_path, command):
    split = save(classifier(SHAPE, seed=1), tmp_path / "split.onnx", "weights.bin")
    uses = [lambda: use(classifier(SHAPE).SerializeToString()), lambda: use(split), lambda: use(split, n=1)]
    for again in uses:
        again()
    (tmp_path / "weights.bin").rename(tmp_path / "hidden")
    status, text = command("tune", folder, "--time-budget", 0)
    assert (status, text.count("Stored the plan")) == (0, 3)
    (tmp_path / "hidden").rename(tmp_path / "weights.bin")
    assert len({again().plan.fingerprint for again in uses} - {""}) == 3


def test_an_application_loses_precision_only_on_request(folder, command):
    source = classifier(SHAPE).SerializeToString()
    use(source, (8, 9, 20, 21))
    words = "tune", folder, "--time-budget", 0, "--tolerance", 0.05
    status, text = command(*words)
    assert status == 0 and "only reports" in text and not use(source).plan.fingerprint
    status, text = command(*words, "--store")
    assert status == 0 and "Every later load" in text and use(source).plan.tolerance == 0.05


def test_feeds_are_varied_and_bounded(folder, monkeypatch):
    monkeypatch.setattr(recording, "LARGEST_FEED", 1 << 14)
    for _ in range(2):
        use(classifier(SHAPE).SerializeToString(), [*range(8, 60), *range(8, 60)])
    [recorded] = recording.recordings(folder)
    assert sum(file.stat().st_size for file in recorded.feeds.iterdir()) < 6 << 14
    feeds = load_samples(stretto.read(recorded.model), recorded.feeds, None)
    sides = sorted(feed["image"].shape[2] for feed in feeds)
    assert len(set(sides)) == 8 and sides[0] == 8 and 24 < sides[-1] < 37
    for feed in feeds:
        np.testing.assert_array_equal(feed["image"], normal(*feed["image"].shape))


def test_a_failure_to_record_only_warns(folder):
    session = ort.InferenceSession(classifier().SerializeToString())
    shutil.rmtree(folder)
    folder.write_text("not a folder")
    for act in (lambda: session.run(None, {"image": normal(1, 3, 8, 8)}), lambda: use(session._model_bytes, ())):
        with pytest.warns(UserWarning, match="no longer recorded"):
            assert act()


def test_one_bad_recording_does_not_stop_the_others(folder, tmp_path, command):
    assert "holds no recordings" in command("tune", tmp_path)[1]
    for seed, (name, sides) in enumerate({"broken": [8], "idle": [], "sound": [8]}.items()):
        use(save(classifier(SHAPE, seed), tmp_path / f"{name}.onnx"), sides)
    recording.recordings(folder)[0].model.write_bytes(b"")
    status, text = command("tune", folder, "--time-budget", 0)
    assert status == 1 and "idle.onnx is skipped" in text and "no plan was stored for broken.onnx" in text
    assert use(tmp_path / "sound.onnx").plan.fingerprint
    assert "apply to a single model" in command("tune", folder, "-o", tmp_path / "out.onnx")[1]


def test_a_single_model_without_an_output_and_a_damaged_plan(tmp_path, command):
    path = save(classifier(), tmp_path / "net.onnx")
    assert command("tune", path, "--time-budget", 0)[0] == 0
    assert stretto.load(path).plan.fingerprint
    [stored] = plan_store.folder().iterdir()
    stored.write_bytes(b"\xff{")
    with pytest.warns(stretto.PlanWarning, match="stored plan .* is not used"):
        assert not stretto.load(path).plan.fingerprint


def test_samples_of_several_sizes_come_from_a_list_or_a_folder(tmp_path, command):
    feeds = [{"image": normal(batch, 3, side, side)} for batch, side in [(1, 8), (3, 5), (2, 16)]]
    (tmp_path / "feeds").mkdir()
    for index, feed in enumerate(feeds):
        np.savez(tmp_path / "feeds" / f"{index}.npz", **feed)
    path = save(classifier(SHAPE), tmp_path / "net.onnx")
    for samples in (feeds, iter(feeds), tmp_path / "feeds"):
        loaded = load_samples(stretto.read(path), samples, None)
        assert [feed["image"].shape for feed in loaded] == [feed["image"].shape for feed in feeds]
    assert command("tune", path, "--samples", tmp_path / "feeds", "--time-budget", 0)[0] == 0
