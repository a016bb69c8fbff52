"""Choose the record for a prompt, or none. This is retrieval, over the records' values and keys.

A value is a token's direction, so a prompt's words can be compared with it. Nothing here takes a
statistic over a session's records, so one record's score does not depend on another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ttt.records.records import Recorder, Records
from ttt.records.spans import split_spans
from ttt.records.words import Word, is_personal, is_question, weight, words_of
from ttt.tokens import plain_ids

_SENTENCES, _CHARACTERS = 3, 1200  # of a prompt's end, which is all that selection looks at
_IDENTICAL, _SAME_WORD, _RELATED = 0.95, 0.7, (0.2, 0.55)  # cosines; the last from no support to full
_TELLING = 0.3  # the weight from which a word says something
_FUNCTION_WORD = 6.5  # the rarity of "is" or "in" is below this, and that of "work" above
_LEADING = 3  # tokens that open a span
_COVER, _ANCHORED_COVER = 0.6, 0.4  # the share of a sentence that a record must support
_CANDIDATES, _KEY_WEIGHT, _DETOUR = 32, 0.5, 0.05
_TIE, _RESTATED_TIE, _RESTATED = 0.005, 0.2, 0.3
_VERBATIM, _NOVEL = 0.8, 16.0


@dataclass(frozen=True)
class Choice:
    number: int  # of the span, in the index
    write_id: str
    span: Records
    first: int  # the span's token with which to go on


def parse(recorder: Recorder, prompt: str) -> tuple[list[str], list[list[Word]]]:
    """The sentences of a prompt that selection looks at, and the words of each."""
    sentences = split_spans(prompt[-_CHARACTERS:])[-_SENTENCES:]
    return sentences, words_of(sentences, recorder.tokenizer, recorder.lexicon.rarity, compounds=True)


class Index:
    """The records in force, oldest write first."""

    def __init__(self, writes: dict[str, Records]) -> None:
        self.writes = writes
        parts = list(writes.values())
        self.directions, self.codes = _distinct(torch.cat([records.values for records in parts]))
        self.named = torch.cat([records.named for records in parts])
        self.personal = torch.cat([records.personal for records in parts])
        self.origins = [(age, id, i) for age, id in enumerate(writes) for i in range(len(writes[id].lengths))]
        lengths = torch.cat([records.lengths for records in parts])
        self.owner, self.edges = torch.repeat_interleave(lengths), [0, *lengths.cumsum(0).tolist()]
        weights = weight(torch.cat([records.rarities for records in parts]))
        self.leading = torch.arange(len(self.owner)) - torch.searchsorted(self.owner, self.owner) < _LEADING
        self.content = torch.zeros(len(self.origins)).index_add_(0, self.owner, weights)

    def nbytes(self) -> int:
        own = self.directions, self.codes, self.owner
        return sum(tensor.nbytes for tensor in own) + sum(records.nbytes() for records in self.writes.values())

    def select(self, recorder: Recorder, prompt: str, cue: Callable[[], Tensor] | None) -> Choice | None:
        """`cue` gives the key at the prompt's last token, if the answer is to continue it mid-sentence."""
        sentences, parsed = parse(recorder, prompt)
        words = [word for sentence in parsed for word in sentence]
        if not words:
            return None
        found = self.find(recorder, words)  # [tokens, words]
        match = self.best_in_each(found)  # [spans, words]
        sizes = [len(sentence) for sentence in parsed]
        matches, leads = match.split(sizes, 1), self.best_in_each(found * self.leading[:, None]).split(sizes, 1)
        for at in reversed(range(len(sentences))):
            passed = self._gate(sentences[at], parsed[at], matches[at], leads[at])
            if passed.any() or (is_question(sentences[at]) and any(word.is_name for word in parsed[at])):
                break
        if not passed.any():
            return None

        # The gate has dealt with names, and the other words tell one fact about them from another.
        is_name = torch.tensor([word.is_name for word in words])
        rarities = torch.tensor([word.rarity for word in words])
        weights = weight(rarities) * torch.where(is_name, 0.1, 1.0)
        scores = (match @ weights / weights.sum()).masked_fill(~passed, -torch.inf)
        ranked = scores.argsort(stable=True).flip(0)[: min(int(passed.sum()), _CANDIDATES)].tolist()
        spans = self.spans(ranked)
        places = {i: found[self.edges[i] : self.edges[i + 1]] for i in ranked}
        closeness = {} if cue is None else _closeness(recorder, cue(), spans)
        possessive = recorder.lexicon.directions(recorder.lm, torch.tensor(plain_ids(recorder.tokenizer, "'s")[:1]))[0]
        detour = {i: _is_about_a_relative(spans[i], places[i], possessive) for i in ranked}
        total = {i: float(scores[i]) - _DETOUR * detour[i] for i in ranked}
        for i, cosines in closeness.items():
            total[i] += _KEY_WEIGHT * float(cosines.max())

        best = max(ranked, key=total.__getitem__)
        beside_names = (places[best] * is_name).amax(1) < _SAME_WORD
        needed = (match[best] >= _IDENTICAL) & (rarities > _FUNCTION_WORD)
        ties = [
            i
            for i in ranked
            if total[best] - total[i] <= _margin(spans[best], beside_names, spans[i])
            and (match[i, needed] >= _RELATED[1]).all()
            and detour[i] <= detour[best]
        ]
        chosen = max(ties, key=lambda i: (self.origins[i][0], total[i], -i))  # the newest write's best span
        first = _continuation(spans[chosen], closeness[chosen], places[chosen]) if closeness else 0
        return Choice(chosen, self.origins[chosen][1], spans[chosen], first)

    def spans(self, wanted: list[int]) -> dict[int, Records]:
        spans: dict[int, Records] = {}
        for id, group in groupby(sorted(wanted), lambda i: self.origins[i][1]):
            own = list(group)
            spans.update(zip(own, self.writes[id].spans([self.origins[i][2] for i in own]), strict=True))
        return {i: spans[i] for i in wanted}

    def best_in_each(self, found: Tensor) -> Tensor:
        """From what `find` gives to each word's best match in each span: [spans, words]."""
        owners = self.owner[:, None].expand_as(found)
        return found.new_zeros(len(self.origins), found.shape[1]).scatter_reduce_(0, owners, found, "amax")

    def find(self, recorder: Recorder, words: list[Word]) -> Tensor:
        """How well each word matches the records' tokens from each position on: [tokens, words]."""
        ids = sorted({token for word in words for spelling in word.spellings for token in spelling})
        directions = recorder.lexicon.directions(recorder.lm, torch.tensor(ids))
        cosines = dict(zip(ids, (directions @ self.directions.mT).index_select(1, self.codes), strict=True))
        found = torch.zeros(len(words), len(self.codes))
        for row, word in zip(found, words, strict=True):
            for spelling in word.spellings:
                if (count := len(row) - len(spelling) + 1) > 0:
                    run = torch.stack([cosines[token][j : j + count] for j, token in enumerate(spelling)])
                    inside = self.owner[:count] == self.owner[-count:]
                    # A name must match in every token. Halfway to that lets other words differ in their ending.
                    is_exact = word.is_name or word.is_compound
                    score = run.amin(0) if is_exact else (run.amin(0) + run.mean(0)) / 2
                    if is_exact and len(spelling) > 1:
                        score = score * (score > _IDENTICAL)  # letters and digits resemble each other
                    row[:count] = torch.maximum(row[:count], score * inside)
        return found.mT

    def _gate(self, sentence: str, words: list[Word], match: Tensor, leads: Tensor) -> Tensor:
        """Which records are about this sentence: they have all its names, and support most of the rest."""
        is_name = torch.tensor([word.is_name for word in words], dtype=torch.bool)
        is_compound = torch.tensor([word.is_compound for word in words], dtype=torch.bool)
        weights = weight(torch.tensor([word.rarity for word in words])) * ~is_compound  # its parts are counted
        evidence = _support(match) @ weights
        cover = evidence / weights.sum().clamp(min=_TELLING)  # a sentence of common words asks for nothing
        if is_name.any():
            return (match[:, is_name] >= _SAME_WORD).all(1) & (cover >= _ANCHORED_COVER)
        # One shared word is not enough for a record that is mostly about something else, unless it opens with it.
        is_subject = _support(leads) @ weights >= _COVER * weights.sum()
        passed = (cover >= _COVER) & (is_subject | (evidence >= (self.content / 3).clamp(max=1.5)))
        passed |= (match[:, is_compound] >= _IDENTICAL).any(1) & (cover >= _ANCHORED_COVER)
        if is_personal(sentence):
            return torch.where(self.personal, evidence >= _ANCHORED_COVER * weights.sum(), passed & ~self.named)
        return passed


