import subprocess
import sys

import pytest
from small_models import assert_right, chain, classifier, normal, save

import stretto
from stretto.origin import Origin
from stretto.runtime import cache
from stretto.tuning import compiler, profiler

FEED = {"image": normal(1, 3, 8, 8)}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    stretto.load(chain(1))  # A process keeps two more entries in the first cache that it uses.
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "entries"


@pytest.fixture
def path(tmp_path):
    return save(classifier(), tmp_path / "net.onnx")


@pytest.fixture
def compiles(monkeypatch):
    """Loads a model, checks it, and tells whether that took a compilation."""
    calls, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(compiler, "compile_graph", lambda *args: calls.append(args) or compile_graph(*args))

    def load(path, seed=0, **options):
        calls.clear()
        assert_right(stretto.load(path, **options), classifier(seed=seed), FEED)
        return bool(calls)

    return load


def test_a_hit_imports_neither_onnx_nor_the_compiler(path):
    script = """
import sys, numpy, stretto
stretto.load(sys.argv[1]).run({"image": numpy.ones((1, 3, 8, 8))})
print(*sys.modules)
"""
    _, modules = (subprocess.check_output([sys.executable, "-c", script, path], text=True).split() for _ in range(2))
    assert "stretto.runtime.executable" in modules
    assert not {"onnx", "ml_dtypes", "llvmlite.binding", "stretto.passes", "stretto.ops", "stretto.tuning"} & {*modules}


def test_the_key_covers_content_and_options_but_not_the_name(path, compiles):
    assert compiles(path, threads=2)
    assert not compiles(path.read_bytes(), threads=2)
    assert compiles(path, threads=1)
    assert compiles(path, threads=2, routines=["cpu/naive@0"])
    assert compiles(save(classifier(seed=1), path), seed=1, threads=2)


def test_changed_external_weights_miss(tmp_path, compiles):
    path = save(classifier(), tmp_path / "net.onnx", "weights.bin")
    model_bytes = path.read_bytes()
    assert compiles(path) and not compiles(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(stretto.ModelError, match=r"weights\.bin"):
        stretto.load(path)
    assert save(classifier(seed=1), path, "weights.bin").read_bytes() == model_bytes
    assert compiles(path, seed=1)


def test_weights_that_are_replaced_during_a_load_are_not_taken_for_the_old(tmp_path, compiles, monkeypatch):
    path, read = save(classifier(), tmp_path / "net.onnx", "weights.bin"), Origin.read

    def read_and_replace(origin):
        graph = read(origin)
        (tmp_path / "weights.bin").unlink()
        save(classifier(seed=1), path, "weights.bin")
        return graph

    with monkeypatch.context() as patch:
        patch.setattr(Origin, "read", read_and_replace)
        assert compiles(path)
    assert compiles(path, seed=1) and not compiles(path, seed=1)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["emptied", "truncated", "flipped"],
)
def test_a_damaged_entry_is_replaced(path, entries, compiles, damage):
    compiles(path)
    [entry] = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(path) and not compiles(path)


def test_a_read_only_cache_is_read_and_a_miss_still_works(path, entries, compiles):
    compiles(path, threads=2)
    for item in (*entries.iterdir(), entries):
        item.chmod(0o500)
    assert not compiles(path, threads=2)
    assert compiles(path, threads=1)
    entries.chmod(0o700)


def test_a_cache_that_cannot_be_made_is_done_without(path, monkeypatch, compiles):
    monkeypatch.setenv("STRETTO_CACHE", str(path / "below a file"))
    assert compiles(path) and compiles(path)
    assert_right(stretto.tune(path), classifier(), FEED)


def test_what_others_can_write_is_not_used(path, entries, compiles):
    compiles(path)
    [entry] = entries.iterdir()
    assert not (entries.stat().st_mode | entry.stat().st_mode) & 0o077
    entry.chmod(0o660)
    assert compiles(path) and not compiles(path)
    entries.chmod(0o770)
    assert compiles(path)
    entry.unlink()
    assert compiles(path) and not any(entries.iterdir())


def test_the_cache_is_bounded(path, entries, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    for threads in (1, 2, 3):
        stretto.load(path, threads=threads)
    assert len([*entries.iterdir()]) == 2


def test_a_second_tune_remembers_the_timings(path, monkeypatch):
    stretto.tune(path)
    monkeypatch.setattr(profiler, "race", lambda *_: pytest.fail("candidates were timed again"))
    assert any(step.candidates for step in stretto.tune(path).plan.steps)


def test_a_cached_model_does_not_save_a_source_that_has_changed(path, tmp_path):
    stretto.load(path)
    cached = stretto.load(path)
    save(classifier(seed=1), path)
    with pytest.raises(stretto.ModelError, match="has changed"):
        cached.save(tmp_path / "copy.onnx")
