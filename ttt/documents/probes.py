"""The questions and replies on which a model that has read a section is compared with one that has not."""

import itertools
from collections.abc import Iterator
from typing import Any

from ttt.prompts import chat_ids
from ttt.records.spans import split_spans
from ttt.tokens import plain_ids

_SHORT = 30  # characters: a shorter sentence joins the next


class Template:
    """The tokens that a model's own prompt format puts around a question and after the reply."""

    def __init__(self, tokenizer: Any, system: str | None = None) -> None:
        history = [] if system is None else [{"role": "system", "content": system}]
        one, other = (chat_ids(tokenizer, question, history) for question in ("A", "B"))
        self.before = _shared(one, other)
        self.after = _shared(one[::-1], other[::-1])[::-1]
        self._tokenizer, self._chat = tokenizer, bool(tokenizer.chat_template)

    def text(self, text: str) -> list[int]:
        """A user's or a model's words. A base model's follow a label and a space."""
        return plain_ids(self._tokenizer, text if self._chat else f" {text}")

    def exchange(self, question: str, reply: str) -> list[int]:
        """All that follows `before`."""
        return self.text(question) + self.after + self.text(reply)


def _shared(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def probes(section: str) -> Iterator[tuple[str, str]]:
    """Each sentence as the reply to either half of itself."""
    for sentence in _sentences(section):
        for half in _halves(sentence):
            yield f"{half.strip(' .,')}?", sentence


def _sentences(section: str) -> list[str]:
    found: list[str] = []
    for span in split_spans(section):
        found.append(f"{found.pop()} {span}" if found and len(found[-1]) < _SHORT else span)
    return found


def _halves(sentence: str) -> tuple[str, str]:
    """Cut at the last space before the middle, or in the middle where a script has no spaces."""
    middle = len(sentence) // 2
    cut = space if (space := sentence.rfind(" ", middle // 2, middle + 1)) > 0 else middle
    return sentence[:cut], sentence[cut:]
