"""Whether a passage fits a prompt, and whether a later passage takes its place."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ttt.records.judge import Judge
from ttt.records.matching import Match
from ttt.records.terms import names, terms

_PERSONAL, _WORD, _RELATED = 0.15, 0.06, 0.375
_BY_WORDS = 0.5
_CONFLICT, _EXCUSE, _STRANGER = 2.5, 6.5, 3
_CORRECTS = 0.7
_CHANGE = "Something has changed."


@dataclass(frozen=True)
class Candidate:
    row: int
    age: int
    embedding: Tensor
    text: str | None


def is_related(match: Match, candidate: Candidate) -> bool:
    row = candidate.row
    if match.codes[row]:
        return True
    words = _WORD * min(match.shared_words[row], 3)
    if not candidate.embedding.any():
        return match.shares[row] + 2 * words > _BY_WORDS
    return match.cosines[row] + _PERSONAL * match.personal + words > _RELATED


def is_near_miss(match: Match, candidate: Candidate, judge: Judge | None) -> bool:
    row, text = candidate.row, candidate.text
    if match.codes[row]:
        return False
    strangers = [name for name in match.names if not match.having(name).any()]
    if text and any(_are_namesakes(name, other) for name in strangers for other in names(text)):
        return True
    lacking = sum(not match.having([term])[row] for name in strangers for term in name)
    conflict = judge.contradicts(text, match.prompt) if judge and text else 0
    return conflict + _STRANGER * lacking > _CONFLICT + _EXCUSE * match.shares[row]


def restates(match: Match, old: Candidate, new: Candidate) -> bool:
    return _is_parallel(old, new) and bool(np.all(match.has[:, new.row] >= match.has[:, old.row]))


def corrects(match: Match, old: Candidate, new: Candidate, judge: Judge | None) -> bool:
    if not (judge and old.text and new.text):
        return False
    change = judge.implies(new.text, _CHANGE)
    return (
        change + judge.contradicts(old.text, new.text) / 3 - judge.contradicts(new.text, match.prompt) / 2 > _CORRECTS
    )


def _is_parallel(old: Candidate, new: Candidate) -> bool:
    before, after = set(terms(old.text or "")), set(terms(new.text or ""))
    return 2 * len(before & after) > max(len(before), len(after))


def _are_namesakes(one: frozenset[str], other: frozenset[str]) -> bool:
    """As "Mira Okafor" and "Mira Duval" are, and "Mira" and "Mira Duval" are not."""
    return bool(one & other and one - other and other - one)
