import random
import unicodedata

import pytest

import ttt
from ttt.io import text
from ttt.io.text import read_text

CLEAN = "“Déjà vu,” said Zoë — twice.\n\nIt cost €5.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a") == CLEAN


def test_decomposed_accents(tmp_path):
    (tmp_path / "a").write_bytes(unicodedata.normalize("NFD", CLEAN).encode())
    assert read_text(tmp_path / "a") == CLEAN


def test_utf8_cut_inside_its_last_character(tmp_path):
    (tmp_path / "a").write_bytes((CLEAN + "€").encode()[:-1])
    assert read_text(tmp_path / "a") == CLEAN


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(4096), "binary"),
        (b"%PDF-1.7\nplain enough", "binary"),
        ("Zoë lives in Oslo.\0\nShe is 30.\n".encode(), "binary"),
        ("Мира живёт в Осло и работает врачом.".encode("cp1251"), "encoding other than"),
        (CLEAN.encode() + b"\xff" + CLEAN.encode(), "encoding other than"),
    ],
    ids=range(8),
)
def test_what_is_not_text(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ttt.InputError, match=message):
        read_text(tmp_path / "a")


def test_missing_folder_and_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 10)
    (tmp_path / "large").write_text("x" * 11)
    for name, message in {"absent": "no file", ".": "is a folder", "large": "over the limit"}.items():
        with pytest.raises(ttt.InputError, match=message):
            read_text(tmp_path / name)
