"""One user's memory on a shared model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ttt.errors import ConfigError
from ttt.memory.binding import binding_of, circumstances, require_same
from ttt.memory.chained import Chain, SessionStream, require_writable
from ttt.memory.history import SessionHistory, require_source, require_text
from ttt.memory.prompts import Message, chat_ids, continue_text, fits, plain_prompt_ids, require_fits
from ttt.memory.recalling import recall
from ttt.memory.records import Recorder, Records
from ttt.memory.selection import Index
from ttt.memory.statistics import Statistics
from ttt.modeling.patching import own_pass, patch_of
from ttt.storage import Forgotten, Journal, StaleError, Write
from ttt.tokens import encode


@dataclass(frozen=True)
class Answer:
    text: str
    write_ids: list[str]  # the writes whose Δ gave it: the selected record's first, then the chained ones
    state: str  # the point in history, which `revert` accepts

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Session(SessionHistory):
    """Get one from `Store.session`. Each call sees what other threads and processes have changed."""

    def __init__(
        self, journal: Journal, lm: Any, tokenizer: Any, statistics: Statistics, keep_text: bool | None
    ) -> None:
        super().__init__(journal)
        self.keep_text: bool = journal.binding["keep_text"] if keep_text is None else keep_text
        self._lm, self._tokenizer, self._patch = lm, tokenizer, patch_of(lm)
        self._statistics = statistics
        self._chain = Chain(journal, lm, lambda: statistics.prior(journal, lm))
        self._index: Index | None = None

    def remember(self, text: str, *, source: str | None = None, keep_text: bool | None = None) -> Write:
        """Write each sentence as a record. Its Δ is used only for prompts that are about it."""
        text, source = require_text(text), require_source(source)
        with self._running():
            records = self._recorder().write(text)
        return self._journal.append(
            "records",
            text=text if self._keeps(keep_text) else None,
            source=source,
            tokens=len(records.values),
            meta=circumstances(self._lm) | {"spans": len(records.lengths)},
            payload=records.to_bytes(),
        )

    def read(
        self, text: str, *, source: str | None = None, keep_text: bool | None = None, window: int | None = 256
    ) -> Write:
        """Adapt to a text by the model's rule, on top of earlier reads. Its Δ is used for every prompt.

        The learned rule writes whole chunks only; `write.meta["unwritten"]` counts the tokens left over.
        """
        text, source = require_text(text), require_source(source)
        ids = encode(self._tokenizer, text)
        require_writable(self._lm, len(ids))
        while True:
            stream = self.stream(window, keep_text=keep_text)
            with suppress(StaleError):  # another writer got there first, so read on top of its write
                stream.read(ids)
                return stream.commit_as(text, source)

    def stream(self, window: int | None = 256, *, keep_text: bool | None = None) -> SessionStream:
        """A `Stream` that starts from the session's chained Δ. Its `commit()` keeps what it learned."""
        with self._running():
            return SessionStream(self._chain, self._tokenizer, window, self._keeps(keep_text))

    def ask(
        self,
        question: str,
        max_new_tokens: int = 64,
        *,
        history: Sequence[Message] = (),
        on_text: Callable[[str], None] | None = None,
        **generate: Any,
    ) -> Answer:
        """Answer through the chat template, after the latest turns of `history` that fit. Nothing is written.

        Greedy unless other keywords for `generate()` say otherwise. `on_text` gets the reply as it comes.
        """
        question = require_text(question, "question")
        ids = chat_ids(self._tokenizer, question, history)
        while history and not fits(self._lm, len(ids), max_new_tokens):
            ids = chat_ids(self._tokenizer, question, history := history[2:])
        return self._answer(question, ids, True, max_new_tokens, on_text, generate)

    def complete(
        self,
        prompt: str,
        max_new_tokens: int = 8,
        *,
        on_text: Callable[[str], None] | None = None,
        **generate: Any,
    ) -> Answer:
        """Continue a plain text. The answer holds only the continuation. Otherwise like `ask`."""
        prompt = require_text(prompt, "prompt")
        return self._answer(prompt, plain_prompt_ids(self._tokenizer, prompt), False, max_new_tokens, on_text, generate)

    def deltas(self, prompt: str | None = None, *, chat: bool = False) -> dict[int, Tensor]:
        """The {layer: fp32 Δ} that `complete`, or with `chat` that `ask`, gives this prompt; {} if none.

        With no prompt, the chained writes' Δ, which every prompt gets.
        """
        ids = []
        if prompt is not None:
            prompt = require_text(prompt, "prompt")
            ids = chat_ids(self._tokenizer, prompt, ()) if chat else plain_prompt_ids(self._tokenizer, prompt)
        with self._running():
            return {layer: delta.clone() for layer, delta in self._deltas(prompt, ids, chat)[0].items()}

    def merged_deltas(self) -> dict[int, Tensor]:
        """All writes in force as one Δ for every prompt. It recalls far less than selection does."""
        with self._running():
            self._chain.current()
            with self._journal.lock():
                deltas, index = self.deltas(), self._current_index()
            if index is None:
                return deltas
            recorder = self._recorder()
            return _plus(deltas, recorder.layer, recorder.merged(list(index.writes.values())))

    def forget(self, write: str | Write, *, cascade: bool = False) -> Forgotten:
        with self._journal.lock():
            forgotten = super().forget(write, cascade=cascade)
            self._chain.drop()
            self._current_index(load=False)
        return forgotten

    forget.__doc__ = SessionHistory.forget.__doc__

    def _keeps(self, keep_text: bool | None) -> bool:
        return self.keep_text if keep_text is None else keep_text

    @contextmanager
    def _running(self) -> Iterator[None]:
        if getattr(self._lm, "_ttt", None) is not self._patch:
            raise ConfigError("The model was unpatched after this session was opened. Open it again.")
        require_same(self.name, self.binding, binding_of(self._lm, self._tokenizer))  # adapters can be switched
        with own_pass(self._lm):
            yield

    def _recorder(self) -> Recorder:
        prior = self._statistics.prior(self._journal, self._lm)
        return Recorder(self._lm, self._tokenizer, prior, self._statistics.lexicon(self._journal, self._lm))

    def _current_index(self, *, load: bool = True) -> Index | None:
        """The records in force. Without `load`, only let go of those that no longer are."""
        ids, held = self._journal.ids("records"), self._index.writes if self._index else {}
        if ids != list(held):
            self._index = None
            wanted = [id for id in ids if load or id in held]
            writes = {id: held.get(id) or Records.from_bytes(self._journal.payload(id)) for id in wanted}
            self._index = Index(writes) if writes else None
        return self._index

    def _deltas(self, prompt: str | None, ids: list[int], chat: bool) -> tuple[Mapping[int, Tensor], list[str], str]:
        self._chain.current()  # any replay happens here, outside the lock
        with self._journal.lock():
            (chained, weights), point = self._chain.current(), self._journal.point()
            index = None if prompt is None else self._current_index()
        if prompt is None or index is None:
            return weights.deltas, list(chained), point
        recorder = self._recorder()
        found = recall(index, recorder, prompt, ids, chat)
        if found is None:
            return weights.deltas, list(chained), point
        return _plus(weights.deltas, recorder.layer, found.delta), [found.write_id, *chained], point

    def _answer(
        self,
        prompt: str,
        ids: list[int],
        chat: bool,
        max_new_tokens: int,
        on_text: Callable[[str], None] | None,
        generate: dict[str, Any],
    ) -> Answer:
        with self._running():
            require_fits(self._lm, len(ids), max_new_tokens)
            deltas, write_ids, point = self._deltas(prompt, ids, chat)
            text = continue_text(self._lm, self._tokenizer, ids, deltas, max_new_tokens, on_text, generate)
        return Answer(text.strip() if chat else text, write_ids, point)


def _plus(deltas: Mapping[int, Tensor], layer: int, delta: Tensor) -> dict[int, Tensor]:
    return {**deltas, layer: deltas[layer] + delta if layer in deltas else delta}
