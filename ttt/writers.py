"""One chunk's write by either rule: run the model on the chunk, and hand what it saw to the rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor

from ttt.config import TTTConfig
from ttt.errors import ConfigError
from ttt.modeling import scoring
from ttt.modeling.hooks import Probe, make_values, probing
from ttt.modeling.past import Past
from ttt.modeling.patching import device_of, patch_of
from ttt.modeling.prior import SKIPPED, Prior, prior_of, require_differentiable
from ttt.rules import learned, ridge
from ttt.rules.delta import add, require_finite

ALGORITHM = 2  # changes whenever the same text would give another Δ
THOROUGH_ALGORITHM = 1  # what the ridge rule computes with `thorough`


@dataclass(frozen=True)
class Weights:
    """What a rule has learned. A missing layer is at its start. Never changed in place."""

    deltas: Mapping[int, Tensor] = field(default_factory=dict)  # Δ [d, f]
    inverses: Mapping[int, Tensor] = field(default_factory=dict)  # the ridge rule's P [f, f]

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.deltas.values(), *self.inverses.values()))


class LearnedWriter:
    def __init__(self, lm: Any) -> None:
        self.lm, self.patch = lm, patch_of(lm)
        self.patch.decoder_hook.explain_idle_rule(lm.model, plain_call=False)

    def write(
        self, weights: Weights, past: Past, ids: Tensor, labels: Tensor, position: int
    ) -> tuple[Weights, Past, Tensor]:
        """Score the labels of the chunk `ids`, which starts at `position`, and then write the chunk."""
        config = self.patch.config
        with probing(Probe(weights.deltas, watch=self.patch.layers)) as probe:
            hidden, past = past.attend(self.lm, ids)
        deltas = {}
        for index in self.patch.layers:
            values = make_values(self.lm.model.layers[index].mlp, probe.targets[index])[0]
            keys = probe.keys[index][0]
            deltas[index] = learned.write(weights.deltas.get(index), keys, values, config.rate, config.clip)
            require_finite(index, deltas[index])
        return Weights(deltas), past, scoring.losses(self.lm, hidden[: len(labels)], labels)


class RidgeWriter:
    def __init__(self, lm: Any, prior: Prior | None = None, thorough: bool | None = None) -> None:
        self.lm, self.patch = lm, patch_of(lm)
        require_differentiable(lm)
        self.thorough = self.patch.config.thorough if thorough is None else thorough
        self.depths = {i: i / lm.config.num_hidden_layers for i in self.patch.layers}
        self.sources = {i: i for i in self.depths} if self.thorough else ridge.gradient_sources(self.depths)
        devices = {index: device_of(lm.model.layers[index].mlp) for index in self.sources}
        _require_room(lm.config, list(devices.values()))
        prior = prior or prior_of(lm)
        strength = self.patch.config.prior_strength * lm.config.intermediate_size
        self.initial = {i: prior.inverse(i, strength, ridge.KEY_DAMPING, at) for i, at in devices.items()}
        self.metrics = {i: prior.metric(i, at) for i, at in devices.items()}
        rates = ridge.layer_rates([self.depths[i] for i in devices], self.patch.config.rate)
        self.rates = dict(zip(devices, rates, strict=True))

    def write(
        self, weights: Weights, past: Past, ids: Tensor, labels: Tensor, position: int
    ) -> tuple[Weights, Past, Tensor]:
        """Score the labels of the chunk `ids`, which starts at `position`, and then write the chunk."""
        config, layers, traced = self.patch.config, tuple(self.sources), sorted(set(self.sources.values()))
        with torch.enable_grad(), probing(Probe(weights.deltas, watch=layers, trace=True)) as probe:
            hidden, past = past.attend(self.lm, ids)
            outputs = [probe.outputs[index] for index in traced]
            losses, entropy, found = scoring.losses_and_descents(self.lm, hidden, labels, outputs, exact=self.thorough)
        first = max(SKIPPED - position, 0)
        if first >= len(ids):
            return weights, past, losses

        deltas, inverses, descents = dict(weights.deltas), dict(weights.inverses), dict(zip(traced, found, strict=True))
        kept = math.exp(-config.forgetting * len(ids))
        for index, source in self.sources.items():
            keys = probe.keys[index][0, first:].float()
            descent = descents[source][0, first:].to(keys)
            emphasis = ridge.emphasis(entropy[first:].to(keys), self.depths[index])
            values = (self.rates[index] * emphasis[:, None] * descent) @ self.metrics[index]
            delta, inverse = weights.deltas.get(index), self.initial[index]
            if delta is not None:
                delta, inverse = ridge.fade(delta, weights.inverses[index], inverse, kept)
            change, inverses[index] = ridge.solve(keys, values, inverse)
            deltas[index] = add(delta, change, config.clip)
            require_finite(index, deltas[index], inverses[index])
        return Weights(deltas, inverses), past, losses


def algorithm_of(config: TTTConfig) -> int:
    """What a write records, so that it is replayed as it was made."""
    return ALGORITHM if config.rule == "ridge" and not config.thorough else THOROUGH_ALGORITHM


def ridge_bytes(model_config: Any, layers: int) -> int:
    """The most that the ridge rule holds during a `read`: the initial P, and three each of Δ and P."""
    f, d = model_config.intermediate_size, model_config.hidden_size
    return 4 * layers * (f * f + 3 * (f * f + d * f))


def _require_room(model_config: Any, devices: list[torch.device]) -> None:
    for device in set(devices):
        needed = ridge_bytes(model_config, devices.count(device))
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + unused
        else:
            free = psutil.virtual_memory().available
        if needed > free:
            raise ConfigError(
                f"The ridge rule needs up to {needed / 1e9:.1f} GB on {device} for {devices.count(device)} "
                f"layers, and {free / 1e9:.1f} GB is free. Adapt fewer layers, with `layers` or --layers."
            )
