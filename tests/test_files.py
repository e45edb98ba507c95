import pytest

from stretto.errors import StrettoError
from stretto.files import atomic_path


def test_the_target_changes_only_at_the_end(tmp_path):
    target = tmp_path / "model.onnx"
    target.write_text("old")
    mode = target.stat().st_mode
    with atomic_path(target) as temporary:
        temporary.write_text("new")
        assert target.read_text() == "old"
    assert target.read_text() == "new"
    assert target.stat().st_mode == mode
    assert list(tmp_path.iterdir()) == [target]


def test_a_failure_leaves_the_target_and_nothing_else(tmp_path):
    target = tmp_path / "model.onnx"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("name", ["missing/model.onnx", "folder"])
def test_an_unwritable_target_is_named(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(StrettoError, match=f"cannot write .*{name}"), atomic_path(tmp_path / name) as temporary:
        temporary.write_text("new")
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]
