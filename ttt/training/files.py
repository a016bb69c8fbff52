"""The documents in local text, JSON Lines and Parquet files. Each error names its file and line."""

import glob
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttt.errors import InputError, TTTWarning
from ttt.io.rows import each_row
from ttt.io.text import EmptyFileError, read_lines, read_text

_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz"], "json"),
    ".parquet": "parquet",
}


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


def read_documents(path: Path, column: str, document: str, encoding: str | None) -> Iterator[str]:
    """The file's documents. In a text file, `document` says whether that is the file, a paragraph or a line."""
    with suppress(EmptyFileError):  # one among many is no reason to stop a run
        if _format(path) != "text":
            yield from (text_in(row, column, place) for place, row in each_row(path, encoding, column))
        elif document == "line":
            yield from (line.strip() for line in read_lines(path, encoding))
        elif document == "paragraph":
            yield from (part.strip() for part in re.split(r"\n\s*\n", read_text(path, encoding)))
        else:
            yield read_text(path, encoding).strip()


def text_in(record: Any, column: str, where: str) -> str:
    """The text of one record. A null counts as an empty document."""
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object such as {{"{column}": "..."}}. Correct or remove it.')
    if column not in record:
        found = ", ".join(f"`{name}`" for name in record) or "none"
        raise InputError(f"{where}: there is no column `{column}`; it has {found}. Set the source's `column`.")
    text = "" if record[column] is None else record[column]
    if not isinstance(text, str):
        raise InputError(f"{where}: `{column}` holds {type(text).__name__}, not text. Correct it, or set `column`.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: `{column}` is not valid Unicode. Correct or remove it.") from None
    return text
