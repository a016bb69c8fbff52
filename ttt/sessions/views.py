"""What a session's writes add up to on one model, at any point of its history."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ttt.errors import ConfigError
from ttt.modeling.hooks import Probe
from ttt.modeling.patching import own_pass, patch_of
from ttt.prompts import chat_ids, continue_ids, new_text, plain_prompt_ids
from ttt.records.following import follow
from ttt.records.recalling import recall
from ttt.records.records import Recorder, Records
from ttt.records.selection import Index
from ttt.sessions.binding import binding_of, require_same
from ttt.sessions.loaded import LoadedRecords
from ttt.sessions.reads import Chain
from ttt.sessions.residency import Residency
from ttt.sessions.statistics import Statistics
from ttt.storage import NOW, Journal, Point


@dataclass(frozen=True)
class View:
    """The writes in force at one point. Nothing in it is ever changed."""

    point: str
    chained: list[str]
    deltas: Mapping[int, Tensor]  # of the chained writes
    index: Index | None  # the records, if there are any


class Views:
    """It holds the present point's tensors, and lets go of them when their writes are no longer in force."""

    def __init__(self, journal: Journal, lm: Any, tokenizer: Any, statistics: Statistics, residency: Residency) -> None:
        self.journal, self.lm, self.tokenizer, self.statistics = journal, lm, tokenizer, statistics
        self.chain = Chain(journal, lm, lambda: statistics.prior(journal, lm), residency)
        self._loaded, self._patch = LoadedRecords(journal, residency), patch_of(lm)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block in which to call anything that runs the model."""
        if getattr(self.lm, "_ttt", None) is not self._patch:
            raise ConfigError("The model was unpatched after this session was opened. Open it again.")
        given = binding_of(self.lm, self.tokenizer)
        require_same(self.journal.name, self.journal.binding, given)  # adapters can be switched
        with own_pass(self.lm):
            yield

    def recorder(self) -> Recorder:
        prior = self.statistics.prior(self.journal, self.lm)
        return Recorder(self.lm, self.tokenizer, prior, self.statistics.lexicon(self.journal, self.lm))

    def prompt_ids(self, prompt: str, chat: bool) -> list[int]:
        return chat_ids(self.tokenizer, prompt, ()) if chat else plain_prompt_ids(self.tokenizer, prompt)

    def at(self, point: Point = NOW, *, records: bool = True) -> View:
        """Without `records`, none is loaded. Looking at another point than the present stores nothing."""
        if point == NOW:
            self.chain.current()  # any replay happens here, outside the lock
            with self.journal.lock():
                (chained, weights), point = self.chain.current(), self.journal.point()
                return View(point, chained, weights.deltas, self._loaded.index() if records else None)
        with self.journal.lock():
            point = self.journal.resolve(point)
            chained = self.journal.ids("chained", point)
            writes = {id: self.records(id) for id in self.journal.ids("records", point)} if records else {}
        return View(point, chained, self.chain.weights(chained).deltas, Index(writes) if writes else None)

    def records(self, id: str) -> Records:
        return self._loaded.get(id)

    def select(self, view: View, prompt: str, ids: list[int], chat: bool) -> tuple[Mapping[int, Tensor], list[str]]:
        """The Δ that a prompt gets, and its writes: the selected record's first, then the chained ones."""
        if view.index is not None and (found := recall(view.index, recorder := self.recorder(), prompt, ids, chat)):
            return plus(view.deltas, recorder.layer, found.delta), [found.write_id, *view.chained]
        return view.deltas, list(view.chained)

    def follow(
        self,
        view: View,
        prompt: str,
        ids: list[int],
        chat: bool,
        limits: dict[str, int],
        on_text: Callable[[str], None] | None,
        options: dict[str, Any],
    ) -> tuple[str, list[str]]:
        """An answer from several of the view's records, and its writes. `on_text` gets one record's part at a time."""
        assert view.index is not None
        recorder, parts = self.recorder(), []

        def generate(ids: list[int], deltas: Mapping[int, Tensor], count: int) -> list[int]:
            deltas = plus(view.deltas, recorder.layer, deltas[recorder.layer]) if deltas else view.deltas
            new = continue_ids(self.lm, self.tokenizer, [ids], Probe(deltas), count, options)[0]
            parts.append(new_text(self.tokenizer, ids, new))
            if on_text is not None:
                on_text(parts[-1])
            return new

        used = follow(view.index, recorder, prompt, ids, chat, **limits, generate=generate)[1]
        return "".join(parts), [*dict.fromkeys(used), *view.chained]

    def merged(self, view: View) -> dict[int, Tensor]:
        deltas = {layer: delta.clone() for layer, delta in view.deltas.items()}
        if view.index is None:
            return deltas
        recorder = self.recorder()
        return plus(deltas, recorder.layer, recorder.merged(list(view.index.writes.values())))


def plus(deltas: Mapping[int, Tensor], layer: int, delta: Tensor) -> dict[int, Tensor]:
    return {**deltas, layer: deltas[layer] + delta if layer in deltas else delta}