def _distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of `values`, in fp32, and which of them each row is. A 64-bit hash tells them apart."""
    words = F.pad(values, (0, -values.shape[1] % 4)).view(torch.int64)
    odd = torch.randint(2**62, words.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    hashes, codes = (words * odd).sum(1).unique(return_inverse=True)
    rows = torch.empty_like(hashes).scatter_(0, codes, torch.arange(len(codes)))
    return values[rows].float(), codes


def _is_about_a_relative(span: Records, found: Tensor, possessive: Tensor) -> bool:
    """Whether "'s" and another word stand between the prompt's words, as "brother" in "Mira's brother lives"."""
    matched = _support(found.amax(1)) >= 0.5
    if not matched.any():
        return False
    between = slice(int(matched.nonzero()[0]), int(matched.nonzero()[-1]))
    others = (weight(span.rarities) * ~matched)[between]
    return bool((others >= _TELLING).any() and (span.values[between].float() @ possessive >= _IDENTICAL).any())


def _support(match: Tensor) -> Tensor:
    low, high = _RELATED
    return ((match - low) / (high - low)).clamp(0, 1)


def _closeness(recorder: Recorder, cue: Tensor, spans: dict[int, Records]) -> dict[int, Tensor]:
    """The whitened cosine between the prompt's last key and each span's key at each token."""
    keys = torch.cat([cue.float()[None], *(span.keys[:][:, 0].to(cue.device).float() for span in spans.values())])
    spread = keys @ recorder.inverse
    norms = (spread * keys).sum(-1).clamp(min=1e-20).sqrt()
    cosines = (spread[1:] @ keys[0] / (norms[1:] * norms[0])).cpu()
    return dict(zip(spans, cosines.split([len(span.values) for span in spans.values()]), strict=True))


def _margin(best: Records, beside_names: Tensor, other: Records) -> float:
    """How far `other` may trail and still tie. Further if it restates `best`, as a changed fact does."""
    weights = weight(best.rarities) * beside_names
    shared = (best.values.float() @ other.values.float().mT).amax(1) >= _SAME_WORD
    return _RESTATED_TIE if weights[shared].sum() >= _RESTATED * weights.sum() else _TIE


def _continuation(span: Records, closeness: Tensor, found: Tensor) -> int:
    """The token that follows the prompt: after the likest key, best at a word that the prompt lacks."""
    if len(closeness) == 1:
        return 0
    if closeness[:-1].max() >= _VERBATIM:
        return int(closeness[:-1].argmax()) + 1
    novelty = (span.rarities.float() / _NOVEL).clamp(max=1) ** 2 * (1 - _support(found.amax(1)))
    return int((torch.cat([closeness.new_zeros(1), closeness[:-1]]) + novelty).argmax())
