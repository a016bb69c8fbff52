"""A folder of sessions. This module and `history` need no model, and import no torch."""

import os
from typing import TYPE_CHECKING, Any, overload

from ttt.memory.history import SessionHistory
from ttt.storage import Folder, Report

if TYPE_CHECKING:
    from torch import nn

    from ttt.memory.session import Session
    from ttt.memory.statistics import Statistics


class Store:
    """The sessions in one folder, which the first write creates.

    With `keep_text=False`, sessions opened here keep no text, unless a session or a write asks for it.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep_text: bool = True) -> None:
        self._folder = Folder(folder)
        self.path, self.keep_text = self._folder.path, keep_text
        self._statistics: Statistics | None = None

    def sessions(self) -> list[str]:
        """The sessions' names, sorted."""
        return self._folder.sessions()

    @overload
    def session(self, name: str) -> SessionHistory: ...

    @overload
    def session(self, name: str, model: "nn.Module", tokenizer: Any, *, keep_text: bool | None = None) -> "Session": ...

    def session(
        self, name: str, model: Any = None, tokenizer: Any = None, *, keep_text: bool | None = None
    ) -> SessionHistory:
        """Open one user's memory on a patched model. A new one reaches the disk with its first write.

        A session keeps the `keep_text` that it was created with, unless another is given here.
        Without a model, the session must exist, and offers its log, snapshots, revert and forget.
        """
        if model is None:
            return SessionHistory(self._folder.journal(name))

        from ttt.memory.binding import binding_of, require_same
        from ttt.memory.session import Session
        from ttt.memory.statistics import Statistics
        from ttt.modeling.families import causal_lm

        lm = causal_lm(model)
        binding = binding_of(lm, tokenizer) | {"keep_text": self.keep_text if keep_text is None else keep_text}
        journal = self._folder.journal(name, binding=binding)
        require_same(name, journal.binding, binding)
        if keep_text is None and not self.keep_text:
            keep_text = False
        self._statistics = self._statistics or Statistics(self._folder)
        return Session(journal, lm, tokenizer, self._statistics, keep_text)

    def delete(self, name: str) -> None:
        """Erase a session and all that it holds."""
        self._folder.delete(name)

    def verify(self, name: str | None = None) -> Report:
        """Check every file and journal entry of the store, or of one session."""
        return self._folder.verify(name)
