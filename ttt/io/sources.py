"""The text to remember from a user's file: plain text, Markdown, or a chat log."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from html import unescape
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ttt.errors import InputError
from ttt.io.text import read_text

_MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdown", ".mkd")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")  # left in text that was saved from a terminal


def read_source(path: Path) -> str:
    """The file's prose, with a blank line between its blocks or turns.

    The suffix tells Markdown and JSON. Any other file is plain text, unless it holds a whole chat log.
    """
    path = Path(path)
    text, name, suffix = _COLOUR_CODE.sub("", read_text(path)), repr(str(path)), path.suffix.lower()
    if suffix in _MARKDOWN_SUFFIXES:
        if prose := _join(_markdown_blocks(text)):
            return prose
        raise InputError(f"{name} holds only markup, so there is nothing to remember. Name a file with text.")
    if suffix in _JSON_SUFFIXES:
        return _chat_text(_chat_turns(text, name), name)
    turns = []
    if text.lstrip().startswith(("{", "[")):
        with suppress(InputError):
            turns = _chat_turns(text, name)
    return _chat_text(turns, name) if turns else text


def _join(blocks: Iterator[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, blocks)))


# Markdown

_FRONT_MATTER = re.compile(
    r"\s*+(---|\+\+\+)[ \t]*\n(?=(?:#.*\n|\n)*+[\w\"' -]+[:=])(?s:.*?)\n(?:\1|\.\.\.)[ \t]*(?:\n|$)"
)
_TASK_BOX = re.compile(r"^\[[ xX]\] ")
_HIDDEN_HTML = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
# Only HTML's own tags are markup: the brackets of List<int> and <your name> are text.
_BLOCK_TAG = re.compile(
    r"</?(?:p|div|h[1-6]|hr|[uod]l|li|d[td]|table|thead|tbody|tr|pre|blockquote|details|summary|center"
    r"|section|figure|figcaption)(?:\s[^<>]*)?/?>",
    re.IGNORECASE,
)
_GAP_TAG = re.compile(r"<br\s*/?>|</t[dh]>", re.IGNORECASE)
_INLINE_TAG = re.compile(
    r"</?(?:[abisu]|em|strong|span|code|kbd|su[bp]|small|mark|del|ins|abbr|font|img|picture|source|video"
    r"|t[dh])(?:\s[^<>]*)?/?>",
    re.IGNORECASE,
)


def _markdown_blocks(text: str) -> Iterator[str]:
    if front_matter := _FRONT_MATTER.match(text):
        text = text[front_matter.end() :]
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    table: list[list[str]] = []
    for token in parser.parse(text):
        if token.type == "tr_open":
            table.append([])
        elif token.type == "table_close":
            yield from _table_rows(table)
            table = []
        elif token.type == "inline" and table:
            table[-1].append(_inline_text(token).strip())
        elif token.type == "inline":
            yield _TASK_BOX.sub("", _inline_text(token))
        elif token.type in ("fence", "code_block"):
            yield token.content
        elif token.type == "html_block":
            yield from re.split(r"\n\s*\n", unescape(_without_tags(token.content)))


def _table_rows(table: list[list[str]]) -> Iterator[str]:
    """Each row is remembered alone, so each cell takes its column's heading along."""
    headings, *rows = table
    if not rows:
        yield "; ".join(filter(None, headings))
    for row in rows:
        cells = zip(headings, row, strict=True)
        yield "; ".join(f"{heading}: {cell}" if heading else cell for heading, cell in cells if cell)


def _inline_text(token: Token) -> str:
    if token.type in ("inline", "image"):
        return "".join(map(_inline_text, token.children or []))
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    return _without_tags(token.content) if token.type == "html_inline" else token.content


def _without_tags(html: str) -> str:
    return _INLINE_TAG.sub("", _GAP_TAG.sub(" ", _BLOCK_TAG.sub("\n\n", _HIDDEN_HTML.sub("", html))))


