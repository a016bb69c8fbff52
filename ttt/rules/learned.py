"""The rule of In-Place Test-Time Training (Feng et al., arXiv 2604.06169)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ttt.rules.delta import add, full_precision, read, widen
from ttt.rules.scan import Scan

CONV_WIDTH = 5


def convolve(targets: Tensor, kernel: Tensor) -> Tensor:
    """Convolve each chunk of targets [c, C, d] with a centred kernel [d, 1, 5], zero-padded at its edges."""
    return F.conv1d(targets.mT, kernel, padding=kernel.shape[-1] // 2, groups=len(kernel)).mT


def write(delta: Tensor | None, keys: Tensor, values: Tensor, lr: float, clip: float | None = None) -> Tensor:
    """Δ + lr Vᵀ Z, for one complete chunk of keys [C, f] and values [C, d]."""
    with full_precision(keys.device):
        return add(delta, (lr * widen(values)).mT @ widen(keys), clip)


def read_then_write(
    keys: Tensor,
    values: Tensor,
    delta: Tensor | None,
    *,
    lr: float,
    clip: float | None = None,
    already_read: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Return what the fast weights add to `down_proj`'s output for one document, and the new Δ.

    Keys [n, f] start at a chunk's edge; values [c, C, d] belong to the complete chunks among them.
    A chunk reads before it writes, so no token sees its own future, and a partial chunk only reads.
    The first `already_read` keys, fewer than C, came in an earlier call and get no output.
    """
    if clip is not None or not len(values):
        return plain_read_then_write(keys, values, delta, lr=lr, clip=clip, already_read=already_read)
    return Scan.apply(keys, values, delta, lr, already_read)


def plain_read_then_write(
    keys: Tensor,
    values: Tensor,
    delta: Tensor | None,
    *,
    lr: float,
    clip: float | None = None,
    already_read: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """`read_then_write` as the paper states it. Its backward pass keeps a Δ for every chunk."""
    chunks, size, width = values.shape
    reads = []
    for index, chunk in enumerate(widen(keys).split(size)):
        fresh = chunk[already_read:] if index == 0 else chunk
        reads.append(fresh.new_zeros(len(fresh), width) if delta is None else read(fresh, delta))
        if index < chunks:
            delta = write(delta, chunk, values[index], lr, clip)
    return torch.cat(reads), delta
