"""The words of a prompt or a span: how much each says, and which ones name somebody or something."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ttt.tokens import plain_ids

# Scripts that are written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])+")
_CONTRACTION = re.compile(r"(?<=\w['’])(?:s|t|m|d|re|ve|ll)\b")
_FIRST_PERSON = re.compile(r"\b(?:I|[Mm]y|[Mm]ine)\b|\bi\b(?!\.)")
_NOT_A_NAME = re.compile(r"I|My|The|Wh(?:at|o|om|ose|ere|en|ich|y)|How|Do|Does|Did|Is|Question|Answer")
_HOW_TO = re.compile(r"\s*how (?:do|can|should|would) i\b(?!.*\bmy\b)", re.IGNORECASE)
_BEFORE_A_SENTENCE = ".!?:\"'“‘("

_COMMON, _NEVER_A_NAME, _RARE, _NAME = 7.0, 9.0, 10.0, 15.0  # rarities
_LEAST_WEIGHT = 0.03


@dataclass(frozen=True)
class Word:
    start: int
    spellings: tuple[tuple[int, ...], ...]  # its token ids: as typed, in other cases, and with no space before
    rarity: float  # in nats
    is_name: bool  # a proper noun, or anything with a digit


def weight(rarity: Tensor) -> Tensor:
    """How much words say: next to nothing if as frequent as "my" or "does", nearly 1 if as rare as "dog"."""
    return ((rarity.float() - _COMMON) / (_RARE - _COMMON)).clamp(_LEAST_WEIGHT, 1) * (rarity > 0)


def words_of(text: str, tokenizer: Any, rarity: Tensor) -> list[Word]:
    words = []
    for match in _WORD.finditer(text):
        if _CONTRACTION.match(text, match.start()):
            continue
        word = match[0]
        forms = f" {word}", f" {word.lower()}", f" {word.capitalize()}", word
        ids = {form: tuple(plain_ids(tokenizer, form)) for form in dict.fromkeys(forms)}
        typed, lower = (float(rarity[list(ids[form])].sum()) for form in forms[:2])
        is_name = word[0].isupper() and lower > _NEVER_A_NAME and not _NOT_A_NAME.fullmatch(word)
        if is_name and text[: match.start()].rstrip()[-1:] in _BEFORE_A_SENTENCE:
            # Here a capital proves nothing. It must be the usual spelling, or lead an unusual word into a name.
            following = text[match.end() : match.end() + 2]
            is_name = typed < lower or (len(ids[forms[1]]) > 1 and (following.isupper() or following in ("'s", "’s")))
        is_name = is_name or any(character.isdigit() for character in word)
        nats = max(typed, _NAME) if is_name else min(typed, lower)
        words.append(Word(match.start(), tuple(form for form in ids.values() if form), nats, is_name))
    return words


def is_personal(text: str) -> bool:
    """Whether English text speaks of its own author. "How do I ...?" asks about anyone."""
    return bool(_FIRST_PERSON.search(text)) and not _HOW_TO.match(text)
