"""The next-token loss, with the logits of only a few positions in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ttt.modeling.parts import head_of
from ttt.rules.arithmetic import widen
from ttt.training.rows import IGNORED

LOGITS_AT_ONCE = 2**26  # entries: 256 MiB in fp32


class _ScaledLoss(torch.autograd.Function):
    """Each slice's gradients are taken while its logits exist, so the backward pass needs no logits and no weight."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, scale: float, totals: Tensor, traced: bool
    ) -> Tensor:
        # hidden [n, d], weight [vocabulary, d]; labels [n] on the CPU
        to_hidden = torch.zeros_like(hidden) if traced and hidden.requires_grad else None
        to_weight = widen(torch.zeros_like(weight)) if traced and weight.requires_grad else None
        loss = hidden.new_zeros((), dtype=torch.float64)
        for rows in (labels != IGNORED).nonzero()[:, 0].split(max(LOGITS_AT_ONCE // len(weight), 1)):
            wanted, rows = labels[rows, None].to(hidden.device), rows.to(hidden.device)
            states = hidden[rows]
            log_p = widen(states @ weight.mT).log_softmax(-1)
            loss -= log_p.gather(1, wanted).sum()
            totals[1] += (log_p.argmax(1, keepdim=True) == wanted).sum()
            if not traced:
                continue
            slope = log_p.exp_().scatter_add_(1, wanted, log_p.new_full(wanted.shape, -1)).mul_(scale).to(weight.dtype)
            if to_hidden is not None:
                to_hidden[rows] = (slope @ weight).to(hidden.dtype)
            if to_weight is not None:
                to_weight += slope.mT @ states
        totals[0] += loss
        ctx.save_for_backward(to_hidden, None if to_weight is None else to_weight.to(weight.dtype))
        return (loss * scale).to(widen(hidden[:0]).dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if g is None else g * upstream for g in ctx.saved_tensors), None, None, None, None


@contextmanager
def scoring_head(lm: Any, labels: Tensor, scale: float, totals: Tensor) -> Iterator[None]:
    """Make the model's `logits` the sum of its losses on `labels`, times `scale`.

    The unscaled sum and the number of right guesses are added to `totals` [2]. It all happens in the
    head's own `forward`, because FSDP and ZeRO-3 hold its weight whole only there.
    """
    head = head_of(lm)

    def forward(hidden: Tensor) -> Tensor:
        traced = torch.is_grad_enabled()
        return _ScaledLoss.apply(hidden.flatten(0, 1), head.weight, labels.flatten(), scale, totals, traced)

    head.forward = forward
    try:
        yield
    finally:
        del head.forward
