import json

import pytest

from ttt.errors import InputError
from ttt.io.sources import read_source


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_source(tmp_path / name)

    return read


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "I live in Oslo."},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "weather"}}]},
    {"role": "tool", "name": "weather", "content": "Rain."},
    {"role": "assistant", "content": "It rains."},
    {"role": "user", "content": "My cat is Zoë."},
]
SAID = "I live in Oslo.\n\nMy cat is Zoë."

MARKDOWN = """\
---
title: Notes
tags: [a, b]
---
# About *Mira*

She lives in **Oslo**, near [the park](https://example.com/park "Map") &amp; uses `snake_case`.
She has 2 * 3 List<int> types.<!-- hidden -->

- tea
- [x] coffee
  1. black

> Quoted ![a cat](cat.png)

| Name | City |
| --- | --- |
| Tom | Lima |
| Ana | |

***

```sh
ls *.txt
```

<div align="center"><b>Bold</b><br>end</div>
"""


@pytest.mark.parametrize("text", ["# Not a heading\n* kept *\n", "[12:30] Mira: hello", '{"a": 1}', "[1, 2]"])
def test_plain_text_is_unchanged(read, text):
    assert read("notes.txt", text) == text


def test_markdown_loses_only_its_markup(read):
    assert read("NOTES.MD", MARKDOWN).split("\n\n") == [
        "About Mira",
        "She lives in Oslo, near the park & uses snake_case.\nShe has 2 * 3 List<int> types.",
        "tea",
        "coffee",
        "black",
        "Quoted a cat",
        "Name: Tom; City: Lima",
        "Name: Ana",
        "ls *.txt",
        "Bold end",
    ]


def test_text_between_rules_is_not_front_matter(read):
    assert read("a.md", "---\nMira lives in Oslo.\n\n---\nTom too.") == "Mira lives in Oslo.\n\nTom too."


def test_markdown_with_no_text(read):
    with pytest.raises(InputError, match=r"a\.md.*nothing to remember"):
        read("a.md", "---\ntitle: x\n---\n<!-- soon -->\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", TURNS),
        ("wrapped.json", {"name": "chat", "text": "title", "messages": TURNS}),
        ("turns.jsonl", lines(TURNS)),
        ("chats.jsonl", lines([{"messages": TURNS[:3]}]) + "\n" + lines([{"messages": TURNS[3:]}])),
        ("misnamed.json", lines(TURNS)),
        ("misnamed.jsonl", TURNS),
        ("misnamed.txt", lines(TURNS)),
        ("capitals.json", [{"Role": t["role"].title(), "Content": t["content"]} for t in TURNS]),
        ("nested.json", {"mapping": {str(i): {"message": turn} for i, turn in enumerate(TURNS)}}),
    ],
)
def test_only_the_users_turns_are_kept(read, name, content):
    assert read(name, content) == SAID


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_log_saved_on_windows(read, encoding):
    assert read("a.jsonl", lines(TURNS).replace("\n", "\r\n"), encoding) == SAID


def test_content_parts(read):
    parts = [
        {"type": "text", "text": "This is Rex."},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "tool_result", "content": "42"},
        {"type": "input_text", "text": "He is 3."},
    ]
    assert read("a.json", [{"role": "user", "content": parts}]) == "This is Rex.\n\nHe is 3."


def test_sharegpt(read):
    turns = [{"from": "human", "value": "I keep bees."}, {"from": "gpt", "value": "Nice."}]
    assert read("a.json", [{"id": "1", "conversations": turns}]) == "I keep bees."


def test_named_speakers(read):
    turns = [{"speaker": s, "text": t} for s, t in [("Mira", "Hi."), ("AI", "No."), ("Ai", 4711), ("Tom", "")]]
    assert read("a.jsonl", lines(turns)) == "Mira: Hi.\n\nAi: 4711"
    sessions = {"conversation": {"speaker_a": "Mira", "session_1": turns[:1], "session_2": turns[2:]}}
    assert read("a.json", [sessions]) == "Mira: Hi.\n\nAi: 4711"


def test_users_are_named_only_if_there_are_several(read):
    turns = [{"role": "user", "name": name, "content": "I am here."} for name in ("Mira", "Tom")]
    assert read("a.json", turns[:1]) == "I am here."
    assert read("a.json", turns) == "Mira: I am here.\n\nTom: I am here."


def test_colour_codes_are_removed(read):
    coloured = "\x1b[1;32mI live in Oslo.\x1b[0m"
    assert read("a.txt", coloured) == "I live in Oslo."
    assert read("a.json", {"role": "user", "content": coloured + "\0"}) == "I live in Oslo."


def test_odd_characters_in_a_turn(read):
    assert read("a.jsonl", '{"role": "user", "content": "a\u2028b\\r\\nc\\ud83d"}') == "a\u2028b\nc\ufffd"


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", lines(TURNS[:2]) + '\n{"role": "user", "content": "x"\n' + lines(TURNS), 4),
        ("a.jsonl", lines(TURNS) + '{"role": "us', 7),
        ("a.json", '[\n {"role": "user",\n  "content": oops}\n]', 3),
        ("a.json", '{"messages": [\n {"role": "user"},\n oops]}', 3),
        ("a.json", "Just words.", 1),
    ],
)
def test_broken_json_names_file_and_line(read, name, content, line):
    with pytest.raises(InputError, match=rf"{name}', line {line}: this is not valid JSON"):
        read(name, content)


@pytest.mark.parametrize(
    ("turn", "lack"),
    [({"content": "Hi."}, "speaker"), ({"role": "user", "x": 1}, "text"), ({"speaker": "Tom"}, "text")],
)
def test_half_a_turn_is_not_dropped_in_silence(read, turn, lack):
    with pytest.raises(InputError, match=f"line 7: this turn has no {lack}"):
        read("a.jsonl", lines([*TURNS, turn]))


@pytest.mark.parametrize("content", [[], {"a": 1}, TURNS[2:5], [{"role": "user", "content": " "}]])
def test_a_log_with_nothing_to_remember(read, content):
    with pytest.raises(InputError, match=r"a\.json.*nothing to remember"):
        read("a.json", content)


def test_endless_nesting(read):
    with pytest.raises(InputError, match="nested too deeply"):
        read("a.json", "[" * 100_000)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="no file"):
        read_source(tmp_path / "a.md")
