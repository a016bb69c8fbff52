"""The ways to answer a sample. An arm sees the context, the question and the answer's prefix, and nothing else."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ttt.evaluation.context_memory import ContextMemory, retriever
from ttt.evaluation.decoding import can_read, greedy, stop_ids, without_cudnn_attention
from ttt.evaluation.prompting import Prompter
from ttt.evaluation.tasks.ruler.tasks import Query
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.past import SINKS
from ttt.modeling.patching import config_of, own_pass
from ttt.modeling.prior import prior_of
from ttt.records.following import follow
from ttt.records.recalling import recall
from ttt.records.spans import split_spans
from ttt.stream import Stream

RECORDS_AGAIN = 8
SHORTCUTS = {
    "window": "reads only the chunks that can reach the answer through its layers; its time is not that of reading",
    "recall": "computes keys only for the records that selection weighs; its time is not that of `remember`",
}
SHORTCUTS["recall-again"] = SHORTCUTS["recall"]


class TooLongError(Exception):
    """The arm's attention would span more than the model's positions."""


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    prompt_tokens: int


@dataclass
class Arms:
    """`learned_window` bounds the attention of `learned` and `learned-off`."""

    lm: Any
    prompter: Prompter
    window: int = 256
    learned_window: int | None = None
    sentences: int = 5
    shortcuts: bool = True

    def prepare(self, arm: str) -> None:
        """Do what is done once for a model, so that no sample's time includes it."""
        if arm in ("recall", "recall-again"):
            _ = self._memory
        elif arm == "ridge":
            prior_of(self.lm)

    def shortcut(self, arm: str) -> str | None:
        """What the arm leaves out, if anything."""
        is_windowed = arm == "learned-off" and self.learned_window is not None
        return SHORTCUTS.get("window" if is_windowed else arm) if self.shortcuts else None

    def answer(self, arm: str, query: Query, max_new_tokens: int) -> Reply:
        with own_pass(self.lm), without_cudnn_attention():
            if arm.startswith("recall"):
                return self._recalled(arm, query, max_new_tokens)
            context = self._retrieved(query) if arm == "bm25" else query.context
            ids = self.prompter.ids(context + query.question, query.prefix)
            window = {"window": self.window, "ridge": self.window}.get(arm)
            window = self.learned_window if arm.startswith("learned") else window
            if window is None:
                return Reply(self._greedy(ids, None if arm == "learned" else {}, max_new_tokens), len(ids))
            return Reply(self._streamed(ids, window, arm in ("ridge", "learned"), max_new_tokens), len(ids))

    @cached_property
    def _memory(self) -> ContextMemory:
        with own_pass(self.lm):
            return ContextMemory(self.lm, self.prompter.tokenizer, lazy=self.shortcuts)

    def _greedy(self, ids: list[int], deltas: Mapping[int, Tensor] | None, max_new_tokens: int) -> list[int]:
        """With these fixed fast weights, or with None as the learned rule writes them."""
        if not can_read(self.lm, len(ids) + max_new_tokens):
            raise TooLongError
        with nullcontext() if deltas is None else probing(Probe(deltas)):
            return greedy(self.lm, ids, max_new_tokens, stop_ids(self.lm, self.prompter.tokenizer))

    def _streamed(self, ids: list[int], window: int, write: bool, max_new_tokens: int) -> list[int]:
        if not can_read(self.lm, len(ids) + max_new_tokens, window):
            raise TooLongError
        if self.shortcuts and not write:
            ids = within_reach(ids, window, config_of(self.lm).chunk_size, self.lm.config.num_hidden_layers)
        stops = stop_ids(self.lm, self.prompter.tokenizer)
        return Stream(self.lm, window, write).generate(ids, max_new_tokens, eos_token_id=stops).tolist()

    def _retrieved(self, query: Query) -> str:
        """The best sentences, in the order in which the context has them."""
        sentences = list(dict.fromkeys(split_spans(query.context)))
        best = retriever(sentences)(query.question, self.sentences) if sentences else []
        return "".join(f"{sentences[index]}\n" for index in sorted(best))

    def _recalled(self, arm: str, query: Query, max_new_tokens: int) -> Reply:
        ids = self.prompter.ids(query.question, query.prefix)
        if arm == "recall-off" or (index := self._memory.index(query.context)) is None:
            return Reply(self._greedy(ids, {}, max_new_tokens), len(ids))
        # After a prefix the reply goes on mid-sentence, as in `Session.complete`; with none, as in `ask`.
        prefix = self.prompter.prefix(query.prefix)
        prompt, chat, recorder = query.question + prefix, self.prompter.chat and not prefix, self._memory.recorder
        if arm == "recall-again":
            limits = {"records": RECORDS_AGAIN, "max_new_tokens": max_new_tokens}
            return Reply(follow(index, recorder, prompt, ids, chat, **limits, generate=self._greedy)[0], len(ids))
        found = recall(index, recorder, prompt, ids, chat)
        return Reply(self._greedy(ids, {recorder.layer: found.delta} if found else {}, max_new_tokens), len(ids))


def within_reach(ids: list[int], window: int, chunk: int, layers: int) -> list[int]:
    """The ids without the whole chunks that cannot affect what follows them, when nothing is written.

    Each layer looks back one window from a chunk's start, and always at the sinks.
    """
    head = -(-SINKS // chunk)
    reach = layers * -(-window // chunk)
    dropped = max((len(ids) - 1) // chunk - reach - head, 0)
    return ids[: head * chunk] + ids[(head + dropped) * chunk :]
