"""Which architectures can be patched, and where their parts are."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ttt.errors import UnsupportedError

# Each `model_type`, with its architecture's name in GGUF. They share one layout:
# `model.layers[i].{self_attn, mlp.down_proj}` and `model.rotary_emb`.
FAMILIES = {"llama": "llama", "qwen3": "qwen3", "qwen2": "qwen2", "mistral": "llama", "smollm3": "smollm3"}


def require_family(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(
            f"The architecture {model_type!r} is not supported. "
            f"Use a causal language model whose `model_type` is one of {', '.join(map(repr, FAMILIES))}."
        )


def causal_lm(model: object) -> Any:
    """The transformers causal language model in `model`, which PEFT, DDP or torch.compile may wrap."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is not None:
        require_family(found.config.model_type)
    if not hasattr(found, "lm_head"):
        raise UnsupportedError(
            f"A {type(model).__name__} is not a causal language model of transformers. "
            "Load the model with `ttt.load(name)` or `AutoModelForCausalLM`."
        )
    return found
