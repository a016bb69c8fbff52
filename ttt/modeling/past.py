"""What attention remembers between the passes of a stream, and how it is kept bounded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ttt.modeling.hooks import cache_keyword
from ttt.modeling.patching import device_of

SINKS = 4  # the first tokens, which attention needs as somewhere to rest (Xiao et al., arXiv 2309.17453)


@dataclass(frozen=True)
class Past:
    """Each layer's keys and values [1, heads, n, width], at positions 0 to n - 1. Never changed in place."""

    layers: tuple[tuple[Tensor, Tensor], ...] = ()

    def __len__(self) -> int:
        return self.layers[0][0].shape[2] if self.layers else 0

    def attend(self, lm: Any, ids: Tensor) -> tuple[Tensor, "Past"]:
        """Run ids [n] through the decoder after this past. Return their hidden states and the longer past."""
        cache = DynamicCache()
        for index, (keys, values) in enumerate(self.layers):
            cache.update(keys[:, :, :0].to(values.dtype), values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys.to(values.dtype), values
        ids = ids.to(device_of(lm.get_input_embeddings()))
        hidden = lm.model(input_ids=ids[None], use_cache=True, **{cache_keyword(lm.model): cache})[0][0]
        layers = []
        for index, layer in enumerate(cache.layers):
            keys = layer.keys.detach()
            if self.layers and (old := self.layers[index][0]).dtype != keys.dtype:
                keys = torch.cat([old, keys[:, :, len(self) :]], 2)  # see `trimmed`
            layers.append((keys, layer.values.detach()))
        return hidden, Past(tuple(layers))

    def trimmed(self, lm: Any, window: int | None) -> "Past":
        """Keep the sinks and the last `window` tokens, and turn those back to follow the sinks.

        Positions so stay small however long the text is. Keys are kept in fp32, as they may be turned
        many times. The angles come from the frequencies alone: the model's cos and sin carry YaRN's scale.
        """
        dropped = 0 if window is None else len(self) - SINKS - window
        if dropped <= 0:
            return self
        angles = -dropped * lm.model.rotary_emb.inv_freq.float()
        layers = []
        for keys, values in self.layers:
            cos, sin = angles.cos().to(keys.device), angles.sin().to(keys.device)
            x, y = keys[:, :, SINKS + dropped :].chunk(2, dim=-1)
            turned = torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)
            kept = torch.cat([values[:, :, :SINKS], values[:, :, SINKS + dropped :]], 2)
            layers.append((torch.cat([keys[:, :, :SINKS], turned], 2), kept))
        return Past(tuple(layers))


def has_fixed_rotation(lm: Any, positions: int) -> bool:
    """Whether the rotary frequencies stay the same up to `positions`; some kinds change with the length."""
    rope = lm.config.rope_parameters
    if rope["rope_type"] == "longrope":
        return positions <= rope.get("original_max_position_embeddings", lm.config.max_position_embeddings)
    return "dynamic" not in rope["rope_type"] or positions <= lm.config.max_position_embeddings
