"""The words of a prompt or a span: how much each says, and which ones name somebody or something."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ttt.tokens import AS_TEXT, tokenize

# Scripts that are written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])+")
_COMPOUND = re.compile(r"(?<![\w-])\w++(?:[-/.@]\w++)++")
_CONTRACTION = re.compile(r"(?<=\w['’])(?:s|t|m|d|re|ve|ll)\b")
_FIRST_PERSON = re.compile(r"\b(?:I|[Mm]y|[Mm]ine)\b|\bi\b(?!\.)")
_NOT_A_NAME = re.compile(
    r"I|My|The|It|That|There|Here|He|She|Let|Question|Answer|"
    r"What|Who|Whom|Whose|Where|When|Which|Why|How|Do|Does|Did|Is"
)
_GREETING = re.compile(r"\s*(?:hi|hey|hello|ok|okay|thanks|please|sorry)\b[\w ]{0,20},", re.IGNORECASE)
_HOW_TO = re.compile(r"\s*how (?:do|can|should|would) i\b(?!.*\bmy\b)", re.IGNORECASE)
_BEFORE_A_SENTENCE = ".!?:\"'“‘(¿¡"

_COMMON, _NEVER_A_NAME, _RARE, _NAME = 7.0, 9.0, 10.0, 15.0  # rarities
_LEAST_WEIGHT = 0.03


@dataclass(frozen=True)
class Word:
    start: int
    spellings: tuple[tuple[int, ...], ...]  # its token ids: as typed, in other cases, and with no space before
    rarity: float  # in nats
    is_name: bool  # a proper noun, or anything with a digit
    is_compound: bool = False  # words joined into one term, as in "north-gate" or "ana@example.org"

    @property
    def is_identifier(self) -> bool:
        """Whether it is rare enough to single out what a text is about. A lone digit or a common name is not."""
        return self.rarity > _NAME


def weight(rarity: Tensor) -> Tensor:
    """How much words say: next to nothing if as frequent as "my" or "does", nearly 1 if as rare as "dog"."""
    return ((rarity.float() - _COMMON) / (_RARE - _COMMON)).clamp(_LEAST_WEIGHT, 1) * (rarity > 0)


def words_of(texts: Sequence[str], tokenizer: Any, rarity: Tensor, *, compounds: bool = False) -> list[list[Word]]:
    """Each text's words, and then its `compounds`. A word that stands in them many times is tokenised once."""
    found = [[*_matches(text), *(_COMPOUND.finditer(text) if compounds else ())] for text in texts]
    forms = {
        word: (f" {word}", f" {word.lower()}", f" {word.capitalize()}", word)
        for word in {match[0] for matches in found for match in matches}
    }
    distinct, rarities = list({form for own in forms.values() for form in own}), rarity.numpy()
    encoded = tokenize(tokenizer, distinct, **AS_TEXT)["input_ids"] if distinct else []
    ids = {form: tuple(row) for form, row in zip(distinct, encoded, strict=True)}
    nats = {form: float(rarities[row].sum()) for form, row in zip(distinct, encoded, strict=True)}

    def described(match: re.Match[str]) -> Word:
        own = forms[match[0]]
        typed, lower = nats[own[0]], nats[own[1]]
        spellings = tuple(ids[form] for form in dict.fromkeys(own) if ids[form])
        if match.re is _COMPOUND:
            return Word(match.start(), spellings, min(typed, lower), is_name=False, is_compound=True)
        is_name = _is_name(match, typed, lower, is_unusual=len(ids[own[1]]) > 1)
        return Word(match.start(), spellings, max(typed, _NAME) if is_name else min(typed, lower), is_name)

    return [[described(match) for match in matches] for matches in found]


def _matches(text: str) -> Iterator[re.Match[str]]:
    greeting = _GREETING.match(text)
    matches = _WORD.finditer(text, greeting.end() if greeting else 0)
    return (match for match in matches if not _CONTRACTION.match(text, match.start()))


def _is_name(match: re.Match[str], typed: float, lower: float, *, is_unusual: bool) -> bool:
    """`typed` and `lower` are the word's rarity as it stands and in lower case."""
    word, text = match[0], match.string
    following = text[match.end() : match.end() + 2]
    if any(character.isdigit() for character in word):
        return True
    if _NOT_A_NAME.fullmatch(word):
        return False
    if following in ("'s", "’s") and word[0].isupper():
        return True
    if not word[0].isupper() or lower <= _NEVER_A_NAME:
        return False
    if text[: match.start()].rstrip()[-1:] not in _BEFORE_A_SENTENCE:
        return True
    # Here a capital proves nothing. It must be the usual spelling, or lead an unusual word into a name.
    return not is_question(text) and (typed < lower or (is_unusual and following.isupper()))


def is_question(text: str) -> bool:
    return text.rstrip().endswith(("?", "？", "؟"))


def is_personal(text: str) -> bool:
    """Whether English text speaks of its own author. "How do I ...?" asks about anyone."""
    return bool(_FIRST_PERSON.search(text)) and not _HOW_TO.match(text)
