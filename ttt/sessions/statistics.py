"""A store's own copy of what was measured on each model, so that no answer depends on a cache."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ttt.modeling.prior import Prior, prior_of
from ttt.records.lexicon import Lexicon
from ttt.sessions.portable import shared_keys
from ttt.storage import Folder, Journal, Kind

Measured = TypeVar("Measured", Prior, Lexicon)


class Statistics:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._loaded: dict[str, Any] = {}
        self._lock = threading.Lock()

    def prior(self, journal: Journal, lm: Any) -> Prior:
        binding = journal.binding
        kind: Kind | None = None if binding["settings"]["rule"] == "ridge" else "records"  # the writes that use it
        return self._shared(
            binding["prior"],
            Prior,
            lambda: prior_of(lm),
            lambda: journal.ids(kind),
        )

    def lexicon(self, journal: Journal, lm: Any) -> Lexicon:
        prior, key = self.prior(journal, lm), shared_keys(journal.binding)[1]
        return self._shared(key, Lexicon, lambda: Lexicon.measure(lm, prior), lambda: journal.ids("records"))

    def _shared(
        self, key: str, kind: type[Measured], measure: Callable[[], Measured], users: Callable[[], list[str]]
    ) -> Measured:
        """A file that writes depend on is never measured again: it could come out differently."""
        if key not in self._loaded or not self._folder.has_shared(key):
            make = None if users() else lambda: measure().to_bytes()
            with self._lock:
                self._loaded[key] = kind.from_bytes(self._folder.shared(key, make))
        return self._loaded[key]
