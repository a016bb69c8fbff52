"""An answer from several records: when the model has said one, select again with what it has said."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ttt.records.recalling import choose
from ttt.records.records import Recorder
from ttt.records.selection import Choice, Index, parse
from ttt.records.words import Word, weight, words_of
from ttt.tokens import decode

_IDENTICAL, _TELLING = 0.95, 0.5

# From a prompt's ids, a Δ for each layer and a number of tokens to the ids that follow.
Generate = Callable[[list[int], Mapping[int, Tensor], int], list[int]]


def follow(
    index: Index,
    recorder: Recorder,
    prompt: str,
    ids: list[int],
    chat: bool,
    *,
    records: int,
    max_new_tokens: int,
    generate: Generate,
) -> tuple[list[int], list[str]]:
    """The ids of an answer from up to `records` records, and the write that each came from.

    A further record must share an identifier with the prompt or with the answer so far. A chat reply
    says each one whole; a completion says only what is new in it. Each part follows the prompt
    itself, since after one number the model tends to copy that one. Call it inside `own_pass`.
    """
    asked = [word for sentence in parse(recorder, prompt)[1] for word in sentence]
    cue = recorder.keys_of([ids])[0, -1]
    new: list[int] = []
    used: list[Choice] = []
    while len(used) < records and len(new) < max_new_tokens:
        said = words_of([decode(recorder.tokenizer, new)], recorder.tokenizer, recorder.lexicon.rarity)[0]
        choice = None if used else choose(index, recorder, prompt, chat, lambda: cue)
        if (choice := choice or _linked(index, recorder, [*asked, *said], used)) is None:
            break
        first, last = (0, len(choice.span.values)) if chat else _news(index, recorder, choice, [*asked, *said])
        delta = recorder.delta(choice.span, cue, first, None).dense()
        new += generate(ids, {recorder.layer: delta}, min(last - first, max_new_tokens - len(new)))
        used.append(choice)
    return new if used else generate(ids, {}, max_new_tokens), [choice.write_id for choice in used]


def _linked(index: Index, recorder: Recorder, words: list[Word], used: list[Choice]) -> Choice | None:
    """The unused record with the rarest identifiers among `words`; of equals, the one that matches best."""
    if not any(word.is_identifier for word in words):
        return None
    match = index.best_in_each(index.find(recorder, words))
    rarities = torch.tensor([word.rarity for word in words])
    links = (match >= _IDENTICAL).float() @ (rarities * torch.tensor([word.is_identifier for word in words]))
    links[[choice.number for choice in used]] = 0
    if not links.any():
        return None
    best = int((links + match @ weight(rarities)).masked_fill(links == 0, -torch.inf).argmax())
    return Choice(best, index.origins[best][1], index.spans([best])[best], 0)


def _news(index: Index, recorder: Recorder, choice: Choice, words: list[Word]) -> tuple[int, int]:
    """The span's tokens from its first to its last word that is not among `words`, the rare ones if it has any."""
    span = choice.span
    found = index.find(recorder, words)[index.edges[choice.number] : index.edges[choice.number + 1]]
    starts = span.rarities.nonzero()[:, 0].tolist()
    rarities = span.rarities.float() * (found.amax(1) < _IDENTICAL) * (weight(span.rarities) >= _TELLING)
    fresh = [at for at in starts if rarities[at] > 0.6 * rarities.max()]
    if not fresh:
        return 0, len(span.values)
    return fresh[0], next((at for at in starts if at > fresh[-1]), len(span.values))
