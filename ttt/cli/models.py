"""The options that choose a model and where it runs, and loading by them."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

import ttt
from ttt.errors import ConfigError


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


Model = Annotated[str, typer.Option(help="A Qwen3 or LLaMA model: a name on the Hugging Face hub, or a folder.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps. auto: a CUDA GPU if there is one.")]
Dtype = Annotated[Precision, typer.Option(help="auto: bfloat16 on a GPU that has it, else float32.")]
Attention = Annotated[
    str, typer.Option(help="sdpa, eager or flash_attention_2. auto: flash-attn where it can run, else sdpa.")
]


def placement(device: str, dtype: Precision, attention: str) -> dict[str, Any]:
    """The keywords for `ttt.load`, with each "auto" decided."""
    import torch
    from transformers.utils import is_flash_attn_2_available

    try:
        place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
        torch.zeros(1, device=place).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ConfigError(f"The device {device!r} is not available. Use --device cpu, or auto.") from None
    on_cuda = place.type == "cuda"
    is_ampere = on_cuda and torch.cuda.get_device_capability(place)[0] >= 8
    if dtype == Precision.auto:
        dtype = Precision.bfloat16 if is_ampere else Precision.float32

    can_flash = is_ampere and dtype != Precision.float32 and is_flash_attn_2_available()
    if attention in ("flash", "flash-attn", "flash_attention_2"):
        if not can_flash:
            raise ConfigError(
                "flash-attn needs an Ampere or later GPU, a 16-bit --dtype and `pip install flash-attn`. "
                "Without them, use --attention sdpa."
            )
        attention = "flash_attention_2"
    elif attention == "auto":
        attention = "flash_attention_2" if can_flash else "sdpa"
    elif attention not in ("sdpa", "eager"):
        raise ConfigError(f"--attention must be auto, sdpa, eager or flash_attention_2; got {attention!r}.")
    return {"device_map": str(place), "dtype": dtype.value, "attn_implementation": attention}


def quieten() -> None:
    """Our errors replace the libraries' reports. Progress bars of downloads stay, on a terminal."""
    import sys

    from huggingface_hub.utils import logging as hub_logging
    from transformers.utils import logging

    logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def settings_for(name: str, **changes: Any) -> ttt.TTTConfig:
    """The checkpoint's own fast-weight settings, or the ridge rule's, with the changes that are not None."""
    from ttt.modeling.loading import load_config, stored_settings

    model_config = load_config(name)
    config, depth = stored_settings(model_config) or ttt.TTTConfig(rule="ridge"), model_config.num_hidden_layers
    if config.rule == "learned" and changes.get("layers") not in (None, list(config.layers or ())):
        raise ConfigError(f"{name!r} has fast weights trained for layers {config.layers}. Leave out --layers.")
    return replace(config, **{key: value for key, value in changes.items() if value is not None}).for_depth(depth)


def load_patched(name: str, config: ttt.TTTConfig, place: dict[str, Any]) -> Any:
    """The model, with fast weights by `config`."""
    keys = {"ttt_mode": True, "ttt_rule": config.rule} | config.to_checkpoint()
    return ttt.load(name, **keys, **place)


def parse_numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ConfigError(f"{option} must be whole numbers, such as 6,12,18; got {text!r}.") from None
