"""How much memory a run needs on each device, computed from its shapes."""

from typing import Any

from ttt.config import TTTConfig
from ttt.training.engines import Setup
from ttt.training.loss import LOGITS_AT_ONCE
from ttt.training.models import add_fast_weights, skeleton
from ttt.training.recipe import Recipe


def estimate(recipe: Recipe, setup: Setup, model_config: Any, config: TTTConfig | None) -> dict[str, Any]:
    """Counts of parameters, and gigabytes for each use. The allocator's slack and the engine's buffers are left out."""
    add_fast_weights(lm := skeleton(model_config), recipe, config)
    frozen = sum(p.numel() for p in lm.parameters() if not p.requires_grad)
    trained = sum(p.numel() for p in lm.parameters() if p.requires_grad)
    if recipe.lora:
        wrapped = [m for name, m in lm.named_modules() if name.split(".")[-1] in recipe.lora.targets]
        trained += recipe.lora.rank * sum(m.in_features + m.out_features for m in wrapped)

    narrow = 2 if setup.precision == "bf16" else 4  # bytes of an activation, or of a frozen weight
    weights, optimiser = narrow * frozen + 4 * trained, 8 * trained
    if setup.is_deepspeed:  # it keeps its fp32 weights with the optimiser
        weights, optimiser = narrow * (frozen + trained), 12 * trained
    sharers = setup.ranks if setup.is_sharded else 1
    head = lm.lm_head.weight
    if setup.engine in ("fsdp2", "zero3"):  # the head and two layers are whole at a time
        layer = sum(p.numel() for p in lm.model.layers[0].parameters())
        weights = weights // sharers + narrow * (head.numel() + 2 * layer)

    tokens = recipe.micro_batch_size * recipe.data.row_length // recipe.context_parallel
    sizes = {
        "weights": weights,
        "gradients": 4 * trained // sharers,
        "optimizer": optimiser // sharers,
        "activations": tokens * _bytes_per_token(recipe, setup, model_config, narrow),
        "fast_weights": _rule_bytes(recipe, model_config, config, tokens),
        "loss": 10 * min(LOGITS_AT_ONCE, tokens * len(head)) + (4 + narrow) * head.numel() * head.requires_grad,
    }
    gigabytes = {name: round(size / 1e9, 3) for name, size in (sizes | {"total": sum(sizes.values())}).items()}
    return {"parameters": frozen + trained, "trained_parameters": trained, "memory_gb": gigabytes}


def _bytes_per_token(recipe: Recipe, setup: Setup, config: Any, narrow: int) -> int:
    d, f, attended = config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim
    # Two norms, which work in fp32; queries, keys, values and their result; the MLP's four wide tensors.
    layer = (16 + 4 * narrow) * d + (8 + 4 * narrow) * attended + 4 * narrow * f
    if recipe.gradient_checkpointing:  # each layer's input, and one layer with its gradients
        residual = narrow if setup.is_sharded or recipe.mode == "fast_weights" else 4  # autocast leaves it fp32
        return config.num_hidden_layers * residual * d + 3 * layer // 2
    return config.num_hidden_layers * layer


def _rule_bytes(recipe: Recipe, model_config: Any, config: TTTConfig | None, tokens: int) -> int:
    """Keys, values and reads in fp32, and the Δ that each chunk read."""
    if config is None:
        return 0
    d, f = model_config.hidden_size, model_config.intermediate_size
    deltas = tokens // config.chunk_size + 2 * recipe.micro_batch_size * recipe.context_parallel
    return (
        4 * (tokens * (f + 3 * d) + deltas * d * f) * (1 if recipe.gradient_checkpointing else len(config.layers or ()))
    )
