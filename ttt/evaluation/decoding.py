"""Plain greedy decoding after a prompt of any length, whatever the checkpoint's generation settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ttt.modeling.hooks import cache_keyword
from ttt.modeling.past import SINKS
from ttt.modeling.patching import config_of, device_of

_PIECE = 2048


def positions_of(model_config: Any) -> int:
    """The longest text that full attention can read. YaRN extends it, also where the config does not say so."""
    rope, stated = model_config.rope_parameters, model_config.max_position_embeddings
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, int(rope["factor"] * rope.get("original_max_position_embeddings", stated)))


def can_read(lm: Any, tokens: int, window: int | None = None) -> bool:
    """Whether attention stays within the model's positions, over all the tokens or in a stream with this window."""
    spanned = tokens if window is None else min(tokens, SINKS + window + config_of(lm).chunk_size)
    return spanned <= positions_of(lm.config)


def stop_ids(lm: Any, tokenizer: Any) -> list[int]:
    own = lm.generation_config.eos_token_id
    return [id for id in (*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id) if id is not None]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For decoding. On recent GPUs SDPA prefers cuDNN, which builds a plan for each new length, so at every step."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def greedy(lm: Any, ids: list[int], max_new_tokens: int, stops: list[int]) -> list[int]:
    """The ids that follow, up to and with the first of `stops`. Call it inside `own_pass`."""
    cache = {cache_keyword(lm.model): DynamicCache(config=lm.config)}
    tokens = torch.tensor([ids], device=device_of(lm.get_input_embeddings()))
    new: list[int] = []
    while len(new) < max_new_tokens and not (new and new[-1] in stops):
        for piece in pieces(lm, tokens):
            hidden = lm.model(input_ids=piece, use_cache=True, **cache)[0][:, -1:]
        tokens = lm.lm_head(hidden).argmax(-1).to(tokens.device)
        new.append(int(tokens))
    return new


def pieces(lm: Any, ids: Tensor) -> tuple[Tensor, ...]:
    """Ids [1, n], in the parts in which to pass them through the model and its cache."""
    return ids.split(_PIECE, 1) if builds_a_square(lm.config, ids.device, lm.model.norm.weight.dtype) else (ids,)


def builds_a_square(model_config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether one pass over n tokens would build a mask or scores of n × n."""
    slides = "sliding_attention" in (getattr(model_config, "layer_types", None) or ())
    kind = model_config._attn_implementation
    # On a GPU, only SDPA's 16-bit kernels for Ampere and later take grouped keys.
    unfused = device.type == "cuda" and (dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8)
    return kind == "eager" or ((slides or unfused) and "flash" not in kind)
