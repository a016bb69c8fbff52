"""Records in few bits. They are rounded once, when written, so every later answer sees the same numbers."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BITS = 5
_GROUP, _ROWS = 32, 256


@dataclass(frozen=True)
class Packed:
    """Keys [n, 2, f] in groups of up to 32 entries, each group with its largest magnitude s.

    With m = 2^(BITS - 1) - 1, the code c stands for s u |u|, where u = (c - m) / m. Most of an MLP's
    activations are near zero and a few are huge, so the steps are finest near zero.
    """

    bits: Tensor  # [n, 2, groups, size / 8, BITS] uint8: eight codes as one little-endian number
    scales: Tensor  # [n, 2, groups] bf16

    @staticmethod
    def holds(width: int) -> bool:
        """Whether keys of this width can be packed."""
        return width % 8 == 0

    @classmethod
    def of(cls, keys: Tensor) -> "Packed":
        size, middle = math.gcd(keys.shape[-1], _GROUP), 2 ** (BITS - 1) - 1
        groups = keys.unflatten(-1, (-1, size))
        bits = torch.empty(*groups.shape[:-1], size // 8, BITS, dtype=torch.uint8)
        scales = torch.empty(groups.shape[:-1], dtype=torch.bfloat16)
        for start in range(0, len(keys), _ROWS):
            rows = slice(start, start + _ROWS)
            part = groups[rows].float()
            scales[rows] = largest = part.abs().amax(-1)
            roots = (part.abs() / largest[..., None].clamp(min=1e-30)).sqrt().copysign(part)
            codes = (roots * middle).round().long().add(middle).unflatten(-1, (-1, 8))
            number = (codes << BITS * torch.arange(8)).sum(-1, keepdim=True)
            bits[rows] = (number >> 8 * torch.arange(BITS)) & 255
        return cls(bits, scales)

    def __getitem__(self, rows: slice) -> Tensor:
        """These tokens' keys, in fp32."""
        count = self.bits.shape[-1]
        middle = 2 ** (count - 1) - 1
        number = (self.bits[rows].long() << 8 * torch.arange(count)).sum(-1, keepdim=True)
        codes = (number >> count * torch.arange(8)) & (2**count - 1)
        roots = (codes.flatten(-2).float() - middle) / middle
        return (roots * roots.abs() * self.scales[rows, ..., None].float()).flatten(-2)


def rounded(keys: Tensor) -> Tensor:
    """The keys as they come back from a store."""
    return Packed.of(keys)[:] if Packed.holds(keys.shape[-1]) else keys


def pack_directions(values: Tensor) -> Tensor:
    """Unit vectors [n, d] as int8. They need no scale. Packing what was unpacked gives the same bytes."""
    values = values.float()
    return (127 * values / values.abs().amax(-1, keepdim=True).clamp(min=1e-30)).round().to(torch.int8)


def unpack_directions(codes: Tensor) -> Tensor:
    return F.normalize(codes.float(), dim=-1).half()
