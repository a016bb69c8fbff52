"""Chained writes: a stream's Δ, kept in a session and replayed when an earlier one is forgotten."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ttt.errors import InputError
from ttt.modeling.patching import device_of, patch_of
from ttt.modeling.prior import SKIPPED, Prior, by_layer, flatten_layers
from ttt.sessions.binding import conditions
from ttt.sessions.guard import Guard
from ttt.sessions.policy import Proposal
from ttt.sessions.residency import Residency
from ttt.sessions.timeline import require_source
from ttt.storage import Journal, NotFoundError, StaleError, Write
from ttt.stream import Mark, Stream
from ttt.tokens import decode
from ttt.writers import THOROUGH_ALGORITHM, LearnedWriter, RidgeWriter, Weights, algorithm_of


class ChainStream(Stream):
    """A stream that starts from given weights, with empty attention."""

    def __init__(
        self, lm: Any, prior: Callable[[], Prior], weights: Weights, window: int | None, thorough: bool | None = None
    ) -> None:
        self._prior, self._thorough = prior, thorough
        super().__init__(lm, window)
        self._start = self._state = replace(self._start, weights=weights, history=())

    def _make_writer(self) -> LearnedWriter | RidgeWriter:
        is_ridge = self._patch.config.rule == "ridge"
        return RidgeWriter(self._lm, self._prior(), self._thorough) if is_ridge else LearnedWriter(self._lm)

    def final_weights(self) -> Weights:
        with self._running():
            return self._settled(self._state, partial=True)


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
        """Read a write's tokens again, on top of `weights`, by the algorithm that first read them."""
        meta = self.journal.meta(id)
        stream = ChainStream(self.lm, self.prior, weights, meta["window"], meta["algorithm"] == THOROUGH_ALGORITHM)
        stream.read(self.token_ids(id))
        return stream.final_weights()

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
        meta = {"algorithm": algorithm_of(patch_of(self.lm).config)} | conditions(self.lm)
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
    """How many tokens at a text's end the rule leaves out: the learned rule writes whole chunks only."""
    config = patch_of(lm).config
    return tokens % config.chunk_size if config.rule == "learned" else 0


def require_writable(lm: Any, tokens: int) -> None:
    config = patch_of(lm).config
    least = config.chunk_size if config.rule == "learned" else SKIPPED + 2
    if tokens < least:
        needed = f"one full chunk of {least}" if config.rule == "learned" else f"at least {least}"
        raise InputError(
            f"The text has {tokens} tokens, and the {config.rule} rule needs {needed} to write anything. "
            "Read a longer text, or use `remember`."
        )


def _pack(weights: Weights) -> bytes:
    return safetensors.torch.save(flatten_layers(delta=weights.deltas, inverse=weights.inverses))


def _unpack(data: bytes, lm: Any) -> Weights:
    tensors = safetensors.torch.load(data)
    deltas, inverses = (
        {i: tensor.to(device_of(lm.model.layers[i].mlp)) for i, tensor in by_layer(tensors, group).items()}
        for group in ("delta", "inverse")
    )
    return Weights(deltas, inverses)
