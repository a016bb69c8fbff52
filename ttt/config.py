"""The settings of the fast weights, and their keys in a checkpoint's config.json."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

from ttt.errors import ConfigError

RULES = ("learned", "ridge")
TARGETS = ("hidden_states", "input_embed")
LAYER_STRIDE = 6
DEFAULT_CHUNK = {"learned": 1024, "ridge": 256}
DEFAULT_LR = {"learned": 0.3, "ridge": 1.0}

# What the authors' code assumes when a checkpoint's config.json lacks the key.
_CHECKPOINT_DEFAULTS: dict[str, Any] = {"layers": (0, 6, 12, 18, 24, 30), "chunk": 8192, "lr": 0.3}
_RULE_FIELDS = {"learned": ("target", "proj", "clip"), "ridge": ("prior_strength", "forgetting", "clip", "thorough")}


def is_count(value: object, least: int) -> bool:
    """Whether `value` is a whole number, and not a bool, of at least `least`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class TTTConfig:
    """How a model's fast weights learn.

    Args:
        rule: "learned" is the paper's rule, which must be trained. "ridge" works on a stock model.
        layers: The layers to adapt, counted from 0. By default every sixth: 0, 6, 12, ...
        chunk: Tokens read between two writes. By default 1,024 (learned) or 256 (ridge).
        lr: The size of a write. By default 0.3 (learned) or 1 (ridge).
        target: Learned rule: convolve the MLP's input ("hidden_states") or the token embeddings
            ("input_embed").
        proj: Learned rule: whether a trained projection follows the convolution.
        clip: The largest Frobenius norm of one write, or None for no limit.
        prior_strength: Ridge rule: the evidence that holds Δ at zero, in tokens per key dimension.
        forgetting: Ridge rule: the rate per token at which old evidence fades. 0 keeps all of it.
        thorough: Ridge rule: write to every adapted layer, with exact gradients. By default the rule spares
            the lowest layers and part of the backward pass, for most of the gain in two thirds of the time.
    """

    rule: str = "learned"
    layers: Sequence[int] | None = None
    chunk: int | None = None
    lr: float | None = None
    target: str = "hidden_states"
    proj: bool = True
    clip: float | None = None
    prior_strength: float = 20.0
    forgetting: float = 6e-5
    thorough: bool = False

    def __post_init__(self) -> None:
        self._require("rule", self.rule in RULES, f"one of {RULES}")
        self._require("target", self.target in TARGETS, f"one of {TARGETS}")
        for name in ("proj", "thorough"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._set("chunk", DEFAULT_CHUNK[self.rule] if self.chunk is None else self.chunk)
        self._set("lr", DEFAULT_LR[self.rule] if self.lr is None else self.lr)
        self._require("chunk", is_count(self.chunk, 1), "a whole number of tokens, at least 1")
        self._set("chunk", self.chunk_size)
        for name in ("lr", "forgetting", "prior_strength", "clip"):
            value = getattr(self, name)
            if name in ("lr", "forgetting"):
                self._require(name, _is_finite(value) and value >= 0, "a finite number, at least 0")
            elif name == "clip" and value is None:
                continue
            else:
                self._require(name, _is_finite(value) and value > 0, "a finite number above 0")
            self._set(name, float(value))
        if self.layers is not None:
            is_list = isinstance(self.layers, Iterable) and not isinstance(self.layers, str | bytes)
            layers = list(self.layers) if is_list else []
            valid = layers and all(is_count(i, 0) for i in layers) and len(set(layers)) == len(layers)
            self._require("layers", bool(valid), "a list of distinct layer indices from 0, such as [0, 6]")
            self._set("layers", tuple(sorted(int(i) for i in layers)))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigError(f"`{name}` must be {wanted}; got {getattr(self, name)!r}.")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def chunk_size(self) -> int:
        """`chunk`, with the rule's default filled in."""
        return int(self.chunk or 0)

    @property
    def rate(self) -> float:
        """`lr`, with the rule's default filled in."""
        return float(self.lr or 0.0)

    def for_depth(self, depth: int) -> "TTTConfig":
        """These settings with `layers` spelt out for a model of `depth` layers."""
        layers = self.layers or range(0, depth, LAYER_STRIDE)
        if max(layers) >= depth:
            raise ConfigError(
                f"`layers` is {list(layers)}, but this model has {depth} layers. Choose indices from 0 to {depth - 1}."
            )
        return replace(self, layers=layers)

    def to_checkpoint(self) -> dict[str, Any]:
        """The `ttt_*` keys of config.json. For the learned rule they are the authors' own."""
        fields = asdict(self) | {"layers": list(self.layers or ())}
        names = ("layers", "chunk", "lr", *_RULE_FIELDS[self.rule])
        keys = {f"ttt_{name}": fields[name] for name in names if fields[name] is not None}
        # `ttt_mode` switches on the authors' rule, so it stays off for ours.
        return keys | ({"ttt_mode": True} if self.rule == "learned" else {"ttt_rule": self.rule})

    @classmethod
    def from_checkpoint(cls, keys: Mapping[str, Any], depth: int) -> "TTTConfig | None":
        """The settings that config.json's `ttt_*` keys describe; None if they adapt no layer."""
        if not keys.get("ttt_mode", "ttt_rule" in keys):
            return None
        given = {name: keys[f"ttt_{name}"] for name in cls.__dataclass_fields__ if f"ttt_{name}" in keys}
        fields: dict[str, Any] = (_CHECKPOINT_DEFAULTS if given.get("rule", "learned") == "learned" else {}) | given
        layers = fields.get("layers")
        if isinstance(layers, list | tuple) and all(isinstance(i, int) for i in layers):
            # In the authors' format an index that names no layer has no effect.
            fields["layers"] = [i for i in range(depth) if i in layers]
            if not fields["layers"]:
                return None
        return cls(**fields).for_depth(depth)
