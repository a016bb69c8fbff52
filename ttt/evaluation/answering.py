"""Greedy answers to many short prompts at once, each with its own Δ or after a shared context."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from ttt.evaluation.decoding import pieces, without_cudnn_attention
from ttt.modeling.hooks import Probe, cache_keyword, probing
from ttt.modeling.patching import device_of, own_pass
from ttt.tokens import decode

_ROWS, _BATCH_TOKENS = 32, 8192


def answer_all(
    lm: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    deltas_for: Callable[[int], Mapping[int, Tensor]] = lambda index: {},
    *,
    share_start: bool = False,
) -> list[str]:
    """What each prompt would get alone. With `share_start`, what they begin with is read once, with no Δ."""
    device, keyword = device_of(lm.get_input_embeddings()), cache_keyword(lm.model)
    start = _common_start([prompt[:-1] for prompt in prompts]) if share_start else []
    rows = min(_ROWS, max(_BATCH_TOKENS // max(map(len, prompts)), 1))
    answers, cache = [], DynamicCache()
    with own_pass(lm), without_cudnn_attention():
        for piece in pieces(lm, torch.tensor([start], device=device)) if start else ():
            with probing(Probe()):
                lm.model(input_ids=piece, use_cache=True, **{keyword: cache})
        for first in range(0, len(prompts), rows):
            batch = range(first, min(first + rows, len(prompts)))
            ends = [torch.tensor(prompts[index][len(start) :]) for index in batch]
            padded = pad_sequence(ends, batch_first=True, padding_value=-1, padding_side="left")
            ids = torch.cat([padded.new_tensor([start] * len(batch)), padded], 1).to(device)
            own_cache = copy.deepcopy(cache)
            own_cache.batch_repeat_interleave(len(batch))
            with probing(Probe(_stacked([deltas_for(index) for index in batch]))):
                output = lm.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    max_new_tokens=max_new_tokens,
                    do_sample=False,
                    use_cache=True,
                    pad_token_id=tokenizer.eos_token_id,
                    **{keyword: own_cache},
                )
            answers += [decode(tokenizer, row) for row in output[:, ids.shape[1] :].tolist()]
    return answers


def _stacked(rows: list[Mapping[int, Tensor]]) -> Mapping[int, Tensor]:
    if all(row is rows[0] for row in rows):
        return rows[0]
    examples = {layer: delta for row in rows for layer, delta in row.items()}
    return {
        layer: torch.stack([row[layer] if layer in row else torch.zeros_like(example) for row in rows])
        for layer, example in examples.items()
    }


def _common_start(rows: list[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
