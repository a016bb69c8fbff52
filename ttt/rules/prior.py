"""What is typical of a model's keys and gradients. `ttt.modeling.prior` measures it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from ttt.rules.arithmetic import by_layer, flatten_layers

SKIPPED = 2  # a text's first tokens have huge activations, so they are not measured, and best not written
_VALUE_DAMPING = 0.6


def damped_inverse(moment: Tensor, damping: float) -> Tensor:
    """(M + damping · mean(diag M) · I)⁻¹ for a second moment M."""
    damped = moment.clone()
    damped.diagonal().add_((damping * moment.diagonal().mean()).clamp(min=1e-20))
    return torch.cholesky_inverse(torch.linalg.cholesky(damped)).contiguous()


def value_metric(moment: Tensor, damping: float = _VALUE_DAMPING) -> Tensor:
    """The matrix M [d, d] that turns a gradient g into a value −g M, given the gradients' second moment.

    It shrinks the directions in which the loss is steep. Its scale makes g M gᵀ one on average,
    so a typical value would lower its token's loss by one nat in any layer of any model.
    """
    inverse = damped_inverse(moment, damping)
    return inverse / (inverse * moment).sum().clamp(min=1e-20)


@dataclass(frozen=True, eq=False)
class Prior:
    """Second moments for each adapted layer, on the CPU: C [f, f] of keys, and G [d, d] of gradients."""

    keys: dict[int, Tensor]
    gradients: dict[int, Tensor]
    frequencies: Tensor  # [vocabulary], the mean prediction
    _derived: dict[tuple, Tensor] = field(default_factory=dict, repr=False)

    def inverse(self, layer: int, strength: float, damping: float, device: torch.device) -> Tensor:
        """(strength · (C + damping · mean(diag C) · I))⁻¹, shared by all who ask."""
        key = ("inverse", layer, strength, damping, device)
        if key not in self._derived:
            self._derived[key] = damped_inverse(self.keys[layer].to(device), damping) / strength
        return self._derived[key]

    def whitening(self, layer: int, damping: float, device: torch.device) -> Tensor:
        """(C + damping · mean(diag C) · I)^−½, shared by all who ask."""
        key = ("whitening", layer, damping, device)
        if key not in self._derived:
            spread, axes = torch.linalg.eigh(self.keys[layer].to(device))
            self._derived[key] = axes * (spread + damping * spread.mean()).clamp(min=1e-20).rsqrt() @ axes.mT
        return self._derived[key]

    def metric(self, layer: int, device: torch.device) -> Tensor:
        """The layer's `value_metric`."""
        key = ("metric", layer, device)
        if key not in self._derived:
            self._derived[key] = value_metric(self.gradients[layer].to(device))
        return self._derived[key]

    def to_bytes(self) -> bytes:
        tensors = flatten_layers(keys=self.keys, descents=self.gradients)  # the name that stores have for them
        return safetensors.torch.save(tensors | {"frequencies": self.frequencies})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Prior":
        tensors = safetensors.torch.load(data)
        return cls(by_layer(tensors, "keys"), by_layer(tensors, "descents"), tensors["frequencies"])


@dataclass(frozen=True)
class LayerPrior:
    """One layer's part of a prior, as a rule gets it: each tensor is a copy, on the layer's device."""

    whole: Prior
    layer: int
    device: torch.device
    copy: Callable[[str, Tensor], Tensor]

    @property
    def keys(self) -> Tensor:
        """C [f, f], the second moment of the keys."""
        return self.copy("chunk.prior", self.whole.keys[self.layer].to(self.device))

    @property
    def gradients(self) -> Tensor:
        """G [d, d], the second moment of the gradients."""
        return self.copy("chunk.prior", self.whole.gradients[self.layer].to(self.device))

    def inverse(self, strength: float = 1.0, damping: float = 1.0) -> Tensor:
        """(strength · (C + damping · mean(diag C) · I))⁻¹. It is computed once for each pair of settings."""
        return self.copy("chunk.prior", self.whole.inverse(self.layer, strength, damping, self.device))

    def whitening(self, damping: float = 0.1) -> Tensor:
        """The symmetric matrix [f, f] that makes typical keys white. It is computed once for each damping."""
        return self.copy("chunk.prior", self.whole.whitening(self.layer, damping, self.device))

    def metric(self) -> Tensor:
        """The damped inverse of G, scaled so that a typical −g M lowers its token's loss by one nat."""
        return self.copy("chunk.prior", self.whole.metric(self.layer, self.device))
