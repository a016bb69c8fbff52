"""The documents in local text, JSON Lines and Parquet files. Each error names its file and line."""

import codecs
import glob
import gzip
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ttt.errors import InputError, TTTWarning
from ttt.extras import require_extra
from ttt.io.text import MAX_FILE_BYTES, read_text

_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz"], "json"),
    ".parquet": "parquet",
}
_BLANK_BYTES = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16


def _format(path: Path) -> str | None:
    return next((kind for suffix, kind in _FORMATS.items() if path.name.lower().endswith(suffix)), None)


def find_files(pattern: str) -> list[Path]:
    """The file, the data files under the folder, or those that match the pattern, in order of their names."""
    path, wanted = Path(pattern), ", ".join(_FORMATS)
    if path.is_file():
        if _format(path) is None:
            raise InputError(f"The format of {pattern!r} is unknown. Save it as one of {wanted}.")
        return [path]
    if path.is_dir():
        found = [p for p in path.rglob("*") if not any(part[0] == "." for part in p.relative_to(path).parts)]
    elif not (found := [Path(name) for name in glob.glob(pattern, recursive=True)]):  # noqa: PTH207
        raise InputError(f"There is no file {pattern!r}. Check the path; a data set on the hub goes under `hub`.")
    if not (files := sorted(file for file in found if file.is_file() and _format(file))):
        raise InputError(f"{pattern!r} holds no data file. The formats are {wanted}.")
    if others := sorted(file for file in found if file.is_file() and not _format(file)):
        warnings.warn(
            f"{len(others)} file(s) of {pattern!r}, such as {others[0].name!r}, are left out. Use one of {wanted}.",
            TTTWarning,
            stacklevel=1,
        )
    return files


def read_documents(path: Path, column: str, document: str) -> Iterator[str]:
    """The file's documents. In a text file, `document` says whether that is the file, a paragraph or a line."""
    try:
        if _is_blank(path):
            return
        if _format(path) == "parquet":
            yield from _parquet(path, column)
        elif _format(path) == "json":
            yield from _json(path, column)
        elif document == "line":
            yield from (line.strip() for line in _lines(path))
        elif document == "paragraph":
            yield from (part.strip() for part in re.split(r"\n\s*\n", read_text(path)))
        else:
            yield read_text(path).strip()
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"Cannot read {str(path)!r}: {error}. Check that the file is whole and readable.") from None


def text_in(record: Any, column: str, where: str) -> str:
    """The text of one record. A null counts as an empty document."""
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object such as {{"{column}": "..."}}. Correct or remove it.')
    _require_column(list(record), column, where)
    text = "" if record[column] is None else record[column]
    if not isinstance(text, str):
        raise InputError(f"{where}: `{column}` holds {type(text).__name__}, not text. Correct it, or set `column`.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: `{column}` is not valid Unicode. Correct or remove it.") from None
    return text


def _require_column(columns: list[str], column: str, where: str) -> None:
    if column not in columns:
        found = ", ".join(f"`{name}`" for name in columns) or "none"
        raise InputError(f"{where}: there is no column `{column}`; it has {found}. Set the source's `column`.")


def _is_blank(path: Path) -> bool:
    """One empty file among many is no reason to stop a run. A Parquet or gzip file is never blank when whole."""
    is_plain = path.suffix.lower() not in (".parquet", ".gz")
    return is_plain and path.stat().st_size < 4096 and not path.read_bytes().strip(_BLANK_BYTES)


def _lines(path: Path) -> Iterable[str]:
    if path.suffix.lower() != ".gz" and path.stat().st_size <= MAX_FILE_BYTES:
        return read_text(path).split("\n")
    return _streamed_lines(path)


def _streamed_lines(path: Path) -> Iterator[str]:
    """For what is too large to hold: UTF-8, or UTF-16 with its mark."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with opener(path, "rt", encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise InputError(f"{str(path)!r}, line {number}: this is not UTF-8. Save the file as UTF-8.")
            yield line.rstrip("\n")


def _json(path: Path, column: str) -> Iterator[str]:
    lines, name, is_first = enumerate(_lines(path), 1), repr(str(path)), True
    for number, line in lines:
        if not (line := line.lstrip("\ufeff").strip()):  # files that were joined keep their marks
            continue
        if is_first and line[0] == "[":  # one JSON array
            records = _parsed("\n".join([line, *(rest for _, rest in lines)]), name, number)
            yield from (text_in(record, column, f"{name}, item {i}") for i, record in enumerate(records, 1))
        else:
            yield text_in(_parsed(line, name, number), column, f"{name}, line {number}")
        is_first = False


def _parsed(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {line + error.lineno - 1}: this is not JSON ({error.msg}: column {error.colno}). "
            "Put one whole object on each line, or remove the line."
        ) from None


def _parquet(path: Path, column: str) -> Iterator[str]:
    require_extra("pyarrow", "train", "Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _require_column(file.schema_arrow.names, column, repr(str(path)))
            records = (row for batch in file.iter_batches(256, columns=[column]) for row in batch.to_pylist())
            yield from (text_in(record, column, f"{str(path)!r}, row {i}") for i, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{str(path)!r} is not a whole Parquet file ({error}). Write it again.") from None
