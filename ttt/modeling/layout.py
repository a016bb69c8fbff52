"""Which tokens of a batch are padding, and where its packed documents start."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttt.errors import UnsupportedError


@dataclass(frozen=True)
class Layout:
    """Both are [B, T], and on the CPU so that no layer has to wait for the device to read them.

    Only a decoding step's `real` stays where its mask is: fetching it would make every step wait.
    """

    real: Tensor  # not padding
    starts: Tensor | None  # begins a document other than the row's first; None if nothing is packed


def find_layout(kwargs: dict[str, Any], rows: int, length: int) -> Layout:
    """The layout of the tokens in one call of the decoder."""
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if mask is None:
        real = torch.ones(rows, length, dtype=torch.bool, device="cpu")
    elif isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask[:, -length:] != 0  # the mask also covers the cached tokens
        real = real if length == 1 else real.cpu()
    else:
        raise UnsupportedError(
            "A prepared attention mask (4D, or a dict) hides padding from the fast weights. "
            "Pass a 2D `attention_mask`, and mark packed documents with `position_ids`."
        )
    if positions is None and kwargs.get("cu_seq_lens_q") is not None:
        raise UnsupportedError("Documents packed with `cu_seq_lens_q` also need `position_ids`. Pass both.")
    if positions is None or length == 1:
        return Layout(real, None)

    positions = positions.cpu().expand(rows, length)
    columns = torch.arange(length, device="cpu")
    previous = torch.where(real, columns, -1).cummax(1).values[:, :-1]  # the last real token before each
    rise = positions[:, 1:] - positions.gather(1, previous.clamp(min=0))
    # Positions may skip the padding between two tokens, or count it.
    continues = (rise == 1) | (rise == columns[1:] - previous)
    starts = torch.zeros_like(real)
    starts[:, 1:] = real[:, 1:] & (previous >= 0) & ~continues
    return Layout(real, starts if starts.any() else None)


def isolate_documents(layout: Layout, kwargs: dict[str, Any], cache: object) -> None:
    """Edit a call with packed documents so that attention keeps them apart too.

    Transformers does that only when there is no mask and no cache.
    """
    if cache is not None or kwargs.get("use_cache"):
        raise UnsupportedError(
            "Packed documents (`position_ids` that restart) would attend to each other through a cache. "
            "Pass `use_cache=False` and no cache, or give each document its own row."
        )
    if (layout.real[:, 1:] & ~layout.real[:, :-1]).any():
        raise UnsupportedError(
            "Packed documents (`position_ids` that restart) would attend to each other "
            "under this `attention_mask`. Pad packed rows on the right only."
        )
    kwargs.update(attention_mask=None, use_cache=False)
