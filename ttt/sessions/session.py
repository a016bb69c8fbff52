"""One user's memory on a shared model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from ttt.config import is_count
from ttt.drift import log_probabilities
from ttt.errors import ConfigError
from ttt.prompts import Message, chat_ids, continue_text, fits, plain_prompt_ids, require_fits
from ttt.sessions.binding import conditions
from ttt.sessions.guard import Guard
from ttt.sessions.policy import Hook, Proposal
from ttt.sessions.reads import SessionStream, require_writable
from ttt.sessions.receipts import Receipt
from ttt.sessions.residency import Residency
from ttt.sessions.statistics import Statistics
from ttt.sessions.timeline import Erasable, SessionHistory, id_of, require_source, require_text
from ttt.sessions.views import Views
from ttt.storage import NOW, Journal, Point, StaleError, Write
from ttt.tokens import checked_ids, encode, plain_ids
from ttt.writers import ALGORITHM


@dataclass(frozen=True)
class Answer:
    text: str
    write_ids: list[str]  # the writes whose Δ gave it: the selected record's first, then the chained ones
    state: str  # the point in history, which `revert` and `at` accept

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Session(SessionHistory):
    """Get one from `Store.session`. Each call sees what other threads and processes have changed.

    Where a call takes `at`, that is a snapshot, a write's id, an answer's `state`, a time, "clean" or "now".
    """

    def __init__(
        self,
        journal: Journal,
        lm: Any,
        tokenizer: Any,
        statistics: Statistics,
        keep_text: bool | None,
        hook: Hook | None = None,
        residency: Residency | None = None,
    ) -> None:
        super().__init__(journal)
        self.keep_text: bool = journal.binding["keep_text"] if keep_text is None else keep_text
        self._residency = residency or Residency()
        self.views = Views(journal, lm, tokenizer, statistics, self._residency)  # what `ttt.audit` works on
        self._lm, self._tokenizer = lm, tokenizer
        self._guard = Guard(journal, lm, tokenizer, hook)

    def remember(self, text: str, *, source: str | None = None, keep_text: bool | None = None) -> Write:
        """Write each sentence as a record. Its Δ is used only for prompts that are about it."""
        text, source = require_text(text), require_source(source)
        proposal = Proposal(self.name, "records", text, source, len(plain_ids(self._tokenizer, text)))
        quarantine = self._guard.screen(proposal, self._keeps(keep_text))
        with self.views.running():
            recorder = self.views.recorder()
            records = recorder.write(text)
            self._guard.check_records(proposal, recorder, records)
        return self._journal.append(
            "records",
            text=text if self._keeps(keep_text) else None,
            source=source,
            tokens=len(records.values),
            meta={"algorithm": ALGORITHM} | conditions(self._lm) | {"spans": len(records.lengths)},
            payload=records.to_bytes(),
            quarantine=quarantine,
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
        stream = self.stream(window, keep_text=keep_text)
        proposal = Proposal(self.name, "chained", text, source, len(ids))
        if self._guard.screen(proposal, self._keeps(keep_text)):
            return self.views.chain.append(ids, None, [], window, text=text, source=source)
        while True:
            with suppress(StaleError):  # another writer got there first, so read on top of its write
                stream.read(ids)
                return stream.commit_screened(proposal)
            stream = self.stream(window, keep_text=keep_text)

    def stream(self, window: int | None = 256, *, keep_text: bool | None = None) -> SessionStream:
        """A `Stream` that starts from the session's chained Δ. Its `commit()` keeps what it learned."""
        with self.views.running():
            return SessionStream(self.views.chain, self._tokenizer, window, self._keeps(keep_text), self._guard)

    def approve(self, write: str | Write) -> Write:
        """Put a quarantined write in force, as the newest. A read is made now, and held to the policy's limits."""
        found, chain = self._journal.get(id_of(write)), self.views.chain
        if not found.quarantined or found.kind == "records":
            return super().approve(found)
        proposal = Proposal(self.name, "chained", found.text or "", found.source, found.tokens)
        while True:
            with suppress(StaleError), self.views.running():
                after, before = chain.current()
                weights = chain.replay(before, found.id)
                self._guard.check_chained(proposal, before.deltas, weights.deltas)
                return chain.approve(found.id, weights, after)

    def ask(
        self,
        question: str,
        max_new_tokens: int = 64,
        *,
        history: Sequence[Message] = (),
        on_text: Callable[[str], None] | None = None,
        at: Point = NOW,
        records: int = 1,
        **generate: Any,
    ) -> Answer:
        """Answer through the chat template, after the latest turns of `history` that fit. Nothing is written.

        Greedy unless other keywords for `generate()` say otherwise. `on_text` gets the reply as it comes.
        With `records` above 1, it goes on to further records that share a rare word with the question or the reply.
        """
        question = require_text(question, "question")
        ids = chat_ids(self._tokenizer, question, history)
        while history and not fits(self._lm, len(ids), max_new_tokens):
            ids = chat_ids(self._tokenizer, question, history := history[2:])
        return self._answer(question, ids, True, max_new_tokens, on_text, at, records, generate)

    def complete(
        self,
        prompt: str,
        max_new_tokens: int = 8,
        *,
        on_text: Callable[[str], None] | None = None,
        at: Point = NOW,
        records: int = 1,
        **generate: Any,
    ) -> Answer:
        """Continue a plain text. The answer holds only the continuation. Otherwise like `ask`."""
        prompt = require_text(prompt, "prompt")
        ids = plain_prompt_ids(self._tokenizer, prompt)
        return self._answer(prompt, ids, False, max_new_tokens, on_text, at, records, generate)

    def log_probability(
        self, prompt: str, answer: str | Sequence[int], *, chat: bool = False, at: Point = NOW
    ) -> float:
        """The summed log-probability of an answer, as text or token ids, under the Δ that the prompt gets."""
        prompt, vocabulary = require_text(prompt, "prompt"), self._lm.config.vocab_size
        ids = self.views.prompt_ids(prompt, chat)
        if isinstance(answer, str):
            answer = plain_ids(self._tokenizer, require_text(answer, "answer"))
        require_fits(self._lm, len(ids), max(len(answer), 1))
        with self.views.running():
            deltas, _ = self.views.select(self.views.at(at), prompt, ids, chat)
            return float(log_probabilities(self._lm, ids, checked_ids(answer, vocabulary).tolist(), deltas).sum())

    def deltas(self, prompt: str | None = None, *, chat: bool = False, at: Point = NOW) -> dict[int, Tensor]:
        """The {layer: fp32 Δ} that `complete`, or with `chat` that `ask`, gives this prompt; {} if none.

        With no prompt, the chained writes' Δ, which every prompt gets.
        """
        prompt = None if prompt is None else require_text(prompt, "prompt")
        with self.views.running():
            deltas = (view := self.views.at(at, records=prompt is not None)).deltas
            if prompt is not None:
                deltas, _ = self.views.select(view, prompt, self.views.prompt_ids(prompt, chat), chat)
            return {layer: delta.clone() for layer, delta in deltas.items()}

    def merged_deltas(self, *, at: Point = NOW) -> dict[int, Tensor]:
        """All writes in force as one Δ for every prompt. It recalls far less than selection does."""
        with self.views.running():
            return self.views.merged(self.views.at(at))

    def branch(self, name: str, *, at: Point = NOW) -> "Session":
        """Fork a new session from a point. It gets the policy, the hook, and copies of the writes in force there."""
        self._journal.branch(name, at)
        model = self._lm, self._tokenizer, self.views.statistics
        return Session(self._journal.relative(name), *model, self.keep_text, self._guard.hook, self._residency)

    def forget(
        self,
        write: Erasable,
        *,
        cascade: bool = False,
        branches: bool = False,
        dry_run: bool = False,
        replay: bool = False,
    ) -> Receipt:
        """Like `SessionHistory.forget`. With `replay`, the later reads in force are replayed now, not when needed."""
        receipt = super().forget(write, cascade=cascade, branches=branches, dry_run=dry_run)
        if dry_run or not (replay and receipt.stale):
            return receipt
        with self.views.running():
            in_force = set(self.views.at(records=False).chained)
        replayed, stale = ([id for id in receipt.stale if (id in in_force) == done] for done in (True, False))
        return replace(receipt, replayed=replayed, stale=stale, digest=self._journal.revision())

    def _keeps(self, keep_text: bool | None) -> bool:
        return self.keep_text if keep_text is None else keep_text

    def _answer(
        self,
        prompt: str,
        ids: list[int],
        chat: bool,
        max_new_tokens: int,
        on_text: Callable[[str], None] | None,
        at: Point,
        records: int,
        generate: dict[str, Any],
    ) -> Answer:
        if not is_count(records, 1):
            raise ConfigError(f"`records` must be a whole number, at least 1; got {records!r}.")
        with self.views.running():
            require_fits(self._lm, len(ids), max_new_tokens)
            if (view := self.views.at(at)).index is not None and records > 1:
                limits = {"records": records, "max_new_tokens": max_new_tokens}
                text, write_ids = self.views.follow(view, prompt, ids, chat, limits, on_text, generate)
            else:
                deltas, write_ids = self.views.select(view, prompt, ids, chat)
                text = continue_text(self._lm, self._tokenizer, ids, deltas, max_new_tokens, on_text, generate)
        return Answer(text.strip() if chat else text, write_ids, view.point)


def views_of(session: SessionHistory) -> Views:
    if not isinstance(session, Session):
        raise ConfigError("This needs a session on its model. Open it with `store.session(name, model, tokenizer)`.")
    return session.views
