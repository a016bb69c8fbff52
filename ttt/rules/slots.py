"""Our best rule for a stock model: the ridge rule's Δ, with a memory of single tokens, each at a gain that it sets.

What a window loses is mostly copying, which a linear map holds badly. So the top two written layers also keep a slot
for each of the latest tokens, and a key reads the slots that are nearly the same as itself. That follows the neural
cache (Grave et al., arXiv 1612.04426), but adds to the MLP's output in place of mixing probabilities.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ttt.errors import ConfigError
from ttt.rules.base import Chunk, Rule, State
from ttt.rules.prior import SKIPPED
from ttt.rules.registry import register_rule
from ttt.rules.ridge import emphasis, fade, layer_rates, solve

# Fitted on two books and one source file with SmolLM2-135M; docs/results.md has the method.
_RATE = 0.75  # of Δ, against the ridge rule's
_EVENNESS = 0.6  # a step is divided by this power of its size, so that no few tokens outweigh the rest
_RECENT_SHARE, _RECENT_BIAS = 0.2, -4.0  # for Δ and the slots: attention still sees the latest chunk, so it counts less
_SHARPNESS, _THRESHOLD = 17.0, 0.48  # a slot's weight is exp(sharpness · depth · (cosine − threshold))
_LIFT = 0.3  # for each nat of a slot's loss: a faint match is enough to raise a token that was unlikely
_CARRIED = 0.6  # the share of what a token read that its own slot keeps. Below 1, values stay bounded.
_EVIDENCE_TOKENS = 16384  # over how many tokens a gain is judged
_FIRST_GUESS = 1.5  # its weight, about that of a few chunks


@register_rule("slots")
@dataclass(frozen=True)
class Slots(Rule):
    slots: int = 8192  # in each of two layers; the oldest are dropped
    prior_strength: float = 20.0  # these two are the ridge rule's
    forgetting: float = 6e-5

    needs = ("gradients", "prior")
    skipped = SKIPPED

    def __post_init__(self) -> None:
        if not isinstance(self.slots, int) or self.slots < 1 or self.prior_strength <= 0 or self.forgetting < 0:
            raise ConfigError(
                f"Give a whole `slots` and a `prior_strength` above 0, and `forgetting` from 0; got {self}."
            )

    def state_size(self, hidden: int, intermediate: int) -> int:
        return (3 * hidden + 2 * intermediate) * intermediate + self.slots * (hidden + intermediate)

    def sources(self, depths: Mapping[int, float]) -> dict[int, int]:
        """The lowest sixth of a model adds little, and is spared if other layers are adapted."""
        return {layer: layer for layer, depth in depths.items() if depth >= 1 / 6} or super().sources(depths)

    def start(self, chunk: Chunk) -> State:
        zero, no_evidence = super().start(chunk)["delta"].float(), chunk.keys.new_zeros(2).float()
        state = {"delta": zero, "older": zero, "recent": zero, "inverse": self._initial(chunk), "evidence": no_evidence}
        if chunk.layer not in sorted(chunk.depths)[-2:]:
            return state
        empty = {
            "read_keys": zero[:0],
            "read_values": zero.mT[:0],
            "read_lifts": zero[0, :0],
            "read_biases": zero[0, :0],
        }
        scales = {"read_whitening": chunk.prior.whitening(), "read_evidence": no_evidence}
        return (
            state
            | empty
            | scales
            | {"read_sharpness": zero.new_tensor(_SHARPNESS * max(chunk.depths[chunk.layer], 0.5))}
        )

    def write(self, state: State, chunk: Chunk) -> State:
        own = self.learned_from(chunk)
        keys, gradients, losses, entropy = (
            t[own].float() for t in (chunk.keys, chunk.gradients, chunk.losses, chunk.entropy)
        )
        if not len(keys):
            return state
        depth, steps = chunk.depths[chunk.layer], -gradients @ chunk.prior.metric()
        evened = steps / (1e-3 - (steps * gradients).sum(1, keepdim=True)) ** _EVENNESS

        rate = _RATE * layer_rates(list(chunk.depths.values()), chunk.lr)[list(chunk.depths).index(chunk.layer)]
        values = rate * emphasis(entropy, depth)[:, None] * (steps + evened * (losses[:, None] / 3) ** 0.7) / 2
        evidence = judged(state["evidence"], gradients, keys @ (state["older"] + _RECENT_SHARE * state["recent"]).mT)
        kept = math.exp(-self.forgetting * len(chunk.keys))
        older, inverse = fade(state["older"] + state["recent"], state["inverse"], self._initial(chunk), kept)
        recent, inverse = solve(keys, values, inverse)
        delta = gain(evidence) * (older + _RECENT_SHARE * recent)
        state = state | {"delta": delta, "older": older, "recent": recent, "inverse": inverse, "evidence": evidence}
        if "read_keys" not in state:
            return state

        features, lifts = _features(state, keys), _LIFT * losses[:, None]
        found, strength = _found(state, features), 1.1 * chunk.lr * min(max(depth / 0.8, 0.6), 1) ** 1.5
        values = strength * evened * (entropy[:, None] / 3) ** 0.25 + _CARRIED * (-lifts).exp() * found
        new = {"read_keys": features, "read_values": values, "read_lifts": lifts[:, 0]}
        state |= {key: torch.cat([state[key], rows])[-self.slots :] for key, rows in new.items()}
        biases = F.pad(torch.full_like(losses, _RECENT_BIAS), (len(state["read_keys"]) - len(keys), 0))
        return state | {"read_biases": biases, "read_evidence": judged(state["read_evidence"], gradients, found)}

    def read(self, state: State, keys: Tensor) -> Tensor:
        return gain(state["read_evidence"]) * _found(state, _features(state, keys.detach().float()))  # √ has no slope at 0

    def _initial(self, chunk: Chunk) -> Tensor:
        return chunk.prior.inverse(self.prior_strength * chunk.keys.shape[1])


def _features(state: State, keys: Tensor) -> Tensor:
    """Unit vectors. The square root keeps a few large entries from deciding every match."""
    white = keys @ state["read_whitening"]
    return F.normalize(white.sign() * white.abs().sqrt(), dim=1)


def _found(state: State, features: Tensor) -> Tensor:
    """A softmax over the slots and one empty slot. softplus turns a share of probability into a rise of the logit."""
    scores = state["read_sharpness"] * (features @ state["read_keys"].mT - _THRESHOLD) + state["read_biases"]
    total = scores.exp().sum(1, keepdim=True).log1p()
    return F.softplus(scores - total + state["read_lifts"]) @ state["read_values"]


def judged(evidence: Tensor, gradients: Tensor, reads: Tensor) -> Tensor:
    """Add a chunk to two sums: the loss's curvature along `reads`, and that times the gain of a Newton step.

    The gradients give the slope for nothing, and its square stands in for the curvature.
    """
    slopes = (gradients * reads).sum(1)
    curvature = slopes.square().sum()
    kept = math.exp(-len(slopes) / _EVIDENCE_TOKENS)
    return kept * evidence + torch.stack([curvature, curvature * gain(evidence) - slopes.sum()])


def gain(evidence: Tensor) -> Tensor:
    """The mean of the Newton steps, each weighted by its curvature, and of a first guess of 1."""
    return ((evidence[1] + _FIRST_GUESS) / (evidence[0] + _FIRST_GUESS)).clamp(0, 3)
