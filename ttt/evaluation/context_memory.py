"""A benchmark's context as records, and the rival that puts BM25's best sentences in the prompt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ttt.modeling.prior import prior_of
from ttt.records.lexicon import Lexicon
from ttt.records.packing import rounded
from ttt.records.records import Recorder, Records, Spelt, spans_of
from ttt.records.selection import Index

_KEPT_SPANS = 200_000


class ContextMemory:
    """Writes a text as `Session.remember` does, with no store. Call it inside `own_pass`.

    With `lazy`, the model reads only the spans that selection asks for, and a span that an earlier text
    had is not parsed again. The Δ is the same within rounding, but the time is not that of `remember`.
    """

    def __init__(self, lm: Any, tokenizer: Any, *, lazy: bool) -> None:
        prior = prior_of(lm)
        self.recorder, self._lazy = Recorder(lm, tokenizer, prior, Lexicon.measure(lm, prior)), lazy
        self._spelt: dict[str, Spelt] = {}

    def index(self, text: str) -> Index | None:
        if not (spans := spans_of(text)):
            return None
        if not self._lazy:
            return Index({"context": self.recorder.write(text)})
        if len(self._spelt) > _KEPT_SPANS:
            self._spelt.clear()
        if new := [span for span in spans if span not in self._spelt]:
            self._spelt.update(zip(new, self.recorder.spell(new), strict=True))
        spelt = [self._spelt[span] for span in spans]
        unread = self.recorder.assemble(spelt, torch.empty(0, 2, self.recorder.lm.config.intermediate_size))
        return Index({"context": _Unread(**vars(unread), read=lambda wanted: self._read([spelt[i] for i in wanted]))})

    def _read(self, spans: list[Spelt]) -> list[Tensor]:
        keys = rounded(self.recorder.read_twice([span.ids for span in spans]))
        return list(keys.split([len(span.ids) for span in spans]))


@dataclass(frozen=True)
class _Unread(Records):
    """Records whose keys are computed when they are asked for."""

    read: Callable[[Sequence[int]], list[Tensor]]

    def spans(self, indices: Sequence[int]) -> list[Records]:
        return [replace(self.span(i), keys=keys) for i, keys in zip(indices, self.read(indices), strict=True)]


def retriever(texts: list[str]) -> Callable[[str, int], list[int]]:
    """For a query and a count: which of the texts are that many of BM25's best, the best first."""
    import bm25s

    def terms(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower()) or [""]

    index = bm25s.BM25()
    index.index([terms(text) for text in texts], show_progress=False)
    return lambda query, count: index.get_scores(terms(query)).argsort(kind="stable")[::-1][:count].tolist()
