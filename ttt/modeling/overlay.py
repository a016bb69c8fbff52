"""The small checkpoint of a run that trained only fast weights: what it holds, and how it goes over its base.

Its config.json names the base as `ttt_base`. The tensors are `ttt_conv`, `ttt_proj` and any LoRA factors.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ttt.errors import LoadError
from ttt.modeling.parts import is_fast_parameter, materialised

FILE = "fast_weights.safetensors"
FORMAT = "1"
_SAMPLE = 16  # values of each tensor that identify a base
_ROUNDING = 2**-7  # relative: twice the most that bf16 moves a value

Samples = Mapping[str, list[float]]


def base_samples(lm: Any) -> Samples:
    """The first values of each base tensor. Quantised ones are left out."""
    samples = {}
    for prefix, module in lm.named_modules():
        with materialised(module):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                is_plain = type(parameter) is torch.nn.Parameter and parameter.is_floating_point()
                if is_plain and parameter.element_size() > 1 and not is_fast_parameter(name):
                    samples[name] = [float(f"{value:.5g}") for value in parameter.flatten()[:_SAMPLE].tolist()]
    return samples


def changed_tensors(samples: Samples, metadata: Mapping[str, str]) -> list[str]:
    """Where a base differs from the one that an overlay was trained over.

    Rounding is no difference: it varies with the load dtype and, once a LoRA is merged, with the device.
    """
    return [
        name
        for name, then in json.loads(metadata.get("base_samples", "{}")).items()
        if (now := samples.get(name)) is not None
        and (len(now) != len(then) or math.dist(now, then) > _ROUNDING * math.hypot(*then) + 1e-6)
    ]


def save_overlay(folder: Path, tensors: dict[str, Tensor], samples: Samples, lora_scale: float) -> None:
    metadata = {"ttt_format": FORMAT, "base_samples": json.dumps(samples), "lora_scale": str(lora_scale)}
    save_file(tensors, folder / FILE, metadata)


def read_overlay(path: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        tensors, metadata = file.get_tensors(), file.metadata() or {}
    if metadata.get("ttt_format") != FORMAT:
        raise LoadError(f"{path!r} is not in format {FORMAT}. Upgrade inplace-ttt, or restore the checkpoint.")
    return tensors, metadata


@torch.no_grad()
def apply_overlay(lm: Any, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    """Fill a freshly patched base's fast weights, and merge LoRA into it. Report as `from_pretrained` does."""
    if changed := changed_tensors(base_samples(lm), metadata):
        raise LoadError(
            f"{name!r} was trained over other weights than those of {lm.config.name_or_path!r}: {changed[0]} "
            "differs. Name the right base as `ttt_base`, in its config.json or to `ttt.load`."
        )
    own = {key: parameter for key, parameter in lm.state_dict(keep_vars=True).items() if is_fast_parameter(key)}
    missing, mismatched = [key for key in own if key not in tensors], []
    for key in own.keys() & tensors.keys():
        if own[key].shape == tensors[key].shape:
            own[key].copy_(tensors[key])
        else:
            mismatched.append((key,))
    for module in sorted({key.split(".lora_")[0] for key in tensors if ".lora_" in key}):
        factors = [f"{module}.lora_B.weight", f"{module}.lora_A.weight"]
        if absent := [key for key in factors if key not in tensors]:
            missing += absent
            continue
        weight = lm.get_submodule(module).weight
        if weight.is_meta or type(weight) is not torch.nn.Parameter or weight.element_size() == 1:
            raise LoadError(
                f"The LoRA in {name!r} cannot be merged into quantised or offloaded weights. "
                "Make a whole checkpoint with `ttt convert`, and load that."
            )
        up, down = (tensors[key].to(weight.device, torch.float32) for key in factors)
        if (up.shape[0], down.shape[1], up.shape[1]) != (*weight.shape, down.shape[0]):
            mismatched += [(key,) for key in factors]
            continue
        weight.copy_(torch.addmm(weight.float(), up, down, alpha=float(metadata["lora_scale"])))
    unexpected = [key for key in tensors if is_fast_parameter(key) and key not in own]
    return {"missing_keys": missing, "mismatched_keys": mismatched, "unexpected_keys": unexpected}
