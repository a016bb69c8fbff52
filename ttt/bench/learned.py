"""The learned rule beside the unpatched model, with random weights at the layer shape of Qwen3-4B."""

import copy
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config
from transformers.utils import is_flash_attn_2_available

from ttt.bench.timing import Row, alternate, row
from ttt.config import TTTConfig
from ttt.evaluation.decoding import builds_a_square, without_cudnn_attention
from ttt.measuring import measured
from ttt.modeling.hooks import cache_keyword
from ttt.modeling.patching import patch

_VOCABULARY = 1024  # a large head would hide the rule's cost
_LONG = (32_768, 131_072)


@dataclass
class LearnedBench:
    """`scale` divides every width and length, for a quick run whose figures mean little."""

    device: torch.device
    dtype: torch.dtype
    attention: str
    repeats: int | None = None
    scale: int = 1

    def prefill(self) -> Iterator[Row]:
        on_gpu = self.device.type == "cuda"
        yield self._prefill("learned prefill", 8192, self.attention, 10 if on_gpu else 2, at_most=1.08)
        can_flash = is_flash_attn_2_available() and self.dtype != torch.float32
        for attention in (["sdpa", "flash_attention_2"] if can_flash else ["sdpa"]) if on_gpu else ():
            is_square = attention == "sdpa" and builds_a_square(Qwen3Config(), self.device, self.dtype)
            for tokens in (8192, *(() if is_square else _LONG))[attention == self.attention :]:
                yield self._prefill(f"learned prefill, {tokens:,} tokens, {attention}", tokens, attention, 3)

    @torch.no_grad()
    def decoding(self) -> Iterator[Row]:
        tokens, calls = (8192 if self.device.type == "cuda" else 1024) // self.scale, []
        for model in self._pair:
            cache = {cache_keyword(model.model): DynamicCache(), "use_cache": True, "logits_to_keep": 1}
            model(self._ids(tokens), **cache)
            calls.append(partial(model, self._ids(1), **cache))
            calls[-1]()
        steps = 20 * (self.repeats or (25 if self.device.type == "cuda" else 5))
        with without_cudnn_attention():  # or whichever goes first at a length would pay for both
            pairs = alternate(calls[0], calls[1], steps, self.device)
        method = f"one token after {tokens:,}, with Δ written; the one step in a chunk that writes is not counted"
        yield row("learned decoding", pairs, "s", method, at_most=1.05)

    def training_step(self) -> Iterator[Row]:
        tokens, chunk, repeats = (8192, 1024, 10) if self.device.type == "cuda" else (1024, 256, 3)
        models = self._patched(self._stock, chunk), self._stock
        for model in models:
            self._step(model, tokens if self.device.type == "cuda" else 16 * self.scale)
        ours, stock = (partial(self._step, model, tokens) for model in models)
        pairs = alternate(ours, stock, self.repeats or repeats, self.device)
        method = f"forward and backward for all weights, {tokens // self.scale:,} tokens, chunk {chunk // self.scale}"
        yield row("learned training step", pairs, "s", method, at_most=1.15)

    def training_memory(self) -> Iterator[Row]:
        """With the adapted layer alone, so that no other layer's activations hide the rule's."""
        vars(self).pop("_pair", None)
        vars(self).pop("_stock", None)
        stock, peaks = self._built(1), []
        for chunk in (512, 4096):
            gc.collect()
            model = self._patched(stock, chunk)
            with measured(self.device) as idle:
                pass
            with measured(self.device) as cost:
                self._step(model, 8192)
            peaks.append(cost.peak_bytes - idle.peak_bytes + sum(p.nbytes for p in model.parameters()))
        method = f"peak of one step on {8192 // self.scale:,} tokens in one layer: chunk 512 against chunk 4,096"
        yield row("learned training memory", [(peaks[0], peaks[1])], "bytes", method, at_most=1.2)

    @torch.no_grad()
    def _prefill(self, name: str, tokens: int, attention: str, repeats: int, **limit: float) -> Row:
        ids, peaks = self._ids(tokens // self.scale), dict[str, int]()
        for model, key in zip(self._pair, ("peak_bytes", "baseline_peak_bytes"), strict=True):
            model.set_attn_implementation(attention)
            with measured(self.device) as cost:  # which also warms it up
                model(ids if self.device.type == "cuda" else ids[:, :32], use_cache=True, logits_to_keep=1)
            peaks |= {key: cost.peak_bytes} if self.device.type == "cuda" else {}
        ours, stock = (partial(model, ids, use_cache=True, logits_to_keep=1) for model in self._pair)
        pairs = alternate(ours, stock, self.repeats or repeats, self.device)
        for model in self._pair:
            model.set_attn_implementation(self.attention)
        return row(name, pairs, "s", f"{ids.shape[1]:,} tokens, chunk {1024 // self.scale:,}", **peaks, **limit)

    def _step(self, model: Any, tokens: int) -> None:
        ids = self._ids(tokens // self.scale)
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        model.eval().zero_grad()

    def _ids(self, tokens: int) -> torch.Tensor:
        return torch.randint(_VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0)).to(self.device)

    @cached_property
    def _stock(self) -> Any:
        return self._built(6)

    @cached_property
    def _pair(self) -> tuple[Any, Any]:
        return self._patched(self._stock, 1024), self._stock

    def _built(self, layers: int) -> Any:
        config = Qwen3Config(
            vocab_size=_VOCABULARY,
            hidden_size=2560 // self.scale,
            intermediate_size=9728 // self.scale,
            num_hidden_layers=layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            head_dim=max(128 // self.scale, 8),
            max_position_embeddings=max(_LONG),
        )
        with self.device, torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype, attn_implementation=self.attention)
        return model.eval()

    def _patched(self, stock: Any, chunk: int) -> Any:
        """A model that shares the stock one's weights, and whose first layer writes."""
        twin = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
        patch(twin, TTTConfig(layers=[0], chunk=chunk // self.scale))
        torch.nn.init.normal_(twin.model.layers[0].mlp.ttt_conv.weight, std=1e-3)
        return twin
