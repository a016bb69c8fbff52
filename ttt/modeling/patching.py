"""Give a live model fast weights, and take them away again."""

import copy
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn
from torch.utils.hooks import RemovableHandle

from ttt.config import TTTConfig
from ttt.errors import ConfigError, UnsupportedError
from ttt.modeling.families import causal_lm
from ttt.modeling.hooks import DecoderHook, MLPHook, before_attention, before_down_proj
from ttt.modeling.modules import ChunkConv, Projection
from ttt.rules.delta import full_precision

Model = TypeVar("Model", bound=nn.Module)

_mode_lock = threading.Lock()


@dataclass
class Patch:
    """What `patch` did to one model. It is kept on the model, as `_ttt`."""

    config: TTTConfig
    decoder_hook: DecoderHook
    handles: list[RemovableHandle] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    readers: int = 0  # open `own_pass` blocks
    was_training: list[nn.Module] = field(default_factory=list)

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.config.layers or ())


def patch(model: Model, config: TTTConfig | None = None) -> Model:
    """Make the last MLP projection of the chosen layers fast, in place, and return the model.

    The base weights are never written. The learned rule adds `ttt_conv` and `ttt_proj` to each
    adapted MLP; the ridge rule adds no parameter.
    """
    lm = causal_lm(model)
    config = TTTConfig() if config is None else config
    if not isinstance(config, TTTConfig):
        raise ConfigError(f"Expected a `ttt.TTTConfig`; got {config!r}. Write `ttt.TTTConfig(rule=...)`.")
    if is_patched(lm):
        raise ConfigError("This model is already patched. To change its settings, call `ttt.unpatch` first.")
    refuse_tensor_parallelism(lm)
    config = config.for_depth(lm.config.num_hidden_layers)

    state = Patch(config, DecoderHook(config))
    state.handles.append(lm.model.register_forward_pre_hook(state.decoder_hook, with_kwargs=True))
    for index in state.layers:
        layer = lm.model.layers[index]
        if config.rule == "learned":
            _add_parameters(layer, lm.config, config)
        state.handles += [
            layer.self_attn.register_forward_pre_hook(before_attention, with_kwargs=True),
            layer.mlp.register_forward_hook(MLPHook(index, config), prepend=True, always_call=True),
        ]
    if config.rule == "learned":
        overrides = {
            "_validate_generation_mode": partial(_validate_generation_mode, lm),
            "init_continuous_batching": _refuse_continuous_batching,
        }
        vars(lm).update(overrides)
        state.overrides += overrides
    _set_config_keys(lm, config.to_checkpoint())
    lm._ttt = state
    hook_down_projections(lm)
    return model


def hook_down_projections(lm: Any) -> None:
    """Tap each adapted `down_proj` that is not tapped. A quantiser replaces them while a checkpoint loads."""
    state = patch_of(lm)
    for index in state.layers:
        down_proj = lm.model.layers[index].mlp.down_proj
        if before_down_proj not in down_proj._forward_pre_hooks.values():
            state.handles.append(down_proj.register_forward_pre_hook(before_down_proj))


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model. Trained `ttt_conv` and `ttt_proj` are dropped."""
    lm, state = causal_lm(model), patch_of(model)
    for handle in state.handles:
        handle.remove()
    for index in state.layers:
        for name in ("ttt_conv", "ttt_proj"):
            if hasattr(lm.model.layers[index].mlp, name):
                delattr(lm.model.layers[index].mlp, name)
    for name in (*state.overrides, "_ttt"):
        delattr(lm, name)
    _set_config_keys(lm, {})
    return model


def is_patched(model: nn.Module) -> bool:
    """Whether the model has fast weights."""
    return hasattr(causal_lm(model), "_ttt")


def config_of(model: nn.Module) -> TTTConfig:
    """The settings of a patched model, with every default filled in."""
    return patch_of(model).config


def patch_of(model: nn.Module) -> Patch:
    if not is_patched(model):
        raise ConfigError('This model has no fast weights. Call `ttt.patch(model, ttt.TTTConfig(rule="ridge"))` first.')
    return causal_lm(model)._ttt


@contextmanager
def own_pass(lm: Any) -> Iterator[None]:
    """Run a patched model the same way whatever the caller's modes: no autocast, no graph, eval mode.

    Inference mode is off, so that a backward pass can be asked for inside. In train mode, dropout
    would make results vary and gradient checkpointing would drop the cache; it comes back when the
    last thread leaves.
    """
    state = patch_of(lm)
    with _mode_lock:
        if state.readers == 0 and (lm.training or lm.model.training):
            state.was_training = [module for module in lm.modules() if module.training]
            lm.eval()
        state.readers += 1
    try:
        with torch.inference_mode(False), torch.no_grad(), full_precision(device_of(lm.model.norm)):
            yield
    finally:
        with _mode_lock:
            state.readers -= 1
            while state.readers == 0 and state.was_training:
                state.was_training.pop().training = True


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes, which for an offloaded one is not where its weights lie."""
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(module.parameters()).device


def materialised(module: nn.Module) -> AbstractContextManager[object]:
    """Make a module's own weights readable, also if they are offloaded."""
    return align_module_device(module) if has_offloaded_params(module) else nullcontext()


def _add_parameters(layer: Any, model_config: Any, config: TTTConfig) -> None:
    norm = layer.post_attention_layernorm  # unlike `down_proj`, never quantised
    placement = {"device": device_of(norm), "dtype": norm.weight.dtype}
    with torch.inference_mode(False):
        layer.mlp.ttt_conv = ChunkConv(model_config.hidden_size, **placement).train(layer.training)
        if config.proj:
            projection = Projection(model_config.hidden_size, model_config.initializer_range, **placement)
            layer.mlp.ttt_proj = projection.train(layer.training)


def _set_config_keys(lm: Any, keys: dict[str, Any]) -> None:
    """Replace the `ttt_*` keys that `save_pretrained` writes, in a copy: models may share a config."""
    shared, own = lm.config, copy.deepcopy(lm.config)
    for name in [name for name in vars(own) if name.startswith("ttt_")]:
        delattr(own, name)
    own.update(keys)
    for module in lm.modules():
        if vars(module).get("config") is shared:
            module.config = own


def refuse_tensor_parallelism(lm: Any) -> None:
    if (getattr(lm, "_tp_size", None) or 1) > 1:
        raise UnsupportedError(
            "Tensor parallelism splits `down_proj` along the dimension that Δ shares. "
            "Load the model without `tp_plan`; `device_map` and FSDP keep that dimension whole."
        )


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
