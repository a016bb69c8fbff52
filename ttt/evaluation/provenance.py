"""What a result was measured on."""

import platform
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ttt.modeling.patching import config_of, device_of
from ttt.sessions.binding import binding_of
from ttt.writers import ALGORITHM


def identity(lm: Any, tokenizer: Any) -> dict[str, Any]:
    """What must not change while a job is resumed."""
    binding = binding_of(lm, tokenizer)
    return {
        "weights": binding["weights"],
        "tokenizer": binding["tokenizer"],
        "dtype": str(lm.model.norm.weight.dtype).removeprefix("torch."),
        "algorithm": ALGORITHM,
        **{f"ttt_{name}": value for name, value in asdict(config_of(lm)).items()},
    }


def environment(lm: Any) -> dict[str, Any]:
    return {
        "revision": getattr(lm.config, "_commit_hash", None),
        "attention": lm.config._attn_implementation,
        **machine(device_of(lm.model.norm)),
    }


def machine(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("inplace-ttt", "torch", "transformers", "tokenizers", "wonderwords", "bm25s"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "threads": torch.get_num_threads(), "versions": versions}
