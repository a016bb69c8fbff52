"""Chained writes: a stream's Δ, kept in a session and replayed when an earlier one is forgotten."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ttt.errors import InputError
from ttt.modeling.parts import layer_device
from ttt.modeling.patching import patch_of
from ttt.reader import Mark, Reader
from ttt.rules import Rule, State
from ttt.rules.prior import Prior
from ttt.sessions.binding import conditions
from ttt.sessions.guard import Guard
from ttt.sessions.policy import Proposal
from ttt.sessions.residency import Residency
from ttt.sessions.timeline import require_source
from ttt.storage import Journal, NotFoundError, StaleError, Write
from ttt.stream import Stream
from ttt.tokens import decode
from ttt.writers import Weights


class ChainStream(Stream):
    """A stream that starts from given weights, with empty attention."""

    def __init__(
        self, lm: Any, prior: Callable[[], Prior], weights: Weights, window: int | None, rule: Rule | None = None
    ) -> None:
        self._begin(
            Reader(lm, window=window, rule=rule or patch_of(lm).rule, prior=prior), Mark(object(), weights, history=())
        )

    def final_weights(self) -> Weights:
        with self._running():
            return self._reader.settled(self._state, partial=True)


class Chain:
    """The chained writes of one session, and the weights that those in force add up to."""

    def __init__(self, journal: Journal, lm: Any, prior: Callable[[], Prior], residency: Residency) -> None:
        self.journal, self.lm, self.prior, self._residency = journal, lm, prior, residency
        self._held: tuple[list[str], Weights] = ([], Weights())

    def current(self) -> tuple[list[str], Weights]:
        """The ids in force and their weights, after replaying those whose state is not stored."""
        held = self._held
        while (ids := self.journal.ids("chained")) != held[0]:
            self._held = held = [], Weights()
            try:  # a replay may be long, so it holds no lock, and is done again if the chain changed under it
                self._held = held = ids, self._rebuilt(ids, keep=True)
            except (StaleError, NotFoundError):
                if ids == self.journal.ids("chained"):
                    raise
        self._residency.use(self, held[1].nbytes())
        return held

    def drop(self) -> None:
        self._held = [], Weights()

    def release(self, erased: list[str]) -> None:
        if not set(erased).isdisjoint(self._held[0]):
            self.drop()

    def weights(self, ids: list[str]) -> Weights:
        """The weights after a path's chained writes. Nothing is stored."""
        held_ids, held = self._held
        return held if ids == held_ids else self._rebuilt(ids, keep=False)

    def stored(self, id: str) -> Weights | None:
        state = self.journal.state(id)
        return None if state is None else _unpack(state, self.lm)

    def token_ids(self, id: str) -> Tensor:
        return safetensors.torch.load(self.journal.payload(id))["ids"]

    def replay(self, weights: Weights, id: str) -> Weights:
        """Read a write's tokens again, on top of `weights`, by the version of the rule that first read them."""
        meta = self.journal.meta(id)
        stream = ChainStream(self.lm, self.prior, weights, meta["window"], self.rule_of(id))
        stream.read(self.token_ids(id))
        return stream.final_weights()

    def rule_of(self, id: str) -> Rule:
        """The rule as it was when it made a write. It is an error if that version is not at hand."""
        return patch_of(self.lm).rule.at_version(self.journal.meta(id)["algorithm"])

    def after(self, weights: Weights, id: str) -> Weights:
        """The weights after a write, given those that it really follows."""
        return self.stored(id) or self.replay(weights, id)

    def approve(self, id: str, weights: Weights, after: list[str]) -> Write:
        with self.journal.lock():
            write = self.journal.approve(id, state=_pack(weights), after=after, meta=conditions(self.lm))
            self._hold([*after, id], weights)
        return write

    def append(
        self, ids: Tensor, weights: Weights | None, after: list[str], window: int | None, **details: Any
    ) -> Write:
        """Store the `weights` that reading `ids` gave, or with None put the ids in quarantine.

        The ids are kept only along with the text.
        """
        payload = None if details["text"] is None else safetensors.torch.save({"ids": ids.int()})
        meta = {"algorithm": patch_of(self.lm).rule.version} | conditions(self.lm)
        meta |= {"window": window, "unwritten": unwritten(self.lm, len(ids))}
        with self.journal.lock():
            write = self.journal.append(
                "chained",
                tokens=len(ids),
                meta=meta,
                payload=payload,
                state=None if weights is None else _pack(weights),
                after=after,
                quarantine=weights is None,
                **details,
            )
            if weights is not None:
                self._hold([*after, write.id], weights)
        return write

    def _hold(self, ids: list[str], weights: Weights) -> None:
        self._held = ids, weights
        self._residency.use(self, weights.nbytes())

    def _rebuilt(self, ids: list[str], *, keep: bool) -> Weights:
        stored, done = None, len(ids)
        while done and (stored := self.stored(ids[done - 1])) is None:
            done -= 1
        weights = stored or Weights()
        for index, write_id in enumerate(ids[done:], done):
            weights = self.replay(weights, write_id)
            if keep:
                self.journal.keep_state(write_id, _pack(weights), after=ids[:index], meta=conditions(self.lm))
        return weights


