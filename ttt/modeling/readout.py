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


def log_chances(lm: Any, hidden: Tensor) -> Tensor:
    """Each token's log-probability after one hidden state [d]."""
    return lm.lm_head(hidden).float().log_softmax(-1).cpu()


def margins(lm: Any, hidden: Tensor, labels: Tensor, rivals: int = 1) -> tuple[Tensor, Tensor]:
    """After each hidden state [n, d]: by how much the label's logit leads, and the likeliest others [n, rivals]."""
    leads, others = [], []
    for states, wanted in zip(hidden.split(LOGIT_ROWS), labels.split(LOGIT_ROWS), strict=True):
        logits = lm.lm_head(states).float()
        places = torch.arange(len(logits), device=logits.device), wanted.to(logits.device)
        own, logits[places] = logits[places], -torch.inf
        best = logits.topk(rivals)
        leads.append((own - best.values[:, 0]).cpu())
        others.append(best.indices.cpu())
    return torch.cat(leads), torch.cat(others)
