"""A model as the evaluations run it: its positions stretched if asked, and its decoding plain."""

from typing import Any

from transformers import GenerationConfig

from ttt.errors import ConfigError
from ttt.modeling.parts import rule_modules
from ttt.modeling.patching import config_of


def yarn_of(model_config: Any) -> float | None:
    """The factor by which a checkpoint stretches its own positions."""
    rope = model_config.rope_parameters
    return rope.get("factor") if rope["rope_type"] == "yarn" else None


def stretched(model_config: Any, yarn: float | None) -> dict[str, Any]:
    """The keys of the config that give it this YaRN factor."""
    if yarn is None:
        return {}
    rope = model_config.rope_parameters
    if rope["rope_type"] not in ("default", "yarn"):
        raise ConfigError(f"This model already scales its positions ({rope['rope_type']}). Leave out --yarn.")
    # Qwen3's config has 40,960 positions: the 32,768 that it was trained on, and room for a reply.
    trained = rope.get("original_max_position_embeddings") or 1 << model_config.max_position_embeddings.bit_length() - 1
    scaled = {"rope_type": "yarn", "factor": yarn, "original_max_position_embeddings": trained}
    return {"rope_parameters": rope | scaled, "max_position_embeddings": int(trained * yarn)}


def decode_greedily(lm: Any) -> None:
    """Drop the checkpoint's own generation settings, such as a repetition penalty, but for its end tokens."""
    lm.generation_config = GenerationConfig(eos_token_id=lm.generation_config.eos_token_id)


def require_trained(lm: Any) -> None:
    config = config_of(lm)
    reasons = [config.make_rule().why_idle(rule_modules(lm, layer)) for layer in config.layers or ()]
    if all(reasons):
        raise ConfigError(f"This model's fast weights are untrained: {reasons[0]}. Train them with `ttt train`.")
