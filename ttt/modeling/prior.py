"""What is typical of a model's keys and gradients, measured on text that it samples itself.

No user's text goes in, so deleting a user's text leaves no trace here.
"""

import logging
import math
import os
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import DynamicCache

from ttt.errors import TTTWarning, UnsupportedError
from ttt.modeling import scoring
from ttt.modeling.fingerprint import fingerprint
from ttt.modeling.hooks import Probe, cache_keyword, probing
from ttt.modeling.patching import device_of, own_pass, patch_of
from ttt.rules import ridge
from ttt.rules.delta import require_finite

VERSION = 1  # of the way the moments are measured
SKIPPED = 2  # a text's first tokens have huge activations, and are neither measured nor written
_LENGTH, _ROWS = 64, 64  # one batch of sampled texts
_KEYS_PER_DIMENSION, _DESCENTS_PER_DIMENSION = 5, 3
_VALUE_DAMPING = 0.6

logger = logging.getLogger(__name__)
_lock = threading.RLock()
_loaded: WeakKeyDictionary[nn.Module, tuple[str, "Prior"]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Prior:
    """Second moments for each adapted layer, on the CPU: C [f, f] of keys, and G [d, d] of descents."""

    keys: dict[int, Tensor]
    descents: dict[int, Tensor]
    frequencies: Tensor  # [vocabulary], the mean prediction
    _derived: dict[tuple, Tensor] = field(default_factory=dict, repr=False)

    def inverse(self, layer: int, strength: float, damping: float, device: torch.device) -> Tensor:
        """The initial P = (strength · (C + damping · mean(diag C) · I))⁻¹, shared by all who ask."""
        key = ("inverse", layer, strength, damping, device)
        if key not in self._derived:
            self._derived[key] = ridge.damped_inverse(self.keys[layer].to(device), damping) / strength
        return self._derived[key]

    def metric(self, layer: int, device: torch.device) -> Tensor:
        """The matrix that turns descents into values."""
        key = ("metric", layer, device)
        if key not in self._derived:
            self._derived[key] = ridge.value_metric(self.descents[layer].to(device), _VALUE_DAMPING)
        return self._derived[key]

    def to_bytes(self) -> bytes:
        tensors = flatten_layers(keys=self.keys, descents=self.descents)
        return safetensors.torch.save(tensors | {"frequencies": self.frequencies})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Prior":
        tensors = safetensors.torch.load(data)
        return cls(by_layer(tensors, "keys"), by_layer(tensors, "descents"), tensors["frequencies"])


def flatten_layers(**groups: Mapping[int, Tensor]) -> dict[str, Tensor]:
    """Tensors named "group.layer", ready to save."""
    return {f"{name}.{i}": t.cpu().contiguous() for name, group in groups.items() for i, t in group.items()}


def by_layer(tensors: Mapping[str, Tensor], group: str) -> dict[int, Tensor]:
    """One group of `flatten_layers`. Copies are aligned as computed tensors are: products round by that."""
    prefix = f"{group}."
    found = {int(name.removeprefix(prefix)): t for name, t in tensors.items() if name.startswith(prefix)}
    return {index: found[index].clone() for index in sorted(found)}


def cache_folder() -> Path:
    """`$TTT_CACHE`, or else `inplace-ttt` in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "inplace-ttt"
    return Path(os.environ.get("TTT_CACHE") or home).expanduser()


def prior_name(lm: Any) -> str:
    """Names the moments of this model's weights at its adapted layers."""
    layers = sum(1 << index for index in patch_of(lm).layers)
    return f"prior-{VERSION}-{fingerprint(lm)[:32]}-{layers:x}"


def prior_of(lm: Any) -> Prior:
    """The model's moments: from memory, else from the cache folder, else measured and saved there."""
    with _lock, own_pass(lm):
        name = prior_name(lm)
        if lm not in _loaded or _loaded[lm][0] != name:
            path = cache_folder() / f"{name}.safetensors"
            try:
                prior = Prior.from_bytes(path.read_bytes())
            except (OSError, SafetensorError, KeyError):
                logger.info("Measuring this model's keys on text that it samples. This is done once.")
                _save(prior := measure(lm), path)
            _loaded[lm] = (name, prior)
        return _loaded[lm][1]


def _save(prior: Prior, path: Path) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(prior.to_bytes())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"Cannot write to {str(path.parent)!r} ({error.strerror}), so the model's keys will be "
            "measured again next time. Set TTT_CACHE to a folder with room.",
            TTTWarning,
            stacklevel=2,
        )