class SessionStream(ChainStream):
    """A stream that starts from a session's Δ. The session does not change until `commit`."""

    def __init__(self, chain: Chain, tokenizer: Any, window: int | None, keep_text: bool, guard: Guard) -> None:
        self._chain, self._tokenizer, self._keep_text, self._guard = chain, tokenizer, keep_text, guard
        self._after, weights = chain.current()
        for id in self._after[-1:]:
            chain.rule_of(id)  # another version's state may mean something else
        self._existed, self._stale = chain.journal.exists, False
        super().__init__(chain.lm, chain.prior, weights, window)

    def commit(self, *, source: str | None = None) -> Write:
        """Keep what was read as one chained write. The stream then starts afresh from the new Δ."""
        return self.commit_as(None, require_source(source))

    def commit_as(self, text: str | None, source: str | None) -> Write:
        """`commit`, with the text as its author gave it in place of the decoded ids."""
        with self._running():
            require_writable(self._lm, len(ids := self._ids()))
        text = decode(self._tokenizer, ids.tolist()) if text is None else text
        proposal = Proposal(self._chain.journal.name, "chained", text, source, len(ids))
        if not self._guard.screen(proposal, self._keep_text):
            return self.commit_screened(proposal)
        write = self._chain.append(ids, None, [], self.window, text=text, source=source)
        self.reset()
        return write

    def commit_screened(self, proposal: Proposal) -> Write:
        """The rest of `commit`, for a text that the guard has screened and does not quarantine."""
        weights = self.final_weights()
        self._guard.check_chained(proposal, self._start.weights.deltas, weights.deltas)
        details = {"text": proposal.text if self._keep_text else None, "source": proposal.source}
        write = self._chain.append(self._ids(), weights, self._after, self.window, **details)
        self._after = [*self._after, write.id]
        self._start = self._state = Mark(object(), weights, history=())
        return write

    def _ids(self) -> Tensor:
        return torch.cat([*(self._state.history or ()), self._state.pending])

    def _running(self) -> Any:
        journal = self._chain.journal
        self._stale |= journal.ids("chained")[: len(self._after)] != self._after or self._existed > journal.exists
        if self._stale:
            self._start = self._state = Mark(object(), Weights())
            raise StaleError(
                "A write that this stream started from was forgotten or reverted, or its session was deleted. "
                "Open a new one with `session.stream()`."
            )
        return super()._running()


def unwritten(lm: Any, tokens: int) -> int:
    """How many tokens at a text's end a rule that needs whole chunks leaves out."""
    patch = patch_of(lm)
    lookahead = "gradients" in patch.rule.needs
    return (tokens - lookahead) % patch.config.chunk_size if patch.rule.whole_chunks else 0


def require_writable(lm: Any, tokens: int) -> None:
    rule, size = patch_of(lm).rule, patch_of(lm).config.chunk_size
    least = (size if rule.whole_chunks else rule.skipped + 1) + ("gradients" in rule.needs)
    if tokens < least:
        needed = f"one full chunk of {least}" if rule.whole_chunks else f"at least {least}"
        raise InputError(
            f"The text has {tokens} tokens, and the {rule.name} rule needs {needed} to write anything. "
            "Read a longer text, or use `remember`."
        )


def _pack(weights: Weights) -> bytes:
    """Copies, as a rule may keep one tensor under several names."""
    named = ((f"{key}.{layer}", t) for layer, state in weights.states.items() for key, t in state.items())
    return safetensors.torch.save({name: tensor.to("cpu", copy=True) for name, tensor in named})


def _unpack(data: bytes, lm: Any) -> Weights:
    """Copies are aligned as computed tensors are: products round by that."""
    states: dict[int, State] = {}
    for name, tensor in sorted(safetensors.torch.load(data).items()):
        key, _, layer = name.rpartition(".")
        states.setdefault(int(layer), {})[key] = tensor.to(layer_device(lm, int(layer)), copy=True)
    return Weights(dict(sorted(states.items())))
