"""The writes behind an answer, each measured by leaving it out."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ttt.config import is_count
from ttt.drift import log_probabilities
from ttt.errors import ConfigError
from ttt.modeling.hooks import Probe
from ttt.prompts import continue_ids, new_text, require_fits
from ttt.records.recalling import Recalled, recall
from ttt.records.records import Recorder
from ttt.records.selection import Index
from ttt.sessions.session import Session, views_of
from ttt.sessions.timeline import require_text
from ttt.sessions.views import View, Views, plus
from ttt.storage import NOW, Kind, Point, Write
from ttt.tokens import plain_ids

_SLACK = 1.0  # nats by which a token may fall short, and the record still count as saying the same


@dataclass(frozen=True)
class Cause:
    id: str
    effect: float  # the answer's summed log-probability, minus the same without this write
    used: bool  # whether its Δ was in the answer; if not, it bore on which record was selected
    kind: Kind
    text: str | None
    time: datetime
    source: str | None


@dataclass(frozen=True)
class Group:
    """Writes that say the same. Each may matter little alone, as another stands in for it."""

    ids: list[str]
    effect: float  # of leaving them all out


@dataclass(frozen=True)
class Blame:
    text: str
    token_ids: list[int]  # what was scored: the answer, less any end token
    log_probability: float
    state: str
    writes: list[Cause]  # largest effect first; a write that is neither here nor unchecked has none
    groups: list[Group]
    unchecked: dict[str, str]  # id -> why its effect could not be measured

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"writes": [asdict(cause) | {"time": cause.time.isoformat()} for cause in self.writes]}


def blame(
    session: Session,
    prompt: str,
    answer: str | None = None,
    *,
    chat: bool = False,
    max_new_tokens: int | None = None,
    at: Point = NOW,
    max_writes: int = 32,
) -> Blame:
    """Why `complete`, or with `chat` why `ask`, answers as it does; or what supports `answer`. Nothing is written.

    Leaving out a read replays all later ones, so only the latest `max_writes` reads are measured, and at most
    that many of the records that the prompt could select.
    """
    views, prompt = views_of(session), require_text(prompt, "prompt")
    if not is_count(max_writes, 1):
        raise ConfigError(f"`max_writes` must be a whole number, at least 1; got {max_writes!r}.")
    with views.running():
        trial = _Trial(views, view := views.at(at), prompt, chat)
        text = trial.fix_answer(answer, (64 if chat else 8) if max_new_tokens is None else max_new_tokens)
        effects, alike, unchecked = _weigh_records(trial, max_writes)
        writes = {id: views.journal.get(id) for id in [*effects, *view.chained]}
        reads = [writes[id] for id in view.chained]
        unchecked |= _unmeasurable(reads, max_writes)
        effects |= {id: trial.effect([id]) for id in view.chained if id not in unchecked}
        measured = [write for write in reads if write.id in effects]
        groups = [Group(ids, trial.effect(ids)) for ids in _groups([writes[id] for id in alike], measured)]

    used = {*view.chained, *([trial.chosen.write_id] if trial.chosen else [])}
    causes = [
        Cause(id, effects[id], id in used, write.kind, write.text, write.time, write.source)
        for id, write in writes.items()
        if id in effects and (effects[id] or id in used or id in alike)
    ]
    causes.sort(key=lambda cause: (-cause.effect, not cause.used))
    groups.sort(key=lambda group: -group.effect)
    return Blame(text, trial.answer, float(trial.scores.sum()), view.point, causes, groups, unchecked)


class _Trial:
    """One prompt and one answer, scored with any writes left out. Use it inside `views.running()`."""

    def __init__(self, views: Views, view: View, prompt: str, chat: bool) -> None:
        self.views, self.view, self.prompt, self.chat = views, view, prompt, chat
        self.ids = views.prompt_ids(prompt, chat)
        self.records = dict(view.index.writes) if view.index else {}
        self.answer: list[int] = []

    @cached_property
    def recorder(self) -> Recorder:
        return _OnePrompt(self.views.recorder())

    def fix_answer(self, answer: str | None, max_new_tokens: int) -> str:
        lm, tokenizer = self.views.lm, self.views.tokenizer
        if answer is not None:
            self.answer = plain_ids(tokenizer, answer := require_text(answer, "answer"))
        require_fits(lm, len(self.ids), len(self.answer) or max_new_tokens)
        self.chosen = self.select(())
        if answer is None:
            probe = Probe(self._with(self.view.deltas, self.chosen))
            (self.answer,) = continue_ids(lm, tokenizer, [self.ids], probe, max_new_tokens, {})
            answer = new_text(tokenizer, self.ids, self.answer)
            if self.answer[-1] in tokenizer.all_special_ids:
                self.answer.pop()
            answer = answer.strip() if self.chat else answer
        self.scores = self.score(self.chosen)
        return answer

    def select(self, without: Collection[str]) -> Recalled | None:
        writes = {id: records for id, records in self.records.items() if id not in without}
        return recall(Index(writes), self.recorder, self.prompt, self.ids, self.chat) if writes else None

    def contenders(self) -> Iterator[Recalled]:
        """The selected write, then the one that would be selected without it, and so on.

        The gate judges each record alone, so a write that never comes up here has no bearing on the choice.
        """
        seen, found = set[str](), self.chosen
        while found is not None:
            yield found
            seen.add(found.write_id)
            found = self.select(seen)

    def score(self, found: Recalled | None, chained: Mapping[int, Tensor] | None = None) -> Tensor:
        deltas = self._with(self.view.deltas if chained is None else chained, found)
        return log_probabilities(self.views.lm, self.ids, self.answer, deltas)

    def effect(self, without: Collection[str]) -> float:
        """What `forget` would cost the answer: selection and replay are done again."""
        found = self.chosen if self.records.keys().isdisjoint(without) else self.select(without)
        first = next((place for place, id in enumerate(self.view.chained) if id in without), None)
        if first is None:
            same = found and self.chosen and torch.equal(found.delta, self.chosen.delta)
            return 0.0 if same else float((self.scores - self.score(found)).sum())
        weights = self.views.chain.weights(self.view.chained[:first])
        for id in self.view.chained[first:]:
            weights = weights if id in without else self.views.chain.replay(weights, id)
        return float((self.scores - self.score(found, weights.deltas)).sum())

    def _with(self, chained: Mapping[int, Tensor], found: Recalled | None) -> Mapping[int, Tensor]:
        return chained if found is None else plus(chained, self.recorder.layer, found.delta)


class _OnePrompt(Recorder):
    """Selection is done many times for one prompt, whose keys need only one pass of the model."""

    def __init__(self, recorder: Recorder) -> None:
        vars(self).update(vars(recorder))
        self._last: tuple[list[list[int]], Tensor] | None = None

    def keys_of(self, rows: list[list[int]]) -> Tensor:
        if self._last is None or self._last[0] != rows:
            self._last = rows, super().keys_of(rows)
        return self._last[1]


def _weigh_records(trial: _Trial, limit: int) -> tuple[dict[str, float], list[str], dict[str, str]]:
    """The effects, the writes that support the answer as the selected one does, and those left unchecked."""
    effects: dict[str, float] = {}
    alike: list[str] = []
    unaided = trial.score(None) if trial.chosen else trial.scores
    gain = trial.scores - unaided
    for found in trial.contenders():
        if len(effects) == limit:
            why = f"more than {limit} writes pass the gate"
            return effects, alike, {id: why for id in trial.records if id not in effects}
        effects[found.write_id] = trial.effect([found.write_id])
        # Half of the selected record's gain, and at every token: a changed fact shares all but its value.
        own = gain if found is trial.chosen else trial.score(found) - unaided
        if own.sum() >= gain.sum() / 2 > 0 and (own >= gain / 2 - _SLACK).all():
            alike.append(found.write_id)
    return effects, alike, {}


def _unmeasurable(reads: list[Write], limit: int) -> dict[str, str]:
    found = {write.id: f"it is not among the latest {limit} reads" for write in reads[:-limit]}
    last = max((place for place, write in enumerate(reads) if not write.replayable), default=0)
    return found | {write.id: f"the text of the later read {reads[last].id} was not kept" for write in reads[:last]}


def _groups(alike: list[Write], reads: list[Write]) -> list[list[str]]:
    """The records that support the answer, with any read of the same text; and each text that was read twice."""
    by_text: dict[str, list[str]] = {}
    for write in reads:
        if write.text is not None:
            by_text.setdefault(write.text, []).append(write.id)
    told = [write.id for write in alike] + [id for write in alike for id in by_text.pop(write.text or "", [])]
    return [ids for ids in (told, *by_text.values()) if len(ids) > 1]
