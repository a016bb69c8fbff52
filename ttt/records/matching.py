"""How one prompt matches every passage in an index, by meaning and by words. No passage's text is needed."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ttt.records.encoder import Encoder
from ttt.records.index import Index
from ttt.records.terms import SPEAKER, is_code, names, stop_terms, terms

_CHARACTERS = 1200  # of a prompt's end, which is all that selection looks at
_STOP_WORD = 0.3  # the weight of "is" or "what": in a few dozen messages they are rare, and BM25 would overrate them
_PER_NAT = 0.035  # BM25's worth in cosine: a word that one passage in 30 has adds 0.1, about the spread of cosines
_CODES = 2.0  # for having the prompt's codes, which is more than a likeness in wording can make up for
_SPK = 1.0


class Match:
    """Each array has one number for each row of the index."""

    def __init__(self, prompt: str, index: Index, encoder: Encoder | None) -> None:
        self.prompt = prompt[-_CHARACTERS:]
        self._terms, self.names = list(dict.fromkeys(terms(self.prompt))), names(self.prompt)
        counts, stops = index.counts(self._terms), stop_terms(self.prompt)
        is_content = np.array([term not in stops for term in self._terms], bool)
        weights = np.where(is_content, 1, _STOP_WORD)
        self.has = counts > 0  # [terms, rows]
        self.shared_words = self.has[is_content].sum(0)
        self.shares = weights @ self.has / (weights.sum() or 1)  # of the prompt's words
        codes = self.has[np.array([is_code(term) for term in self._terms], bool)]
        self.codes = codes.sum(0) / (len(codes) or 1)

        self.cosines, self.personal = np.zeros(len(index), np.float32), 0.0
        if encoder:
            vector, self.personal = encoder.query(self.prompt)
            self.cosines = index.cosines(vector)
        weights[np.array([term == SPEAKER for term in self._terms], bool)] = _SPK  # "I" says whose fact is meant
        self.scores = self.cosines + _PER_NAT * weights @ index.bm25(counts) + _CODES * self.codes

    def having(self, wanted: Collection[str]) -> NDArray[np.bool_]:
        """Which rows have all of these terms of the prompt."""
        return self.has[np.array([term in wanted for term in self._terms], bool)].all(0)
