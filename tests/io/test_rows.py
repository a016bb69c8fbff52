import gzip
import json

import pytest

import ttt
from ttt.io.rows import each_row, read_rows

ROWS = [{"text": "Zoë\u2028one", "n": [1, 2]}, {"text": "two", "n": []}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n\ufeff"),
        LINES.replace("\n", ""),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        f"[{json.dumps(ROWS[0])}\n,{json.dumps(ROWS[1])}\n]",
    ],
    ids=range(7),
)
def test_however_the_json_is_laid_out(tmp_path, text):
    (tmp_path / "a.json").write_bytes(text.encode())
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    assert read_rows(tmp_path / "a.json") == read_rows(tmp_path / "a.json.gz") == ROWS


def test_rows_come_with_their_place_and_before_the_rest_is_parsed(tmp_path):
    (tmp_path / "a.jsonl").write_text('\n{"a": 1}\n[{"a": 2}]\nbroken')
    rows = each_row(tmp_path / "a.jsonl")
    assert [next(rows)[0].partition("', ")[2] for _ in range(2)] == ["line 2", "line 3, item 1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES + '{"text": "a"\n' + LINES, "line 3: this is not valid JSON"),
        ('{"text": "a"\n' + LINES, "line 1: this is not valid JSON"),
        ('\n[\n {"a": 1},\n oops]', "line 4: this is not valid JSON"),
        (LINES + "[" * 100_000 + "]" * 100_000, "line 3: this JSON is nested too deeply"),
        ('{"n": ' + "9" * 5000 + "}", "line 1: this JSON has too long a number"),
        ("[1, 2]", "must hold JSON objects"),
    ],
    ids=range(6),
)
def test_bad_json_is_named(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text, encoding="utf-8")
    with pytest.raises(ttt.InputError, match=rf"a\.jsonl'.* {message}"):
        read_rows(tmp_path / "a.jsonl")
