"""The paper's measure of long-context use: the loss on one fixed block as the context before it grows."""

from collections.abc import Callable, Mapping, Sequence
from math import exp
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ttt.config import TTTConfig
from ttt.errors import InputError
from ttt.evaluation.decoding import can_read
from ttt.evaluation.ledger import Ledger, Row
from ttt.evaluation.shards import Shard
from ttt.evaluation.tasks.ruler.names import RIDGE_ARMS
from ttt.modeling.patching import config_of, patch, unpatch
from ttt.stream import Stream

KEY = ("text", "context", "arm")


def require_long_enough(name: str, tokens: int, contexts: Sequence[int], block: int) -> None:
    if tokens < max(contexts) + block:
        raise InputError(
            f"{name!r} has {tokens:,} tokens, and a context of {max(contexts):,} and a block of {block:,} need "
            f"{max(contexts) + block:,}. Use a longer text, or shorter --contexts."
        )


def run(
    lm: Any,
    texts: Mapping[str, Tensor],
    start: list[int],
    contexts: Sequence[int],
    arms: Sequence[str],
    windows: Mapping[str, int | None],
    block: int,
    ledger: Ledger,
    shard: Shard,
    report: Callable[[str, int, int], None] = lambda step, done, total: None,
) -> None:
    """Each text's last `block` ids are scored. A context counts the ids in `start`, with which it begins.

    `window` and `ridge` run last, as they replace a trained checkpoint's fast weights.
    """
    every = [(name, n, arm) for arm in sorted(arms, key=RIDGE_ARMS.__contains__) for n in contexts for name in texts]
    work = [key for number, key in enumerate(every) if shard.owns(number) and key not in ledger.rows]
    total, done = sum(context + block for _, context, _ in work), 0
    for name, context, arm in work:
        report(f"{arm}, context {context:,}", done, total)
        if arm in RIDGE_ARMS and config_of(lm).rule != "ridge":
            patch(unpatch(lm), TTTConfig(rule="ridge"))
        loss, window = None, windows.get(arm)
        if can_read(lm, context + block, window):
            ids = torch.cat([torch.tensor(start, dtype=torch.long), texts[name][len(start) - context - block :]])
            loss = Stream(lm, window, write=arm in ("ridge", "learned")).read(ids)[-block:].double().mean().item()
        ledger.add({"text": name, "context": context, "arm": arm, "loss": loss})
        done += context + block
    report("done", done, total)


def summarise(
    saved: Mapping[tuple, Row], names: Sequence[str], contexts: Sequence[int], arms: Sequence[str]
) -> list[Row]:
    """The mean over the texts. A loss of None: too long for that arm."""
    rows = []
    for context in contexts:
        for arm in arms:
            losses = {name: saved[name, context, arm]["loss"] for name in names}
            loss = None if None in losses.values() else fmean(losses.values())
            row = {"context": context, "arm": arm, "texts": len(names), "loss": loss}
            rows.append(row | {"perplexity": None if loss is None else exp(min(loss, 700)), "by_text": losses})
    return rows
