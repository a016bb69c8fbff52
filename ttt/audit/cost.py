"""What it costs to put all of a session's writes in one Δ: recall of its own sentences, and drift."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ttt.drift import Drift, log_probabilities
from ttt.records.spans import split_spans
from ttt.sessions.views import View, Views
from ttt.tokens import plain_ids

_SURPRISE = 4.0  # nats, from which the base model cannot be said to guess a word
_RECALLED = math.log(0.5)  # an answer more likely than all others together is the greedy one


@dataclass(frozen=True)
class Cost:
    """`session` is with selection, as the session answers; `merged` is with the exported weights."""

    sentences: int  # sampled from those that were remembered
    recall: dict[str, int]  # how many of them write_off, session and merged complete
    drift: dict[str, float]  # the rise in loss on the probe text over write_off's, in nats a token
    unchecked: list[str]  # remembered with no text kept, so not asked about


def measure(views: Views, view: View, merged: Mapping[int, Tensor], samples: int) -> Cost:
    """Call it inside `views.running()`."""
    facts = [write for write in views.journal.log(at=view.point) if write.kind == "records"]
    sentences = list(dict.fromkeys(span for write in facts for span in split_spans(write.text or "") if " " in span))
    sentences = random.Random(0).sample(sentences, min(samples, len(sentences)))
    recall = dict.fromkeys(("write_off", "session", "merged"), 0)
    for prompt, answer in (_question(views, sentence) for sentence in sentences):
        ids = views.prompt_ids(prompt, False)
        for arm, deltas in zip(recall, ({}, views.select(view, prompt, ids, False)[0], merged), strict=True):
            recall[arm] += bool(log_probabilities(views.lm, ids, answer, deltas).sum() > _RECALLED)
    probe = Drift(views.lm, views.tokenizer)
    selected = {prompt: views.select(view, prompt, ids, False)[0] for prompt, ids in probe.prompts.items()}
    drift = {"session": probe.of_each({key: own for key, own in selected.items() if own}), "merged": probe.of(merged)}
    return Cost(len(sentences), recall, drift, [write.id for write in facts if write.text is None])


def _question(views: Views, sentence: str) -> tuple[str, list[int]]:
    """The sentence up to its last word that the base model would not guess, and that word's tokens."""
    words = sentence.split()
    pieces = [
        plain_ids(views.tokenizer, f" {word.rstrip('.,;:!?') if word is words[-1] else word}") for word in words[1:]
    ]
    rest = [token for piece in pieces for token in piece]
    scores = log_probabilities(views.lm, views.prompt_ids(words[0], False), rest, {}).split([len(p) for p in pieces])
    hard = [place for place, own in enumerate(scores) if own.sum() < -_SURPRISE and 2 * place >= len(pieces) - 1]
    place = max(hard, default=len(pieces) - 1)
    return " ".join(words[: place + 1]), pieces[place]
