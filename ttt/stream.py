"""Read a long text in chunks with bounded attention, while the fast weights learn it."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ttt.config import is_count
from ttt.errors import ConfigError, InputError, TTTWarning, UnsupportedError
from ttt.modeling import scoring
from ttt.modeling.families import causal_lm
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.past import SINKS, Past, has_fixed_rotation
from ttt.modeling.patching import device_of, own_pass, patch_of
from ttt.tokens import checked_ids
from ttt.writers import LearnedWriter, RidgeWriter, Weights


@dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """A point in a stream. Nothing in it is ever changed, so going back to it is exact."""

    origin: object  # the stream that it belongs to
    weights: Weights
    position: int = 0  # tokens in closed chunks
    closed: Past = field(default_factory=Past)  # what attention keeps of them
    # The tokens since. The last one has been scored but not run, as that needs the token after it.
    pending: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long, device="cpu"))
    opened: Past = field(default_factory=Past)  # `closed`, then all of `pending` but the last
    history: tuple[Tensor, ...] | None = None  # the closed chunks' ids, kept only for a session


class Stream:
    """One text, read through a patched model.

    Attention sees the first 4 tokens, the `window` tokens before the current chunk, and that chunk;
    with `window=None` it sees everything. Each chunk is scored first and written afterwards.
    With `write=False` the same attention runs without writes, which is the baseline for any gain.

    A stream holds its own Δ, so one model can serve many streams, one thread each.
    """

    def __init__(self, model: nn.Module, window: int | None = 256, write: bool = True) -> None:
        if window is not None and not is_count(window, 0):
            raise ConfigError(f"`window` must be a number of tokens, or None for all of them; got {window!r}.")
        self._lm, self._patch = causal_lm(model), patch_of(model)
        self._window, self._chunk = window, self._patch.config.chunk_size
        self._warned = False
        if window is not None and not has_fixed_rotation(self._lm, SINKS + window + self._chunk):
            raise UnsupportedError(
                f"With the rope type {self._lm.config.rope_parameters['rope_type']!r}, a window of {window} "
                f"and a chunk of {self._chunk} would change the rotary frequencies. Use smaller ones."
            )
        with own_pass(self._lm):
            self._writer = self._make_writer() if write else None
        self._start = self._state = Mark(object(), Weights())

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def tokens(self) -> int:
        """How many tokens the stream has read."""
        return self._state.position + len(self._state.pending)

    def read(self, ids: Tensor | Sequence[int]) -> Tensor:
        """Read ids [n], and return the loss of each in nats, but for the stream's very first token.

        How a text is cut into calls changes the losses only by rounding, and Δ not at all.
        If a call fails, the stream is as it was before it.
        """
        with self._running():
            self._state, losses = self._advance(self._state, checked_ids(ids, self._lm.config.vocab_size))
        return losses

    def deltas(self) -> dict[int, Tensor]:
        """A copy of each adapted layer's Δ: {layer: fp32 [d, f]}."""
        with self._running():
            deltas = self._settled(self._state, partial=False).deltas
            shape = self._lm.config.hidden_size, self._lm.config.intermediate_size
            return {
                index: deltas[index].clone()
                if index in deltas
                else torch.zeros(shape, dtype=torch.float32, device=device_of(self._lm.model.layers[index]))
                for index in self._patch.layers
            }

    def snapshot(self) -> Mark:
        """The present point: Δ, the rule's state and attention's. It copies nothing."""
        return self._state

    def revert(self, mark: Mark) -> None:
        """Go back, or forward, to a snapshot of this stream, bit for bit."""
        if not isinstance(mark, Mark) or mark.origin is not self._start.origin:
            raise InputError("That is not a snapshot of this stream. Pass what its own `snapshot()` returned.")
        self._state = mark

    def reset(self) -> None:
        """Go back to before the first token."""
        self._state = self._start

    def generate(
        self,
        ids: Tensor | Sequence[int] = (),
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        generator: torch.Generator | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Tensor:
        """Continue what was read, followed by `ids`, and return the new ids. The stream does not change.

        Greedy unless `temperature` is above 0. It stops after an `eos_token_id`, by default the model's.
        The learned rule goes on writing meanwhile, as in `model.generate()`. The ridge rule does not
        write the model's own tokens.
        """
        if not is_count(max_new_tokens, 0) or not 0 <= temperature < math.inf:
            raise ConfigError(
                "`max_new_tokens` must be a whole number and `temperature` a finite one, neither below 0; "
                f"got {max_new_tokens!r} and {temperature!r}."
            )
        stop = self._lm.generation_config.eos_token_id if eos_token_id is None else eos_token_id
        stops = torch.as_tensor([] if stop is None else stop).flatten().tolist()
        new: list[int] = []
        with self._running():
            state, _ = self._advance(self._state, checked_ids(ids, self._lm.config.vocab_size), score=False)
            if not len(state.pending):
                raise InputError("There is nothing to continue. Read a text first, or pass a prompt's ids.")
            tokens = self._continuation(state, temperature, generator)
            while len(new) < max_new_tokens and not (new and new[-1] in stops):
                new.append(next(tokens))
        return torch.tensor(new, dtype=torch.long, device="cpu")

    def _make_writer(self) -> LearnedWriter | RidgeWriter:
        return RidgeWriter(self._lm) if self._patch.config.rule == "ridge" else LearnedWriter(self._lm)

    def _running(self) -> Any:
        if getattr(self._lm, "_ttt", None) is not self._patch:
            raise ConfigError("The model was unpatched after this stream began. Start a new stream.")
        return own_pass(self._lm)

    def _advance(self, state: Mark, ids: Tensor, *, score: bool = True) -> tuple[Mark, Tensor]:
        """The state after `ids`, and their losses, which without `score` are not to be used."""
        if not len(state.pending):
            state, ids = replace(state, pending=ids[:1].clone()), ids[1:]
        losses, done = torch.empty(len(ids), dtype=torch.float32, device="cpu"), 0
        while done < len(ids):
            piece = ids[done : done + self._chunk + 1 - len(state.pending)]
            pending = torch.cat([state.pending, piece])
            if len(pending) > self._chunk and self._writer is not None:
                state, found = self._written(state, pending)
            else:
                hidden, opened = self._attend(state, pending[len(state.pending) - 1 : -1])
                state = self._moved(state, pending, opened)
                found = scoring.losses(self._lm, hidden, piece) if score else losses.new_zeros(len(piece))
            losses[done : done + len(piece)] = found[-len(piece) :]
            done += len(piece)
        return state, losses

    def _continuation(self, state: Mark, temperature: float, generator: torch.Generator | None) -> Iterator[int]:
        while True:
            hidden, opened = self._attend(state, state.pending[-1:])
            logits = self._lm.lm_head(hidden)[0].float()
            if temperature:
                chances = (logits / temperature).softmax(-1).to(generator.device if generator else logits.device)
                token = int(torch.multinomial(chances, 1, generator=generator))
            else:
                token = int(logits.argmax())
            yield token
            pending = torch.cat([state.pending, state.pending.new_tensor([token])])
            if len(pending) > self._chunk and isinstance(self._writer, LearnedWriter):
                state, _ = self._written(state, pending)
            else:
                state = self._moved(state, pending, opened)

    def _attend(self, state: Mark, ids: Tensor) -> tuple[Tensor, Past]:
        with probing(Probe(state.weights.deltas)):
            return state.opened.attend(self._lm, ids)

    def _written(self, state: Mark, pending: Tensor) -> tuple[Mark, Tensor]:
        """Write a chunk, in one pass from its start however it arrived. `pending` ends with the next token."""
        assert self._writer is not None
        weights, opened, losses = self._writer.write(
            state.weights, state.closed, pending[:-1], pending[1:], state.position
        )
        return self._moved(replace(state, weights=weights), pending, opened), losses

    def _moved(self, state: Mark, pending: Tensor, opened: Past) -> Mark:
        """The state with more pending tokens. A complete chunk is closed, and the window moves on."""
        if len(opened) > self._lm.config.max_position_embeddings and not self._warned:
            self._warned = True
            warnings.warn(
                f"Attention now spans more than the model's {self._lm.config.max_position_embeddings} "
                "positions, so its predictions may break down. Use a smaller `window` or chunk.",
                TTTWarning,
                stacklevel=4,
            )
        if len(pending) <= self._chunk:
            return replace(state, pending=pending, opened=opened)
        closed = opened.trimmed(self._lm, self._window)
        history = None if state.history is None else (*state.history, pending[:-1])
        position = state.position + self._chunk
        return Mark(state.origin, state.weights, position, closed, pending[-1:], closed, history)

    def _settled(self, state: Mark, *, partial: bool) -> Weights:
        """The weights if the text ended here. With `partial`, the ridge rule writes its unfinished chunk."""
        pending = state.pending
        if isinstance(self._writer, LearnedWriter) and len(pending) == self._chunk:
            ids = pending  # this rule does not need the next token
        elif isinstance(self._writer, RidgeWriter) and partial and len(pending) > 1:
            ids = pending[:-1]
        else:
            return state.weights
        return self._writer.write(state.weights, state.closed, ids, pending[1:], state.position)[0]
