"""The settings of the fast weights, and their keys in a checkpoint's config.json."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from ttt.errors import ConfigError
from ttt.rules import PAPER_RULE, Rule, real_name, rule_class

TARGETS = ("hidden_states", "input_embed")
LAYER_STRIDE = 6

# What the authors' code assumes when a checkpoint's config.json lacks the key.
_CHECKPOINT_DEFAULTS: dict[str, Any] = {"layers": (0, 6, 12, 18, 24, 30), "chunk": 8192, "lr": 0.3}
_OPTION_FIELDS = ("target", "proj", "clip", "prior_strength", "forgetting", "thorough")
_KINDS: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "True or False"),
    int: ((int, float), "a number"),
    float: ((int, float), "a number"),
    str: ((str,), "text"),
}


def is_count(value: object, least: int) -> bool:
    """Whether `value` is a whole number, and not a bool, of at least `least`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class TTTConfig:
    """How a model's fast weights learn.

    Args:
        rule: A registered rule. "learned" is the paper's, which must be trained. "ridge" works on a stock model.
            "best" is the one that gains most there, and is stored under its own name.
        layers: The layers to adapt, counted from 0. By default every sixth: 0, 6, 12, ...
        chunk: Tokens read between two writes. By default the rule's own.
        lr: The size of a write. By default the rule's own.
        target: Learned rule: convolve the MLP's input ("hidden_states") or the token embeddings
            ("input_embed").
        proj: Learned rule: whether a trained projection follows the convolution.
        clip: The largest Frobenius norm of one write, or None for no limit.
        prior_strength: Ridge rule: the evidence that holds Δ at zero, in tokens per key dimension.
        forgetting: Ridge rule: the rate per token at which old evidence fades. 0 keeps all of it.
        thorough: Ridge rule: write to every adapted layer, with exact gradients. By default the rule spares
            the lowest layers and part of the backward pass, for most of the gain in two thirds of the time.
        options: The rule's options. The six fields above are other spellings of the built-in rules' options,
            and hold them however they were given.
    """

    rule: str = PAPER_RULE
    layers: Sequence[int] | None = None
    chunk: int | None = None
    lr: float | None = None
    target: str = "hidden_states"
    proj: bool = True
    clip: float | None = None
    prior_strength: float = 20.0
    forgetting: float = 6e-5
    thorough: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        self._set("rule", real_name(self.rule))
        kind = rule_class(self.rule)
        self._settle_options(kind)
        self._require("target", self.target in TARGETS, f"one of {TARGETS}")
        for name in ("proj", "thorough"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._set("chunk", kind.default_chunk if self.chunk is None else self.chunk)
        self._set("lr", kind.default_lr if self.lr is None else self.lr)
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
        self.make_rule()  # a rule may check its own options

    def _settle_options(self, kind: Any) -> None:
        """Fill in the rule's defaults, so that what is stored pins every option."""
        self._require("options", isinstance(self.options, Mapping | None), "a dict of the rule's options")
        given, known = dict(self.options or {}), {each.name: each for each in fields(kind) if each.init}
        for name in () if kind.config_fields else _OPTION_FIELDS:
            if getattr(self, name) != (default := getattr(TTTConfig, name)):
                given[name] = getattr(self, name)
                self._set(name, default)
        if unknown := [name for name in given if name not in known]:
            offered = f"Its options are {', '.join(known)}" if known else "It has none"
            raise ConfigError(f"The rule {self.rule!r} has no option `{unknown[0]}`. {offered}.")
        options = {}
        for name, each in known.items():
            default = each.default if each.default_factory is MISSING else each.default_factory()
            if name not in kind.config_fields:
                options[name] = _option(self.rule, name, given.get(name, default), default, "None" in str(each.type))
            elif name in given:
                self._set(name, given[name])
        self._set("options", options)

    def make_rule(self) -> Rule:
        """The rule, with these options."""
        kind = rule_class(self.rule)
        return kind(**{name: getattr(self, name) for name in kind.config_fields}, **self.options)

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
        rule, values = self.make_rule(), asdict(self) | {"layers": list(self.layers or ())}
        names = ("layers", "chunk", "lr", *rule.config_fields)
        keys = {f"ttt_{name}": values[name] for name in names if values[name] is not None}
        if self.options or not rule.config_fields:
            keys |= {"ttt_options": values["options"], "ttt_version": rule.version}
        # `ttt_mode` switches on the authors' rule, so it stays off for the others.
        return keys | ({"ttt_mode": True} if self.rule == PAPER_RULE else {"ttt_rule": self.rule})

    @classmethod
    def from_checkpoint(cls, keys: Mapping[str, Any], depth: int) -> "TTTConfig | None":
        """The settings that config.json's `ttt_*` keys describe; None if they adapt no layer."""
        if not keys.get("ttt_mode", "ttt_rule" in keys):
            return None
        given = {name: keys[f"ttt_{name}"] for name in cls.__dataclass_fields__ if f"ttt_{name}" in keys}
        if given.get("rule", PAPER_RULE) == PAPER_RULE:
            given = _CHECKPOINT_DEFAULTS | given
        layers = given.get("layers")
        if isinstance(layers, list | tuple) and all(isinstance(i, int) for i in layers):
            # In the authors' format an index that names no layer has no effect.
            given["layers"] = [i for i in range(depth) if i in layers]
            if not given["layers"]:
                return None
        config = cls(**given).for_depth(depth)
        if keys.get("ttt_version") is not None:
            config.make_rule().at_version(keys["ttt_version"])
        return config


def _option(rule: str, name: str, value: Any, default: Any, optional: bool) -> Any:
    """The value as it will come back from a store or a checkpoint."""
    if value is MISSING:
        raise ConfigError(f"The rule {rule!r} needs its option `{name}`. Give it in `options`, or with --option.")
    kinds, wanted = _KINDS.get(type(default), ((), "a finite number, text, True, False, None or a list of those"))
    try:
        stored = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        stored = MISSING
    if stored is MISSING or (kinds and type(stored) not in kinds and not (optional and stored is None)):
        raise ConfigError(f"The option `{name}` of the rule {rule!r} must be {wanted}; got {value!r}.")
    return tuple(stored) if isinstance(stored, list) else stored
