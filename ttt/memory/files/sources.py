"""What a user's file says, as passages: from a document, a table or a chat log."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttt.errors import InputError
from ttt.io import markup
from ttt.io.rows import json_values
from ttt.io.text import normalised, read_text, summary
from ttt.memory.files import chats

logger = logging.getLogger(__name__)

MAX_MARKUP = 2**22  # characters of Markdown or HTML

_FORMATS = {
    **dict.fromkeys([".md", ".markdown", ".mdown", ".mkd"], "Markdown"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "HTML"),
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "JSON"),
}
_REFUSED = {
    ".ipynb": "a Jupyter notebook",
    ".ics": "a calendar (iCalendar)",
    ".vcf": "an address book (vCard)",
    **dict.fromkeys([".xml", ".enex", ".opml", ".svg"], "XML markup"),
    **dict.fromkeys([".eml", ".mbox", ".mht", ".mhtml"], "email (MIME)"),
    **dict.fromkeys([".srt", ".vtt"], "subtitles"),
}
_OPENINGS = {".html": r"(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", ".xml": r"<\?xml"}
_IN_A_CELL = re.compile(r'(?<![^,;|\s])"[^"]*+(?:""[^"]*+)*+"|(?<=[;|\t])[-\d. ]++,\d')  # quotes; a decimal comma
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")  # left in text that was saved from a terminal


@dataclass(frozen=True)
class Contents:
    passages: list[str]  # each a message, a paragraph, a list, a table, or a row of a CSV file; of any length
    text: str  # a plain file as it is; else the passages, with a blank line between them
    left_out: dict[str, int]  # such as {"turns by assistant": 3}


def read_source(path: Path, encoding: str | None = None) -> Contents:
    """The suffix tells the format. A file with none of ours is plain text, unless it is plainly something else."""
    path, left_out = Path(path), Counter[str]()
    text, name, suffix = _COLOUR_CODE.sub("", read_text(path, encoding)), repr(str(path)), path.suffix.lower()
    if suffix not in _FORMATS:
        suffix = next((key for key, opening in _OPENINGS.items() if re.match(rf"(?i)\s*{opening}", text)), suffix)
    if suffix in _REFUSED:
        raise InputError(f"{name} is {_REFUSED[suffix]}, which is not read. Save its text as plain text or Markdown.")
    kind = _FORMATS.get(suffix)
    if kind in ("Markdown", "HTML"):
        if len(text) > MAX_MARKUP:
            raise InputError(f"{name} is over the limit of {MAX_MARKUP:,} characters of {kind}. Split it into parts.")
        passages = (markup.from_html if kind == "HTML" else markup.from_markdown)(text, name, left_out)
    elif kind == "CSV":
        passages = _table(text, name, left_out)
    elif kind == "JSON":
        passages = chats.passages(json_values(text.split("\n"), name), left_out)
    else:
        passages = chats.from_whatsapp(text, left_out)
        with suppress(InputError):
            if not passages and re.match(r"\s*[\[{]", text):  # perhaps a chat log under another name
                passages = chats.passages(json_values(text.split("\n"), name), left_out)
        if not passages:
            return Contents([part.strip() for part in re.split(r"\n\s*\n", text.strip())], text, {})
    return _contents(passages, name, left_out, chats.SHAPE if kind == "JSON" else "Name a file with text.")


def read_messages(messages: Sequence[Any]) -> Contents:
    """What the user said in a list of chat messages, by the same rules as in a file."""
    left_out = Counter[str]()
    passages = chats.passages([("The messages", messages)], left_out)
    return _contents(passages, "The list of messages", left_out, chats.SHAPE)


def _contents(passages: list[str], name: str, left_out: Counter[str], remedy: str) -> Contents:
    # JSON can spell what `read_text` would not let through: "\r", NUL, and half of a surrogate pair.
    clean = (re.sub("[\ud800-\udfff]", "\ufffd", _COLOUR_CODE.sub("", each).replace("\0", "")) for each in passages)
    passages = [type(each)(normalised(text)) for each, text in zip(passages, clean, strict=True) if text.strip()]
    if not passages:
        raise InputError(f"{name} has nothing to remember.{summary(left_out)} {remedy}")
    if +left_out:
        logger.info(f"{name} has {len(passages):,} passage{'s' * (len(passages) > 1)}.{summary(left_out)}")
    return Contents(passages, "\n\n".join(passages), dict((+left_out).most_common()))


def _delimiter(text: str) -> str:
    """The one that most lines have. Commas also stand in text, so they lose a tie. `csv.Sniffer` fails on a title."""
    lines = _IN_A_CELL.sub("", text[:65536]).split("\n")
    return max("\t;|,", key=lambda mark: (count := sum(mark in line for line in lines), mark == "," and not count))


def _table(text: str, name: str, left_out: Counter[str]) -> list[str]:
    """A passage for each row under the headings, and for each line of a title above them."""
    hint = re.match(r"(?i)sep=([,;|\t])(?=\n)", text)  # Excel's
    text, delimiter = (text[hint.end() :], hint[1]) if hint else (text, _delimiter(text))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(
            f"{name}, line {reader.line_num}: this is not valid CSV ({error}). Check its quotes."
        ) from None
    if fence := next((line for line, cells in rows if re.fullmatch(r"(```|~~~)\w*", "".join(cells))), None):
        raise InputError(f"{name}, line {fence}: this is Markdown's code fence, not CSV. Remove the fence's two lines.")
    filled = [sum(map(bool, cells)) for _, cells in rows]
    most = max(filled, default=0)
    top = next((index for index, count in enumerate(filled) if 2 * count > most), 0)
    titles, body = [" ".join(filter(None, cells)) for _, cells in rows[:top]], rows[top + 1 :]
    if not body:
        return markup.table_lines([], [cells for _, cells in rows])
    headings = rows[top][1]
    for line, cells in body:
        if any(cells[len(headings) :]):
            raise InputError(
                f"{name}, line {line}: more cells than the CSV has headings. Quote a cell's {delimiter!r}."
            )
    turns = [(f"{name}, line {line}", dict(zip(headings, cells, strict=False))) for line, cells in body]
    if {"role", "content"} <= {heading.lower() for heading in headings} or chats.is_log([r for _, r in turns[:100]]):
        return chats.passages(turns, left_out)
    logger.info(f"Line {rows[top][0]} of {name} was read as its headings: {', '.join(headings)[:200]}.")
    return titles + markup.table_lines(headings, [cells for _, cells in body])
