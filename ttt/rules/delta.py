"""What every rule does with Δ [d, f]: read from it, and add a write to it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ttt.errors import NonFiniteWriteError


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast off: it would run a product of two fp32 tensors in bf16."""
    kind = device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in at least fp32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Factors:
    """A Δ of rank r, as valuesᵀ keys. A leading dimension, if there is one, gives each row of a batch its own."""

    values: Tensor  # [..., r, d]
    keys: Tensor  # [..., r, f]

    def dense(self) -> Tensor:
        with full_precision(self.keys.device):
            return self.values.mT @ self.keys

    def read(self, keys: Tensor) -> Tensor:
        return read(read(keys, self.keys), self.values.mT)


def read(keys: Tensor, delta: Tensor) -> Tensor:
    """What Δ [..., d, f] adds to `down_proj`'s output for keys [..., n, f], in Δ's precision."""
    with full_precision(keys.device):
        return keys.to(delta.dtype) @ delta.mT


def add(delta: Tensor | None, change: Tensor, clip: float | None = None) -> Tensor:
    """Δ after a write whose Frobenius norm is limited to `clip`. None stands for Δ = 0."""
    if clip is not None:
        change = change * (clip / torch.linalg.matrix_norm(change, keepdim=True).clamp(min=clip))
    return change if delta is None else delta + change


def require_finite(layer: int, *tensors: Tensor) -> None:
    """Refuse a write to `layer` that would leave NaN or infinity in any of `tensors`."""
    # The extremes are finite only if every entry is, and finding them copies nothing.
    extremes = torch.stack([end for tensor in tensors for end in tensor.detach().aminmax()])
    if not extremes.isfinite().all():
        raise NonFiniteWriteError(
            f"A write to layer {layer} was not finite, so it was refused and Δ is as it was. "
            "Lower `lr`, use bfloat16 or float32 in place of float16, or check the weights for NaN."
        )
