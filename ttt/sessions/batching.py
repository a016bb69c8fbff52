"""Many users' prompts in one batch, each row with its own session's Δ."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.errors import ConfigError, InputError
from ttt.modeling.hooks import Probe
from ttt.prompts import continue_ids, new_text, require_fits
from ttt.records.recalling import Recalled, recall_by_cue
from ttt.records.records import Recorder
from ttt.rules.delta import Factors, read
from ttt.sessions.session import Answer, Session
from ttt.sessions.timeline import require_text
from ttt.sessions.views import View

# These would give the model other rows, or other pieces of them, than the prompts.
_UNBATCHED = {"num_beams": 1, "num_return_sequences": 1, "prefill_chunk_size": None, "guidance_scale": None}


def ask_many(
    sessions: Sequence[Session], questions: Sequence[str], max_new_tokens: int = 64, **generate: Any
) -> list[Answer]:
    """`sessions[i].ask(questions[i])` for every i, in one batch. The sessions must share one model."""
    return _answers(sessions, questions, True, max_new_tokens, generate)


def complete_many(
    sessions: Sequence[Session], prompts: Sequence[str], max_new_tokens: int = 8, **generate: Any
) -> list[Answer]:
    """`sessions[i].complete(prompts[i])` for every i, in one batch."""
    return _answers(sessions, prompts, False, max_new_tokens, generate)


@dataclass
class _Row:
    prompt: str
    ids: list[int]
    view: View
    recorder: Recorder | None  # if the session has records
    cue: Tensor | None = None
    found: Recalled | None = None


def _answers(
    sessions: Sequence[Session], prompts: Sequence[str], chat: bool, max_new_tokens: int, options: dict[str, Any]
) -> list[Answer]:
    _require_batch(sessions, prompts)
    if not sessions:
        return []
    lm, tokenizer, rows = sessions[0].views.lm, sessions[0].views.tokenizer, []
    if given := [name for name, plain in _UNBATCHED.items() if options.get(name, plain) != plain]:
        raise ConfigError(f"A batch of sessions takes no `{given[0]}`. Use `session.ask` or `session.complete`.")
    with ExitStack() as stack:
        for session, prompt in zip(sessions, prompts, strict=True):
            stack.enter_context((views := session.views).running())
            ids = views.prompt_ids(prompt := require_text(prompt, "prompt"), chat)
            require_fits(lm, len(ids), max_new_tokens)
            view = views.at()
            rows.append(_Row(prompt, ids, view, None if view.index is None else views.recorder()))
        probe = Probe(readers=_readers(rows, chat))
        new = continue_ids(lm, tokenizer, [row.ids for row in rows], probe, max_new_tokens, options | _UNBATCHED)
    texts = [new_text(tokenizer, row.ids, ids) for row, ids in zip(rows, new, strict=True)]
    return [
        Answer(
            text.strip() if chat else text,
            [*([row.found.write_id] if row.found else []), *row.view.chained],
            row.view.point,
        )
        for row, text in zip(rows, texts, strict=True)
    ]


def _require_batch(sessions: Sequence[Session], prompts: Sequence[str]) -> None:
    is_list = isinstance(sessions, Sequence) and isinstance(prompts, Sequence) and not isinstance(prompts, str)
    if not is_list or len(sessions) != len(prompts):
        raise InputError("A batch needs a list of sessions and a list of as many prompts. Give one for each session.")
    if not all(isinstance(session, Session) for session in sessions):
        raise InputError("A batch needs sessions with a model. Open each with `store.session(name, model, tokenizer)`.")
    if len({(id(session.views.lm), session.binding["tokenizer"]) for session in sessions}) > 1:
        raise ConfigError("These sessions were opened on different models. Batch those of one model at a time.")


def _readers(rows: list[_Row], chat: bool) -> dict[int, "_Reader"]:
    recorder = next((row.recorder for row in rows if row.recorder), None)
    # Records are selected by the clean model's key. The batch's own pass gives it, unless a chained Δ is in the way.
    if recorder and (apart := [row for row in rows if row.recorder and row.view.deltas]):
        for row, keys in zip(apart, recorder.keys_of([row.ids for row in apart]), strict=True):
            row.cue = keys[len(row.ids) - 1]
    layers = {layer for row in rows for layer in row.view.deltas} | ({recorder.layer} if recorder else set())
    return {layer: _Reader(rows, layer, chat, selects=bool(recorder and recorder.layer == layer)) for layer in layers}


class _Reader:
    """One layer's fast weights for every row: chained ones as matrices, and records as factors."""

    def __init__(self, rows: list[_Row], layer: int, chat: bool, *, selects: bool) -> None:
        self._rows, self._chat, self._selects = rows, chat, selects
        self._factors: Factors | None = None
        self._chained: tuple[Tensor, Tensor] | None = None
        if owners := [number for number, row in enumerate(rows) if layer in row.view.deltas]:
            deltas = torch.stack([rows[number].view.deltas[layer] for number in owners])
            self._chained = torch.tensor(owners, device=deltas.device), deltas

    def __call__(self, keys: Tensor) -> Tensor | None:
        if self._selects:  # this first call has the prompts
            self._selects, self._factors = False, self._select(keys[:, -1])
        reads = None if self._factors is None else self._factors.read(keys)
        if self._chained is not None:
            owners, deltas = self._chained
            reads = deltas.new_zeros(*keys.shape[:2], deltas.shape[1]) if reads is None else reads
            reads = reads.index_add(0, owners, read(keys[owners], deltas))
        return reads

    def _select(self, last_keys: Tensor) -> Factors | None:
        for row, key in zip(self._rows, last_keys, strict=True):
            if row.view.index is not None and row.recorder is not None:
                cue = partial(torch.as_tensor, key if row.cue is None else row.cue)
                row.found = recall_by_cue(row.view.index, row.recorder, row.prompt, self._chat, cue)
        if (some := next((row.found.factors for row in self._rows if row.found), None)) is None:
            return None
        each = [row.found.factors if row.found else Factors(some.values[:0], some.keys[:0]) for row in self._rows]
        return Factors(pad_sequence([f.values for f in each], True), pad_sequence([f.keys for f in each], True))
