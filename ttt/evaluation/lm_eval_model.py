"""A patched model for lm-eval. Importing this module registers it there as "ttt"."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import get_dtype
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.config import TTTConfig
from ttt.errors import ConfigError
from ttt.modeling.hooks import Probe, probing
from ttt.modeling.loading import load, load_config
from ttt.modeling.patching import config_of, is_patched, patch
from ttt.stream import Stream

_UNBOUNDED = 2**24


@register_model("ttt")
class TTTLM(HFLM):
    """lm-eval's Hugging Face model, with a checkpoint's own fast weights, or else the ridge rule.

    `write=False` switches the write off. `window` bounds attention: by default to 256 tokens for
    the ridge rule, and not at all for the learned one. Every request starts from Δ = 0.
    """

    def __init__(self, pretrained: Any, write: bool = True, window: int | None = None, **options: Any) -> None:
        if not isinstance(write, bool):
            raise ConfigError(f"`write` must be True or False; got {write!r}.")
        super().__init__(pretrained, **options)
        if not is_patched(self.model):
            patch(self.model, TTTConfig(rule="ridge"))
        self.write = write
        self.window = 256 if window is None and config_of(self.model).rule == "ridge" else window
        if self.window is not None:
            self._max_length = options.get("max_length") or _UNBOUNDED

    def _get_config(self, pretrained: str, *, revision: str = "main", subfolder: str = "", **unused: Any) -> None:
        self._config = load_config(pretrained, revision=revision, subfolder=subfolder)

    def _create_model(self, pretrained: str, revision: str, dtype: Any, subfolder: str = "", **options: Any) -> None:
        foreign = ("peft", "delta", "autogptq", "gptqmodel", "gguf_file", "tp_plan")
        if given := [name for name in foreign if options.get(name)]:
            raise ConfigError(f"The ttt model takes no `{given[0]}`. Load the model yourself, and pass it to `TTTLM`.")
        own = {k: v for k, v in options.items() if k.startswith(("ttt_", "rope_")) or k == "attn_implementation"}
        place = "auto" if options.get("parallelize") else str(self.device)
        hub = {"revision": revision, "subfolder": subfolder}
        self._model = load(pretrained, dtype=get_dtype(dtype), device_map=place, **hub, **own)

    def _switch(self) -> AbstractContextManager[object]:
        return nullcontext() if self.write else probing(Probe())

    def _model_call(self, *args: Any, **options: Any) -> Tensor:
        with self._switch():
            return super()._model_call(*args, **options)

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **options: Any) -> list[tuple[float, bool]]:
        if self.window is None:
            return super()._loglikelihood_tokens(requests, *args, **options)
        results = []
        for texts, context, continuation in requests:
            stream = Stream(self.model, self.window, self.write)
            stream.read(context)
            # A request with no texts is a piece of a rolling loss, which needs no greedy answer.
            said = stream.generate((), len(continuation), eos_token_id=[]).tolist() if texts else None
            results.append((-stream.read(continuation).double().sum().item(), said == continuation))
        return results

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        if self.window is None:
            with self._switch():
                return super()._model_generate(context, max_length, stop, **options)
        if options.get("num_beams", 1) > 1 or options.get("do_sample"):
            raise ConfigError("With a `window`, decoding is greedy. Leave sampling and beams out of `gen_kwargs`.")
        rows = [
            Stream(self.model, self.window, self.write).generate(ids[real.bool()], max_length - context.shape[1])
            for ids, real in zip(context, options["attention_mask"], strict=True)
        ]
        return torch.cat([context, pad_sequence(rows, True, self.tokenizer.pad_token_id).to(context.device)], 1)
