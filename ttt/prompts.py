"""From a prompt to its ids, and from those and a Δ to the model's continuation."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.config import is_count
from ttt.errors import ConfigError, InputError
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.patching import device_of
from ttt.tokens import decode, encode_chat, tokenize

Message = dict[str, str]  # {"role": ..., "content": ...}


def plain_prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """What `tokenizer(prompt)` gives, but with no second start token where the prompt has its own."""
    has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
    return tokenize(tokenizer, prompt, add_special_tokens=not has_start)["input_ids"]


def chat_ids(tokenizer: Any, question: str, history: Sequence[Message]) -> list[int]:
    """The question in the chat template, with Qwen3's thinking off; for a base model, as plain text."""
    messages = [*history, {"role": "user", "content": question}]
    if tokenizer.chat_template:
        return encode_chat(tokenizer, messages, enable_thinking=False).tolist()
    lines = [f"{'Question' if turn['role'] == 'user' else 'Answer'}: {turn['content']}\n" for turn in messages]
    return plain_prompt_ids(tokenizer, "".join(lines) + "Answer:")


def fits(lm: Any, tokens: int, max_new_tokens: int) -> bool:
    if not is_count(max_new_tokens, 1):
        raise ConfigError(f"`max_new_tokens` must be a whole number, at least 1; got {max_new_tokens!r}.")
    return tokens + max_new_tokens <= lm.config.max_position_embeddings


def require_fits(lm: Any, tokens: int, max_new_tokens: int) -> None:
    if not fits(lm, tokens, max_new_tokens):
        raise InputError(
            f"The prompt's {tokens:,} tokens and {max_new_tokens:,} new ones pass the model's "
            f"{lm.config.max_position_embeddings:,} positions. Shorten it, or `remember` the long part."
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


def new_text(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """Decoded after the prompt's end, since some tokenizers drop the space that begins a text."""
    before, after = decode(tokenizer, prompt[-4:]), decode(tokenizer, prompt[-4:] + new)
    return after[len(before) :] if after.startswith(before) else decode(tokenizer, new)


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
