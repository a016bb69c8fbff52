"""The learned rule's two trained parts, with the authors' tensor names and starting values.

They are modules with a forward of their own, because offloading and sharding supply a weight only
during its module's call. Neither is an `nn.Linear`, so quantisers and LoRA's "all-linear" pass them by.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ttt.rules.learned import CONV_WIDTH, convolve


class ChunkConv(nn.Module):
    """`ttt_conv`. It starts at zero, so a freshly patched model equals the stock one."""

    def __init__(self, width: int, **placement: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, 1, CONV_WIDTH, **placement))

    def forward(self, targets: Tensor) -> Tensor:
        return convolve(targets.to(self.weight), self.weight)


class Projection(nn.Module):
    """`ttt_proj`. It starts diagonal, with entries from N(0, std²)."""

    def __init__(self, width: int, std: float, **placement: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.diag(std * torch.randn(width, **placement)))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight  # V P: the transpose of what an `nn.Linear` computes
