"""From a prompt and the records in force to the Δ that the prompt gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from ttt.records.records import Recorder
from ttt.records.selection import Choice, Index
from ttt.records.words import is_question
from ttt.rules.delta import Factors


@dataclass(frozen=True)
class Recalled:
    write_id: str
    factors: Factors  # at the recorder's layer

    @property
    def delta(self) -> Tensor:
        return self.factors.dense()


def recall(index: Index, recorder: Recorder, prompt: str, ids: list[int], chat: bool) -> Recalled | None:
    """Select a record for `prompt`, whose tokens are `ids`, and solve for its Δ. Call it inside `own_pass`."""
    return recall_by_cue(index, recorder, prompt, chat, cache(lambda: recorder.keys_of([ids])[0, -1]))


def recall_by_cue(
    index: Index, recorder: Recorder, prompt: str, chat: bool, cue: Callable[[], Tensor]
) -> Recalled | None:
    if (choice := choose(index, recorder, prompt, chat, cue)) is None:
        return None
    ending = recorder.tokenizer.eos_token_id if chat else None
    return Recalled(choice.write_id, recorder.delta(choice.span, cue(), choice.first, ending))


def choose(index: Index, recorder: Recorder, prompt: str, chat: bool, cue: Callable[[], Tensor]) -> Choice | None:
    """`cue` gives the clean model's key at the prompt's last token."""
    # A reply, or what follows a question, begins a sentence of its own.
    return index.select(recorder, prompt, None if chat or is_question(prompt) else cue)
