import pytest

import ttt
from ttt.io.atomic import appearing, write_text


def test_a_file_is_replaced_only_when_whole(tmp_path):
    target = tmp_path / "new" / "a.txt"
    write_text(target, "old\r\n")
    with pytest.raises(KeyboardInterrupt), appearing(target) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_bytes()) for path in target.parent.iterdir()] == [("a.txt", b"old\r\n")]
    write_text(target, "new")
    assert [path.read_text() for path in target.parent.iterdir()] == ["new"]


def test_a_folder_appears_at_once(tmp_path):
    with appearing(tmp_path / "model") as partial:
        (partial / "inner").mkdir(parents=True)
        (partial / "inner/a").write_text("a")
        assert not (tmp_path / "model").exists()
    assert (list(tmp_path.iterdir()), (tmp_path / "model/inner/a").read_text()) == ([tmp_path / "model"], "a")


def test_a_path_that_cannot_be_written(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(ttt.InputError, match=r"Cannot write .*folder"):
        write_text(tmp_path / "folder", "text")
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]
