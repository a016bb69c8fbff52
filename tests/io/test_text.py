import gzip
import random
import unicodedata

import pytest

import ttt
from ttt.io import text
from ttt.io.text import read_lines, read_text

CLEAN = "“Déjà vu,” said Zoë — twice.\n\nIt cost €5.\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def saved(tmp_path):
    def saved(data, name="a"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_without_a_word(saved, encoding, newline):
    assert read_text(saved(CLEAN.replace("\n", newline).encode(encoding))) == CLEAN


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("odd", ["Łódź żółć", "a\u200bb\xa0c\n", "ÀÉÎÕÜ ÀÉÎÕÜ\n", "渡し船", "# coding: cp1252\né", "a"])
def test_odd_unicode_is_never_taken_for_something_else(saved, odd, encoding):
    assert read_text(saved(odd.encode(encoding))) == odd


@pytest.mark.parametrize(
    ("words", "encoding", "said"),
    [
        (CLEAN, "cp1252", "Windows-1252"),
        ("Dr Müller\n", "cp1252", "Windows-1252, which gives 'Müller'"),
        ("It’s 20°C ± 2 … ™ © ½", "cp1252", "Windows-1252"),
        (CLEAN, "utf-16-le", "UTF-16 LE"),
        (CLEAN, "utf-16-be", "UTF-16 BE"),
    ],
)
def test_a_guess_is_said(saved, words, encoding, said):
    with pytest.warns(ttt.TTTWarning, match=f"read as {said}.*--encoding") as caught:
        assert read_text(saved(words.encode(encoding))) == words
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Babcia Bożena piecze szarlotkę w Białymstoku.", "latin2"),
        ("Šťastný Ondřej chová včely u Litoměřic.", "cp1250"),
        ("Ayşegül kışın Iğdır'da çalışıyor.", "cp1254"),
        ("Мира живёт в Осло и работает врачом.", "cp1251"),
        ("渡し船は六時に出る。", "shift_jis"),
    ],
)
def test_another_code_page_is_never_garbled_in_silence(saved, words, encoding):
    path = saved(words.encode(encoding))
    with pytest.raises((ttt.InputError, ttt.TTTWarning), match="--encoding"):
        read_text(path)
    assert read_text(path, encoding) == words
    assert list(read_lines(saved(gzip.compress(words.encode(encoding)), "a.gz"), encoding)) == [words]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "no encoding 'klingon'"), ("hex", "no encoding 'hex'"), ("ascii", "its text is not ascii")],
)
def test_a_wrong_encoding(saved, encoding, message):
    with pytest.raises(ttt.InputError, match=message):
        read_text(saved(CLEAN.encode()), encoding)


def test_decomposed_accents(saved):
    assert read_text(saved(unicodedata.normalize("NFD", CLEAN).encode())) == CLEAN


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(4096), "binary"),
        (b"%PDF-1.7\nplain enough", "a PDF file"),
        (b"PK\x03\x04word/document.xml", "Word"),
        ("Zoë lives in Oslo.\0\nShe is 30.\n".encode(), "binary"),
        ("Мира живёт в Осло и работает врачом.".encode("koi8-r"), "not Unicode or Windows-1252"),
        (CLEAN.encode() + b"\xff" + CLEAN.encode(), "not Unicode or Windows-1252"),
    ],
    ids=range(9),
)
def test_what_is_not_text(saved, data, message):
    with pytest.raises(ttt.InputError, match=message):
        read_text(saved(data))


def test_missing_folder_and_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 10)
    (tmp_path / "large").write_text("x" * 11)
    for name, message in {"absent": "no file", ".": "is a folder", "large": "over the limit"}.items():
        with pytest.raises(ttt.InputError, match=message):
            read_text(tmp_path / name)


def test_an_endless_line_is_refused_before_it_is_held(saved, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100)
    with pytest.raises(ttt.InputError, match="line 2: over the limit of 100 characters"):
        list(read_lines(saved(gzip.compress(b"short\n" + b"x" * 10_000), "a.gz")))


def test_line_ends_that_were_converted_twice():
    assert text.normalised("a\r\r\nb\r\rc" + "\r" * 10**6) == "a\nb\n\nc" + "\n" * 10**6
