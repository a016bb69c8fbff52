"""Ratios from alternating repeats in one run."""

import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

Row = dict[str, Any]
Call = Callable[[], object]


def seconds(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    began = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def alternate(ours: Call, baseline: Call, repeats: int, device: torch.device) -> list[tuple[float, float]]:
    """The seconds of each, pair by pair. They take turns to go first, so that drift falls on both."""
    pairs = []
    gc.collect()
    for repeat in range(repeats):
        order = (baseline, ours) if repeat % 2 == 0 else (ours, baseline)
        first, second = (seconds(call, device) for call in order)
        pairs.append((second, first) if repeat % 2 == 0 else (first, second))
    return pairs


def row(name: str, pairs: list[tuple[float, float]], unit: str, method: str, **more: Any) -> Row:
    """The median ratio of the pairs. Its spread is their range, or from ten pairs on their middle half."""
    ratios = sorted(ours / baseline for ours, baseline in pairs)
    cut = len(ratios) // 4 if len(ratios) >= 10 else 0
    return {
        "name": name,
        "ratio": median(ratios),
        "spread": [ratios[cut], ratios[-1 - cut]],
        "repeats": len(pairs),
        "ours": median(ours for ours, _ in pairs),
        "baseline": median(baseline for _, baseline in pairs),
        "unit": unit,
        "method": method,
        **more,
    }
