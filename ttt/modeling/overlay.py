"""The small checkpoint of a run that trained only fast weights: what it holds, and how it goes over its base.

Its config.json names the base as `ttt_base`. The tensors are `ttt_conv`, `ttt_proj` and any LoRA factors.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ttt.errors import LoadError
from ttt.modeling.patching import materialised

FILE = "fast_weights.safetensors"
FORMAT = "1"
_SAMPLE = 64  # values of each tensor that identify a base


def base_marks(lm: Any) -> dict[str, str]:
    """A short digest of each base tensor's first values, the same for any load dtype. Quantised ones have none."""
    marks = {}
    for prefix, module in lm.named_modules():
        with materialised(module):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                is_plain = type(parameter) is torch.nn.Parameter and parameter.is_floating_point()
                if is_plain and parameter.element_size() > 1 and ".ttt_" not in name:
                    values = parameter.detach().flatten()[:_SAMPLE].bfloat16().half().cpu()
                    marks[name] = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:8]
    return marks


def save_overlay(folder: Path, tensors: dict[str, Tensor], marks: Mapping[str, str], lora_scale: float) -> None:
    save_file(tensors, folder / FILE, {"ttt_format": FORMAT, "base": json.dumps(marks), "lora_scale": str(lora_scale)})


def read_overlay(path: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        tensors, metadata = file.get_tensors(), file.metadata() or {}
    if metadata.get("ttt_format") != FORMAT:
        raise LoadError(f"{path!r} is not in format {FORMAT}. Upgrade inplace-ttt, or restore the checkpoint.")
    return tensors, metadata


@torch.no_grad()
def apply_overlay(lm: Any, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    """Fill a freshly patched base's fast weights, and merge LoRA into it. Report as `from_pretrained` does."""
    expected = json.loads(metadata["base"])
    if changed := [key for key, mark in base_marks(lm).items() if expected.get(key, mark) != mark]:
        raise LoadError(
            f"{name!r} was trained over other weights than those of {lm.config.name_or_path!r}: {changed[0]} "
            "differs. Name the right base as `ttt_base`, in its config.json or to `ttt.load`."
        )
    own = {key: parameter for key, parameter in lm.named_parameters() if ".ttt_" in key}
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
        weight.copy_(torch.addmm(weight.float(), up, down, alpha=float(metadata["lora_scale"])))
    unexpected = [key for key in tensors if ".ttt_" in key and key not in own]
    return {"missing_keys": missing, "mismatched_keys": mismatched, "unexpected_keys": unexpected}
