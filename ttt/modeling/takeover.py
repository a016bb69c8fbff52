"""Answer a model's calls with a driver of our own, which runs the decoder as often as it needs to."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ttt.errors import UnsupportedError
from ttt.modeling.cache import Carried, CarrierCache, cache_in, carrier
from ttt.modeling.layout import find_layout
from ttt.modeling.parts import argument_names, cache_keyword
from ttt.modeling.probes import active_probe

# (what the cache carried, ids [B, T], which of them are not padding, how many of the last columns the model
# generated itself, how many of the last need logits) -> their hidden states, and what the cache is to carry on.
Drive = Callable[[Any, Tensor, Tensor, int, int], tuple[Tensor, Carried]]

_REFUSED = ("inputs_embeds", "output_attentions", "output_hidden_states")


def take_over(lm: Any, drive: Drive, *, bounded: bool) -> dict[str, Any]:
    """The attributes that, set on `lm`, send its calls to `drive`. `bounded`: positions never run out."""
    stock = lm.forward

    @torch.compiler.disable
    def forward(*args: Any, ttt_generated: int = 0, **kwargs: Any) -> Any:
        if active_probe.get() is not None:  # a stream's or a session's call
            return stock(*args, **kwargs)
        return _forward(lm, drive, dict(zip(argument_names(lm), args, strict=False)) | kwargs, ttt_generated)

    forward.__signature__ = inspect.signature(stock)  # `generate()` chooses its inputs by it
    counting = {"forward": forward, "_update_model_kwargs_for_generation": _counting(lm)}
    return counting | refusals(lm) | ({"_get_stopping_criteria": _without_reminder(lm)} if bounded else {})


def _forward(lm: Any, drive: Drive, inputs: dict[str, Any], generated: int) -> Any:
    if given := [name for name in _REFUSED if inputs.get(name) is not None and inputs[name] is not False]:
        raise UnsupportedError(f"Inside `ttt.learning`, the model takes no `{given[0]}`. Make that call outside it.")
    ids, cache, keep = inputs.get("input_ids"), cache_in(inputs), inputs.get("logits_to_keep", 0)
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise UnsupportedError("Inside `ttt.learning`, the model needs `input_ids` of shape [rows, tokens].")
    layout = find_layout(inputs, *ids.shape)
    if layout.starts is not None:
        raise UnsupportedError(
            "Inside `ttt.learning`, documents cannot be packed (`position_ids` that restart). Give each its own row."
        )
    if cache is None and (lm.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]):
        cache = DynamicCache()
    own = CarrierCache() if cache is None else carrier(cache)
    count = min(keep, ids.shape[1]) if isinstance(keep, int) and keep else ids.shape[1]
    hidden, own.carried = drive(own.carried, ids, layout.real, generated, count)
    own.seen += ids.shape[1]

    with torch.no_grad():
        logits, labels = lm.lm_head(hidden if isinstance(keep, int) else hidden[:, keep]), inputs.get("labels")
        loss = None if labels is None else lm.loss_function(logits, labels, vocab_size=lm.config.vocab_size)
    output = CausalLMOutputWithPast(loss=loss, logits=logits.to(ids.device), **{cache_keyword(lm): cache})
    return output.to_tuple() if inputs.get("return_dict") is False else output


def _counting(lm: Any) -> Callable[..., dict[str, Any]]:
    """`generate()` calls this after the prompt and after each step, and passes what it returns to the next."""
    update = lm._update_model_kwargs_for_generation

    @wraps(update)
    def counting(*args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = update(*args, **kwargs)
        return inputs | {"ttt_generated": inputs.get("ttt_generated", 0) + 1}

    return counting


def _without_reminder(lm: Any) -> Callable[..., Any]:
    """`generate()` would warn that the text has outgrown the model's positions, which under a window it never does."""
    build = lm._get_stopping_criteria

    @wraps(build)
    def without_reminder(*args: Any, **kwargs: Any) -> Any:
        for criterion in (criteria := build(*args, **kwargs)):
            if hasattr(criterion, "max_position_embeddings"):
                criterion.max_position_embeddings = None
        return criteria

    return without_reminder


def refusals(lm: Any) -> dict[str, Any]:
    """The attributes that refuse each kind of decoding under which a rule would write the wrong tokens."""
    return {
        "_validate_generation_mode": partial(_validate_generation_mode, lm),
        "init_continuous_batching": _refuse_continuous_batching,
    }


def _validate_generation_mode(lm: Any, generation_mode: Any, *args: Any, **kwargs: Any) -> None:
    if generation_mode == "assisted_generation":
        raise UnsupportedError(
            "Assisted decoding (`assistant_model`, `prompt_lookup_num_tokens`, `assistant_early_exit`) would "
            "write rejected drafts to the fast weights. Use greedy decoding, sampling or beam search."
        )
    type(lm)._validate_generation_mode(lm, generation_mode, *args, **kwargs)


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        'Continuous batching (`generate_batch`, `cache_implementation="paged"`) has no place for each '
        "row's fast weights. Call `generate()` on a left-padded batch."
    )
