"""Next-token losses from hidden states, without ever building the logits of a whole text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttt.rules.delta import widen

LOGIT_ROWS = 256  # positions whose logits exist at one time


def _slices(hidden: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(hidden.split(LOGIT_ROWS), labels.split(LOGIT_ROWS), strict=True)


@torch.no_grad()
def losses(lm: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    """The loss, in nats, of each label [n] after its hidden state [n, d]."""
    parts = []
    for states, wanted in _slices(hidden, labels):
        logits = widen(lm.lm_head(states))
        parts.append(F.cross_entropy(logits, wanted.to(logits.device), reduction="none"))
    return torch.cat(parts)


def losses_and_descents(
    lm: Any, hidden: Tensor, labels: Tensor, outputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Each label's loss and its prediction's entropy, and minus the gradient at each of `outputs`.

    The gradient is that of the losses' sum. No parameter's `.grad` changes.
    """
    found, entropies, upstream = [], [], []
    for states, wanted in _slices(hidden, labels):
        states = states.detach().requires_grad_()
        logits = lm.lm_head(states)
        wanted = wanted.to(logits.device)[:, None]
        log_p = widen(logits.detach()).log_softmax(-1)
        found.append(-log_p.gather(1, wanted)[:, 0])
        p = log_p.exp()
        entropies.append(-log_p.mul_(p).sum(-1))
        descent = p.neg_().scatter_add_(1, wanted, p.new_ones(wanted.shape))  # one-hot minus p
        upstream.append(torch.autograd.grad(logits, states, descent.to(logits.dtype))[0])
    descents = torch.autograd.grad(hidden, outputs, torch.cat(upstream))
    return torch.cat(found), torch.cat(entropies), [widen(g) for g in descents]
