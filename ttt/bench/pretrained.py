"""Streams and sessions on a real model, beside the same model without them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ttt.bench.journal import history_operations
from ttt.bench.timing import Row, alternate, row
from ttt.evaluation.tasks.facts import Fact, make_facts
from ttt.evaluation.tasks.ruler.corpora import substitute_words
from ttt.modeling.patching import config_of, device_of, own_pass
from ttt.prompts import chat_ids, continue_text
from ttt.sessions.batching import ask_many
from ttt.sessions.session import Session
from ttt.sessions.store import Store
from ttt.stream import Stream
from ttt.tokens import decode, encode

_NEW_TOKENS, _USERS = 32, 8


@dataclass
class PretrainedBench:
    """`lm` is patched. `scale` divides every length and count, for a quick run whose figures mean little."""

    lm: Any
    tokenizer: Any
    folder: Path
    repeats: int | None = None
    scale: int = 1

    def stream(self) -> Iterator[Row]:
        chunk = config_of(self.lm).chunk_size
        ids, losses = self._ids(max(4096 // self.scale, 4 * chunk) + 1), {}

        def read(write: bool) -> None:
            losses["write_on" if write else "write_off"] = Stream(self.lm, 256, write).read(ids)[len(ids) // 2 :]

        Stream(self.lm).read(ids[: chunk + 1])
        pairs = self._alternate(partial(read, True), partial(read, False), 3)
        loss = {arm: found.mean().item() for arm, found in losses.items()}
        method = f"{len(ids) - 1:,} tokens, window 256; loss {loss['write_on']:.4f} on, {loss['write_off']:.4f} off"
        yield row(f"{config_of(self.lm).rule} stream", pairs, "s", method, at_most=1.7, loss=loss)

    def remember(self) -> Iterator[Row]:
        text, config = decode(self.tokenizer, self._ids(2048 // self.scale).tolist()), self.lm.config
        ids, session = encode(self.tokenizer, text), self._session("long")
        session.remember("This one loads what all writes share.")
        plain = partial(self._plain, ids.tolist(), 1)
        pairs = self._alternate(partial(session.remember, text), plain, 3)
        yield row("remember", pairs, "s", f"{len(ids):,} tokens, against one plain pass over them", at_most=5)

        before = _size(self.folder)
        session.remember(text)
        cache = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        method = "a write's files, text included, for each token of its source, against the bf16 attention cache"
        yield row("stored bytes", [((_size(self.folder) - before) / len(ids), cache)], "bytes", method, at_most=1 / 8)

    def ask(self) -> Iterator[Row]:
        facts, session = make_facts(4096 // self.scale, seed=0), self._session("many facts")
        session.remember("\n\n".join(fact.text for fact in facts))
        ask = partial(session.ask, _question(facts[-1]), _NEW_TOKENS, min_new_tokens=_NEW_TOKENS)
        recalled = bool(ask().write_ids)
        plain = partial(self._plain, chat_ids(self.tokenizer, _question(facts[-1]), ()), _NEW_TOKENS)
        method = f"{len(facts):,} facts stored, {_NEW_TOKENS} new tokens, against the plain model"
        yield row("ask", self._alternate(ask, plain, 7), "s", method, at_most=1.5, recalled=recalled)

    def batch(self) -> Iterator[Row]:
        sessions, questions = [self._session(f"user {number}") for number in range(_USERS)], []
        for number, session in enumerate(sessions):
            facts = make_facts(32, seed=number)
            session.remember("\n\n".join(fact.text for fact in facts))
            questions.append(_question(facts[12 + number]))
        length: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}

        def in_turn() -> None:
            for session, question in zip(sessions, questions, strict=True):
                session.ask(question, **length)

        together = partial(ask_many, sessions, questions, **length)
        recalled = sum(bool(answer.write_ids) for answer in together())
        tokens = _USERS * _NEW_TOKENS
        pairs = [(tokens / ours, tokens / apart) for ours, apart in self._alternate(together, in_turn, 3)]
        method = f"{_USERS} users with 32 facts each, {_NEW_TOKENS} new tokens, against one after another"
        yield row("batch throughput", pairs, "tokens/s", method, at_least=3, recalled=recalled)

    def history(self) -> Iterator[Row]:
        sizes = max(1000 // self.scale, 25), max(10_000 // self.scale, 250)
        for name, calls in history_operations(self.folder / "history", self.lm, self.tokenizer, sizes).items():
            pairs = alternate(calls[sizes[1]], calls[sizes[0]], 21, self._device)
            yield row(name, pairs, "s", f"at {sizes[1]:,} writes against {sizes[0]:,}", at_most=2)

    @cached_property
    def _device(self) -> torch.device:
        return device_of(self.lm.model.norm)

    @cached_property
    def _store(self) -> Store:
        return Store(self.folder / "store")

    def _session(self, name: str) -> Session:
        return self._store.session(name, self.lm, self.tokenizer)

    def _alternate(self, ours: Any, baseline: Any, repeats: int) -> list[tuple[float, float]]:
        return alternate(ours, baseline, self.repeats or repeats, self._device)

    def _ids(self, tokens: int) -> torch.Tensor:
        return encode(self.tokenizer, " ".join(substitute_words()), tokens)

    def _plain(self, ids: list[int], new_tokens: int) -> None:
        """Generate with no fast weights."""
        with own_pass(self.lm):
            continue_text(self.lm, self.tokenizer, ids, {}, new_tokens, None, {"min_new_tokens": new_tokens})


def _question(fact: Fact) -> str:
    return fact.kind.questions[0].format(fact.person)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
