"""From a prompt to its ids, and from those and a Δ to the model's continuation."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.config import is_count
from ttt.errors import ConfigError, InputError
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.parts import device_of, positions_of
from ttt.tokens import encode_chat, new_text, tokenize

Message = dict[str, str]  # {"role": ..., "content": ...}

_LABELS = {"user": "Question: ", "assistant": "Answer: "}  # for a model with no chat template


def plain_prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """What `tokenizer(prompt)` gives, but with no second start token where the prompt has its own."""
    has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
    return tokenize(tokenizer, prompt, add_special_tokens=not has_start)["input_ids"]


def chat_ids(tokenizer: Any, question: str, history: Sequence[Message]) -> list[int]:
    """The question in the chat template, with Qwen3's thinking off; for a base model, as plain text."""
    messages = [*history, {"role": "user", "content": question}]
    if tokenizer.chat_template:
        return encode_chat(tokenizer, messages, enable_thinking=False).tolist()
    lines = [f"{_LABELS.get(turn['role'], '')}{turn['content']}\n" for turn in messages]
    return plain_prompt_ids(tokenizer, "".join(lines) + "Answer:")


def fitted_chat_ids(
    lm: Any, tokenizer: Any, question: str, history: Sequence[Message], max_new_tokens: int
) -> list[int]:
    """`chat_ids` with the latest exchanges of `history` that fit the model. The opening system turns always stay."""
    if isinstance(history, str) or not isinstance(history, Sequence) or not all(map(_is_message, history)):
        raise InputError('`history` must be a list of turns such as {"role": "user", "content": "Hello."}.')
    opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), history))
    later = [number for number, turn in enumerate(history) if number > len(opening) and turn["role"] == "user"]
    starts = [len(opening), *later, len(history)]

    @cache
    def from_turn(start: int) -> list[int]:
        return chat_ids(tokenizer, question, [*opening, *history[start:]])

    def has_room(start: int) -> bool:
        return fits(lm, len(from_turn(start)), max_new_tokens)

    first = 0 if has_room(starts[0]) else bisect_left(starts, True, hi=len(starts) - 1, key=has_room)
    require_fits(lm, len(ids := from_turn(starts[first])), max_new_tokens)
    return ids


def _is_message(turn: object) -> bool:
    return isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and "content" in turn


def fits(lm: Any, tokens: int, max_new_tokens: int) -> bool:
    if not is_count(max_new_tokens, 1):
        raise ConfigError(f"`max_new_tokens` must be a whole number, at least 1; got {max_new_tokens!r}.")
    return tokens + max_new_tokens <= positions_of(lm.config)


def require_fits(lm: Any, tokens: int, max_new_tokens: int) -> None:
    if not fits(lm, tokens, max_new_tokens):
        raise InputError(
            f"The prompt's {tokens:,} tokens and {max_new_tokens:,} new ones pass the model's "
            f"{positions_of(lm.config):,} positions. Shorten it, or `remember` the long part."
        )


def continue_text(
    lm: Any,
    tokenizer: Any,
    ids: list[int],
    deltas: Mapping[int, Tensor],
    max_new_tokens: int,
    on_text: Callable[[str], None] | None,
    options: dict[str, Any],
) -> str:
    options = {"streamer": on_text and _Streamer(tokenizer, on_text)} | options
    return new_text(tokenizer, ids, continue_ids(lm, tokenizer, [ids], Probe(deltas), max_new_tokens, options)[0])


def continue_ids(
    lm: Any, tokenizer: Any, prompts: Sequence[list[int]], probe: Probe, max_new_tokens: int, options: dict[str, Any]
) -> list[list[int]]:
    """What follows each prompt, in one left-padded batch. Rows that end early are filled with padding."""
    if unknown := sorted(set(options) - {*vars(lm.generation_config), *inspect.signature(lm.generate).parameters}):
        raise ConfigError(f"`generate()` has no option {', '.join(unknown)}. See transformers' `GenerationConfig`.")
    padded = pad_sequence([torch.tensor(ids) for ids in prompts], True, padding_value=-1, padding_side="left")
    inputs = padded.to(device_of(lm.get_input_embeddings()))
    defaults = {"do_sample": False, "use_cache": True, "pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id}
    with probing(probe):
        output = lm.generate(
            inputs.clamp(min=0),
            attention_mask=(inputs >= 0).long(),
            max_new_tokens=max_new_tokens,
            **defaults | options,
        )
    return getattr(output, "sequences", output)[:, inputs.shape[1] :].tolist()


class _Streamer:
    """Takes `generate()`'s tokens, and passes on each whole character as it comes."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        self.tokenizer, self.on_text = tokenizer, on_text
        self.prompt: list[int] = []
        self.new: list[int] = []
        self.sent = 0
        self.context = copy_context()  # from before Δ applies, so that what `on_text` runs or starts does not get it

    def put(self, ids: Tensor) -> None:
        (self.new if self.prompt else self.prompt).extend(ids.flatten().tolist())
        self._send(new_text(self.tokenizer, self.prompt, self.new).rstrip("\ufffd"))

    def end(self) -> None:
        self._send(new_text(self.tokenizer, self.prompt, self.new))

    def _send(self, text: str) -> None:
        if len(text) > self.sent:
            self.context.run(self.on_text, text[self.sent :])
            self.sent = len(text)
