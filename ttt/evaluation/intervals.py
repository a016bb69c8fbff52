"""95% confidence intervals that stay honest with few samples, and at 0 and 100%."""

import math
from collections.abc import Sequence

_Z = 1.959964

Interval = tuple[float, float]


def score_interval(scores: Sequence[float]) -> Interval:
    """Wilson's interval for the mean of scores from 0 to 1. With partial credit it is on the wide side."""
    n, mean = len(scores), sum(scores) / len(scores)
    centre, scale = mean + _Z**2 / (2 * n), 1 + _Z**2 / n
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return max((centre - half) / scale, 0.0), min((centre + half) / scale, 1.0)


def difference_interval(differences: Sequence[float]) -> Interval:
    """For the mean of paired differences from -1 to 1: Wald's, with half a pair added to each outcome (Agresti-Min)."""
    n, observed = len(differences) + 2, sum(differences) / len(differences)
    mean = sum(differences) / n
    half = _Z * math.sqrt(((sum(d * d for d in differences) + 1) / n - mean**2) / n)
    return max(min(mean - half, observed), -1.0), min(max(mean + half, observed), 1.0)


def mean_interval(means: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """For the plain mean of independent means: each side's margins add in squares."""
    low, high = (
        math.hypot(*(interval[side] - mean for mean, interval in zip(means, intervals, strict=True))) for side in (0, 1)
    )
    return (sum(means) - low) / len(means), (sum(means) + high) / len(means)
