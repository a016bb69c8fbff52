"""A benchmark's prompt in the model's format, and its reply as text."""

from typing import Any

from ttt.errors import ConfigError
from ttt.memory.prompts import plain_prompt_ids
from ttt.tokens import tokenize

_THINKING_TAGS = ("<think>", "</think>")


class Prompter:
    """`chat=None` uses the chat template if there is one. `thinking` is the tokens allowed for reasoning."""

    def __init__(self, tokenizer: Any, chat: bool | None = None, thinking: int = 0) -> None:
        if chat and not tokenizer.chat_template:
            raise ConfigError("This tokenizer has no chat template. Leave out --chat.")
        self.tokenizer, self.thinking = tokenizer, thinking
        self.chat = bool(tokenizer.chat_template) if chat is None else chat
        if thinking and not (self.chat and self._templated("", True) != self._templated("", False)):
            raise ConfigError("--thinking needs a chat template with a thinking mode, as Qwen3 has. Leave it out.")
        # A template may begin the reasoning itself, whatever it is asked.
        self.opens_reasoning = self.chat and self._templated("", bool(thinking)).rstrip().endswith("<think>")

    def ids(self, text: str, prefix: str = "") -> list[int]:
        """`text` is the user's turn, and `prefix` opens the reply."""
        if not self.chat:
            return plain_prompt_ids(self.tokenizer, text + prefix)
        prompt = self._templated(text, bool(self.thinking)) + self.prefix(prefix)
        return tokenize(self.tokenizer, prompt, add_special_tokens=False)["input_ids"]

    def prefix(self, wanted: str) -> str:
        """A reply gets no prefix if its reasoning must come first."""
        return "" if self.thinking or self.opens_reasoning else wanted

    def allowance(self, answer_tokens: int) -> int:
        return answer_tokens + self.thinking

    def text(self, ids: list[int]) -> str:
        """The reply without special tokens, but with the tags around its reasoning."""
        dropped = set(self.tokenizer.all_special_ids) | {
            id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        dropped -= {id for token, id in self.tokenizer.get_added_vocab().items() if token in _THINKING_TAGS}
        return self.tokenizer.decode([id for id in ids if id not in dropped])

    def _templated(self, text: str, thinking: bool) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False, enable_thinking=thinking
        )
