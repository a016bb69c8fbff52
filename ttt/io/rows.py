"""Rows from a user's JSON, JSON Lines or Parquet file, and rows to a CSV file."""

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ttt.errors import InputError
from ttt.extras import require_extra
from ttt.io.text import read_text

MAX_BYTES = 2**30  # 500 of RULER's samples at 256K tokens come to about 0.6 GB


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The objects in a file: one, a list of them, or one after another."""
    rows = _parquet(path) if path.suffix.lower() == ".parquet" and path.is_file() else list(_json_values(path))
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{str(path)!r} must hold JSON objects, as a list or one on each line. Check the file.")
    return rows


def is_answer(value: object) -> bool:
    """Whether a file's value can be a reference. A blank one would be found in every prediction."""
    return isinstance(value, str | int) and bool(str(value).strip())


def _json_values(path: Path) -> Iterator[Any]:
    text, decoder, at = read_text(path, MAX_BYTES).rstrip(), json.JSONDecoder(), 0
    while at < len(text):
        while text[at].isspace() or (text[at] == "\ufeff" and at + 1 < len(text)):  # joined files keep their marks
            at += 1
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(
                f"Line {error.lineno} of {str(path)!r} is not valid JSON ({error.msg}). Mend or remove that line."
            ) from None
        yield from value if isinstance(value, list) else [value]


def _parquet(path: Path) -> list[Any]:
    require_extra("pyarrow", "eval", "Reading Parquet")
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{str(path)!r} is not a whole Parquet file. Fetch it again.") from error


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror}. Make room, and run again.") from None


def save_results(results: Mapping[str, Any], folder: Path) -> None:
    write_text(folder / "results.json", json.dumps(results, indent=2) + "\n")
    write_csv(folder / "results.csv", results["rows"])


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], text_columns: Sequence[str] = ()) -> None:
    """Cells of `text_columns`, and any other text that looks like a formula, begin with an apostrophe.

    A spreadsheet so runs no formula, and turns no "0012" or "1-2" into a number or a date.
    """

    def cell(column: str, value: Any) -> Any:
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value
        if isinstance(value, str) and (column in text_columns or value.lstrip().startswith(("=", "+", "-", "@"))):
            return "'" + value.replace("\0", "")
        return value

    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows({column: cell(column, value) for column, value in row.items()} for row in rows)
    write_text(path, "\ufeff" + buffer.getvalue())  # the mark tells Excel that it is UTF-8
