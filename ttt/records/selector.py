"""Choose the passages for a prompt, or none. This is retrieval: it knows neither the language model nor the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ttt.records.encoder import Encoder, encoder_name, load_encoder
from ttt.records.entries import Entries
from ttt.records.index import Index, rarities
from ttt.records.terms import terms

_CHARACTERS = 1200  # of a prompt's end, which is all that selection looks at


@dataclass(frozen=True)
class Hit:
    write: str
    passage: int
    score: float


# Gives the text of each hit, or None where there is none to give.
Read = Callable[[Sequence[Hit]], Sequence[str | None]]


class Selector:
    """`encoder` is a model's name or folder, or "none" to select by words alone. It loads on first use."""

    def __init__(self, encoder: str | None = None, salt: str = "") -> None:
        self._name, self._salt = encoder_name(encoder), salt

    def describe(self, passages: Sequence[str]) -> Entries:
        return Entries.of(passages, self._encoder, self._salt)

    def accepts(self, entries: Entries) -> bool:
        """Whether describing the passages again would add nothing."""
        return self._encoder is None or entries.encoder == self._encoder.name

    def update(self, writes: Sequence[str], load: Callable[[str], Entries]) -> None:
        """Hold exactly these writes, the oldest first. Only those that are new to the selector are loaded."""
        self._index.update(writes, load)

    def __len__(self) -> int:
        return len(self._index)

    def nbytes(self) -> int:
        return self._index.nbytes()

    def rank(self, prompt: str, count: int) -> list[Hit]:
        """The best passages by meaning and by words, whether or not they fit."""
        if not len(self):
            return []
        prompt = prompt[-_CHARACTERS:]
        counts = self._index.counts(list(dict.fromkeys(terms(prompt))))
        scores = self._index.bm25(counts).sum(0) * 2.5 / (rarities(counts).sum() or 1)
        if self._encoder:
            scores = scores * 0.3 + self._index.cosines(self._encoder.query(prompt))
        writes, owners, passages, ages = self._index.places()
        rows = np.lexsort((-ages, -scores))[:count]
        return [Hit(writes[owners[row]], int(passages[row]), float(scores[row])) for row in rows]

    def select(self, prompt: str, read: Read, count: int = 1) -> list[Hit]:
        """Up to `count` passages that fit the prompt, the best first."""
        return [hit for hit in self.rank(prompt, count) if hit.score > (0.65 if self._encoder else 0.2)]

    @cached_property
    def _encoder(self) -> Encoder | None:
        return load_encoder(self._name)

    @cached_property
    def _index(self) -> Index:
        encoder = self._encoder
        return Index(encoder.name, encoder.model.get_embedding_dimension()) if encoder else Index("", 0)


def over(passages: Sequence[str], encoder: str | None = None) -> Callable[[str, int], list[int]]:
    """For texts in hand: a function from a prompt and a count to the numbers of the passages that are selected."""
    selector = Selector(encoder)
    selector.update([""], lambda write: selector.describe(passages))

    def read(hits: Sequence[Hit]) -> list[str]:
        return [passages[hit.passage] for hit in hits]

    return lambda prompt, count: [hit.passage for hit in selector.select(prompt, read, count)]
