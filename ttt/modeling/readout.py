"""By how much a token wins the next prediction."""

from typing import Any

import torch
from torch import Tensor

from ttt.modeling.parts import dtype_of, output_device
from ttt.modeling.scoring import LOGIT_ROWS


def as_hidden(lm: Any, vectors: Tensor) -> Tensor:
    """The decoder's output if its residual stream ended as a large multiple of these unit vectors [n, d]."""
    return lm.model.norm((vectors * vectors.shape[-1] ** 0.5).to(output_device(lm), dtype_of(lm)))


def predictions(lm: Any, hidden: Tensor) -> Tensor:
    """The likeliest token after each hidden state [n, d]."""
    return torch.cat([lm.lm_head(states).argmax(-1).cpu() for states in hidden.split(LOGIT_ROWS)])


def margins(lm: Any, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """After each hidden state [n, d]: the label's logit minus that of the likeliest other token, and that token."""
    leads, rivals = [], []
    for states, wanted in zip(hidden.split(LOGIT_ROWS), labels.split(LOGIT_ROWS), strict=True):
        logits = lm.lm_head(states).float()
        own = logits.gather(1, wanted := wanted.to(logits.device)[:, None])[:, 0]
        best, rival = logits.scatter_(1, wanted, -torch.inf).max(-1)
        leads.append((own - best).cpu())
        rivals.append(rival.cpu())
    return torch.cat(leads), torch.cat(rivals)