def require_differentiable(lm: Any) -> None:
    if any(parameter.is_inference() for parameter in lm.parameters()):
        raise UnsupportedError(
            "This model was loaded under `torch.inference_mode()`, so no gradient can pass through it. "
            "Load it outside that block; it can still be used inside."
        )


def measure(lm: Any) -> Prior:
    """Sample text from the model, with a generator of its own, and take the moments on it."""
    require_differentiable(lm)
    layers, config = patch_of(lm).layers, lm.config
    generator = torch.Generator().manual_seed(0)
    batches = math.ceil(_KEYS_PER_DIMENSION * config.intermediate_size / (_ROWS * (_LENGTH - SKIPPED)))
    keys: dict[int, Any] = dict.fromkeys(layers, 0)
    texts, predictions = [], []
    for _ in range(batches):
        ids, seen, predicted = _sample(lm, layers, generator)
        predictions.append(predicted)
        texts.append(ids)
        keys = {i: keys[i] + (z.mT @ z / (len(z) * batches)).cpu() for i, z in seen.items()}

    rows = max(math.ceil(_DESCENTS_PER_DIMENSION * config.hidden_size / (_LENGTH - SKIPPED)), 16)
    sample = torch.cat(texts)[:rows]
    descents: dict[int, Any] = dict.fromkeys(layers, 0)
    for ids in sample.split(4):
        with torch.enable_grad(), probing(Probe(watch=layers, trace=True)) as probe:
            hidden = lm.model(input_ids=ids[:, :-1], use_cache=False)[0].flatten(0, 1)
            outputs = [probe.outputs[i] for i in layers]
            found = scoring.losses_and_descents(lm, hidden, ids[:, 1:].flatten(), outputs)[2]
        for index, descent in zip(layers, found, strict=True):
            g = descent[:, SKIPPED:].flatten(0, 1)
            descents[index] = descents[index] + (g.mT @ g / (len(sample) * (_LENGTH - SKIPPED))).cpu()
    for index in layers:
        require_finite(index, keys[index], descents[index])
    return Prior(keys, descents, torch.stack(predictions).mean(0).cpu())


@torch.no_grad()
def _sample(lm: Any, layers: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, dict[int, Tensor], Tensor]:
    """One batch of texts [rows, length + 1], each layer's keys on them, and the mean prediction."""
    ids = torch.randint(lm.config.vocab_size, (_ROWS, 1), generator=generator, device="cpu")
    # Half the texts begin with a random token: after its start token, a chat model says much the same.
    if isinstance(start := lm.config.bos_token_id, int) and 0 <= start < lm.config.vocab_size:
        ids[::2] = start
    texts, cache = [ids.to(device_of(lm.get_input_embeddings()))], {cache_keyword(lm.model): DynamicCache()}
    keys: dict[int, list[Tensor]] = {index: [] for index in layers}
    predictions = []
    for _ in range(_LENGTH):
        with probing(Probe(watch=layers)) as probe:
            hidden = lm.model(input_ids=texts[-1], use_cache=True, **cache)[0][:, -1]
        chances = lm.lm_head(hidden).float().softmax(-1)
        predictions.append(chances.mean(0))
        cumulative = chances.cpu().cumsum(-1)  # on the CPU, which has a deterministic kernel for it
        draws = torch.rand(_ROWS, 1, generator=generator, device="cpu").to(cumulative)
        chosen = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1)
        texts.append(chosen.to(texts[0].device))
        for index in layers:
            keys[index].append(probe.keys[index][:, 0])
    seen = {index: torch.cat(z[SKIPPED:]).float() for index, z in keys.items()}
    return torch.cat(texts, 1), seen, torch.stack(predictions[SKIPPED:]).mean(0)
