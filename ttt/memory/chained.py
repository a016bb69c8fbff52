"""Chained writes: a stream's Δ, kept in a session and replayed when an earlier one is forgotten."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ttt.errors import InputError
from ttt.memory.binding import circumstances
from ttt.memory.history import require_source
from ttt.modeling.patching import device_of, patch_of
from ttt.prior import SKIPPED, Prior, by_layer, flatten_layers
from ttt.storage import Journal, NotFoundError, StaleError, Write
from ttt.stream import Mark, Stream
from ttt.tokens import decode
from ttt.writers import LearnedWriter, RidgeWriter, Weights


class ChainStream(Stream):
    """A stream that starts from given weights, with empty attention."""

    def __init__(self, lm: Any, prior: Callable[[], Prior], weights: Weights, window: int | None) -> None:
        self._prior = prior
        super().__init__(lm, window)
        self._start = self._state = replace(self._start, weights=weights, history=())

    def _make_writer(self) -> LearnedWriter | RidgeWriter:
        is_ridge = self._patch.config.rule == "ridge"
        return RidgeWriter(self._lm, self._prior()) if is_ridge else LearnedWriter(self._lm)

    def final_weights(self) -> Weights:
        with self._running():
            return self._settled(self._state, partial=True)


class Chain:
    """The chained writes of one session, and the weights that those in force add up to."""

    def __init__(self, journal: Journal, lm: Any, prior: Callable[[], Prior]) -> None:
        self.journal, self.lm, self.prior = journal, lm, prior
        self._held: tuple[list[str], Weights] = ([], Weights())

    def current(self) -> tuple[list[str], Weights]:
        """The ids in force and their weights, after replaying those whose state is not stored."""
        while (ids := self.journal.ids("chained")) != (held := self._held)[0]:
            self.drop()
            try:  # a replay may be long, so it holds no lock, and is done again if the chain changed under it
                self._held = ids, self._rebuilt(ids)
            except (StaleError, NotFoundError):
                if ids == self.journal.ids("chained"):
                    raise
        return held

    def drop(self) -> None:
        self._held = [], Weights()

    def append(self, ids: Tensor, weights: Weights, after: list[str], window: int | None, **details: Any) -> Write:
        """Store the `weights` that reading `ids` gave. The ids are kept only along with the text."""
        payload = None if details["text"] is None else safetensors.torch.save({"ids": ids.int()})
        meta = circumstances(self.lm) | {"window": window, "unwritten": unwritten(self.lm, len(ids))}
        with self.journal.lock():
            write = self.journal.append(
                "chained",
                tokens=len(ids),
                meta=meta,
                payload=payload,
                state=_pack(weights),
                after=after,
                **details,
            )
            self._held = [*after, write.id], weights
        return write

    def _rebuilt(self, ids: list[str]) -> Weights:
        weights, done = Weights(), len(ids)
        while done and (state := self.journal.state(ids[done - 1])) is None:
            done -= 1
        if done and state is not None:
            weights = _unpack(state, self.lm)
        for index, write_id in enumerate(ids[done:], done):
            stream = ChainStream(self.lm, self.prior, weights, self.journal.get(write_id).meta["window"])
            stream.read(safetensors.torch.load(self.journal.payload(write_id))["ids"])
            weights = stream.final_weights()
            self.journal.keep_state(write_id, _pack(weights), after=ids[:index], meta=circumstances(self.lm))
        return weights


class SessionStream(ChainStream):
    """A stream that starts from a session's Δ. The session does not change until `commit`."""

    def __init__(self, chain: Chain, tokenizer: Any, window: int | None, keep_text: bool) -> None:
        self._chain, self._tokenizer, self._keep_text = chain, tokenizer, keep_text
        self._after, weights = chain.current()
        self._existed, self._stale = chain.journal.exists, False
        super().__init__(chain.lm, chain.prior, weights, window)

    def commit(self, *, source: str | None = None) -> Write:
        """Keep what was read as one chained write. The stream then starts afresh from the new Δ."""
        return self.commit_as(None, require_source(source))

    def commit_as(self, text: str | None, source: str | None) -> Write:
        """`commit`, with the text as its author gave it in place of the decoded ids."""
        ids = torch.cat([*(self._state.history or ()), self._state.pending])
        weights = self.final_weights()
        require_writable(self._lm, len(ids))
        if self._keep_text and text is None:
            text = decode(self._tokenizer, ids.tolist())
        details = {"text": text if self._keep_text else None, "source": source}
        write = self._chain.append(ids, weights, self._after, self.window, **details)
        self._after = [*self._after, write.id]
        self._start = self._state = Mark(object(), weights, history=())
        return write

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