# Chat logs

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_WEAK_SPEAKER_KEYS = ("sender_name", "name", "username", "user")  # these also name things that are no turns
_TEXT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_LOG_KEYS = ("messages", "conversations", "conversation", "turns")
_USERS = ("user", "human")
_MACHINES = re.compile(
    r"(?i:assistant|system|developer|model|gpt|chatgpt|bot|chatbot|observation|ipython"
    r"|(?:tool|function)(?:[_ -]?(?:call|result|response))?s?)|ai|AI"  # "Ai" is a person's name
)
_SHAPE = 'Give turns such as {"role": "user", "content": "..."} or {"speaker": "Mira", "text": "..."}.'
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class _Turn:
    speaker: str
    text: str  # empty for a machine's turn
    name: str = ""  # a user's own name, where the log gives one beside the role


def _chat_text(turns: list[_Turn], name: str) -> str:
    several_users = len({turn.name for turn in turns if turn.text and turn.speaker.lower() in _USERS}) > 1

    def spoken(turn: _Turn) -> str:
        if turn.speaker.lower() not in _USERS:
            return f"{turn.speaker}: {turn.text}"
        return f"{turn.name}: {turn.text}" if several_users and turn.name else turn.text

    if not (text := _join(spoken(turn) for turn in turns if turn.text)):
        raise InputError(
            f"{name} has nothing to remember: assistant, system and tool turns are left out, and no other "
            "turn has text. Name a log with a user's or a named speaker's turns."
        )
    # JSON can spell what read_text would not let through: "\r", NUL, and half of a surrogate pair.
    text = _COLOUR_CODE.sub("", text).replace("\0", "")
    return re.sub("[\ud800-\udfff]", "\ufffd", re.sub(r"\r\n?", "\n", text))


def _chat_turns(text: str, name: str) -> list[_Turn]:
    try:
        turns = [t for line, value in _json_values(text, name) for t in _turns(value, f"{name}, line {line}")]
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be a chat log. {_SHAPE}") from None
    if not turns:
        raise InputError(f"{name} is JSON with no chat turns, so there is nothing to remember. {_SHAPE}")
    return turns


def _json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # numbers stay as they were written
    line, previous, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line += text.count("\n", previous, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser notices an unfinished line only on the next one.
            opening = text[start:].partition("\n")[0].rstrip()
            one_a_line = opening.startswith('{"') and not opening.endswith(("[", "{", ","))
            raise InputError(
                f"{name}, line {line if one_a_line else error.lineno}: this is not valid JSON "
                f"({error.msg.removesuffix(' at').removesuffix(' starting')}). Correct that line."
            ) from None
        yield line, value
        previous = start


def _turns(value: Any, place: str, *, listed: bool = True) -> Iterator[_Turn]:
    """The turns anywhere in a JSON value. `listed` says that it stands where a turn is expected."""
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _turns(item, f"{place}, item {number}", listed=listed)
    if not isinstance(value, dict):
        return
    fields = {key.strip().lower(): item for key, item in value.items()}
    if logs := [fields[key] for key in _LOG_KEYS if isinstance(fields.get(key), list | dict)]:
        yield from _turns(logs[0], place)
        return
    said = [fields[key] for key in _TEXT_KEYS if key in fields]
    keys = _SPEAKER_KEYS + _WEAK_SPEAKER_KEYS if said and listed else _SPEAKER_KEYS
    speaker = next(filter(None, (_speaker(fields.get(key)) for key in keys)), "")
    speaks = speaker.lower() in _USERS or "speaker" in fields  # an "author" may be a whole log's
    if speaker and _MACHINES.fullmatch(speaker):
        yield _Turn(speaker, "")
    elif speaker and said:
        yield _Turn(speaker, next(filter(None, map(_content, said)), ""), _speaker(fields.get("name")))
    elif listed and (speaks or any(isinstance(item, str) for item in said)):
        raise InputError(f"{place}: this turn has no {'text' if speaker else 'speaker'}. {_SHAPE}")
    else:
        for item in fields.values():
            yield from _turns(item, place, listed=False)


def _speaker(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("role") or value.get("name")
    return value.strip() if isinstance(value, str) else ""


def _content(value: Any) -> str:
    """The text of a turn's content. Images, files and the results of tools have none."""
    if isinstance(value, list):
        return _join(map(_content, value))
    if isinstance(value, dict) and value.get("type", "text") in ("text", "input_text"):
        return _content(value.get("text") or value.get("parts") or value.get("content"))
    return value.strip() if isinstance(value, str) else ""
