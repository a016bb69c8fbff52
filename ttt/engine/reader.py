"""Run any rule chunk by chunk, with bounded attention: the model reads a chunk, and then the rule writes it.

This is one of the two ways to run a rule. The other, in one pass, is `ttt.modeling.onepass`.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from ttt.config import TTTConfig, is_count
from ttt.engine.weights import Weights, recalls_in
from ttt.errors import ConfigError, InputError, TTTWarning, UnsupportedError
from ttt.modeling import parts, scoring
from ttt.modeling.attention import SINKS, Past, has_fixed_rotation
from ttt.modeling.patching import IDLE_ADVICE, config_of, own_pass, why_idle
from ttt.modeling.prior import prior_of, require_differentiable
from ttt.modeling.probes import Deltas, Probe, probing, readers_of
from ttt.rules import Chunk, Rule
from ttt.rules.arithmetic import require_finite, widen
from ttt.rules.checking import checked_write
from ttt.rules.precision import deterministic, full_precision
from ttt.rules.prior import Prior
from ttt.rules.state import new_tensors


@dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """A point in a text. Nothing in it is ever changed, so going back to it is exact."""

    origin: object = None  # the stream that it belongs to
    weights: Weights = field(default_factory=Weights)
    position: int = 0  # tokens in closed chunks
    pending: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long, device="cpu"))  # the tokens since
    run: int = 0  # how many of those have been through the model
    past: Past = field(default_factory=Past)  # what attention keeps of the closed chunks, and then of those
    history: tuple[Tensor, ...] | None = None  # the closed chunks' ids, kept only for a session
    fixed: tuple[Deltas, ...] = ()  # read along with the rule's Δ, and never written
    carried: Mapping[Any, Any] = field(default_factory=dict)  # by each recall, from one pass to the next

    @property
    def closed(self) -> Past:
        """What attention keeps of the closed chunks."""
        if self.run == len(self.past):
            return Past()
        return self.past.cut(lambda tensor: tensor[:, :, : -self.run]) if self.run else self.past


class Step(NamedTuple):
    """One pass of the model. It speaks of the tokens that no earlier pass ran."""

    mark: Mark
    hidden: Tensor  # [n, d]
    losses: Tensor | None  # [n], of the token after each, if the rule computed them anyway


class Reader:
    """Attention sees the sinks, `window` tokens before the current chunk, and that chunk; with None, everything.

    It holds no state, so it can serve many texts. Call its methods inside `own_pass`.
    """

    def __init__(
        self,
        lm: Any,
        config: TTTConfig | None = None,
        window: int | None = None,
        *,
        write: bool = True,
        rule: Rule | None = None,
        prior: Callable[[], Prior] | None = None,
        replay: bool = False,
    ) -> None:
        """By default `config` is the model's own, `rule` is that config's, and `prior` is the cached one.

        A `replay` of a stored read goes ahead also with an untrained rule, and past the model's positions.
        """
        if window is not None and not is_count(window, 0):
            raise ConfigError(f"`window` must be a number of tokens, or None for all of them; got {window!r}.")
        self.config = (config or config_of(lm)).for_depth(lm.config.num_hidden_layers)
        self.lm, self.window, self.chunk, self._replay = lm, window, self.config.chunk, replay
        if window is not None and not has_fixed_rotation(lm, SINKS + window + self.chunk):
            raise UnsupportedError(
                f"With the rope type {lm.config.rope_parameters['rope_type']!r}, a window of {window} "
                f"and a chunk of {self.chunk} would change the rotary frequencies. Use smaller ones."
            )
        self.rule = rule or self.config.make_rule()
        depths = {index: index / lm.config.num_hidden_layers for index in self.config.layers or ()}
        self.writes, self._sources = write, self.rule.sources(depths)
        self._depths = {index: depths[index] for index in self._sources}
        self.lookahead = int(write and self.rule.needs_labels)  # a chunk then closes with the token after its last
        self._prior = cache(prior or partial(prior_of, lm, tuple(self.config.layers or ())))
        if write:
            with own_pass(lm):
                self._prepare()

    def _prepare(self) -> None:
        """Refuse what could not be written, and fetch what the rule needs."""
        lm, rule = self.lm, self.rule
        if rule.trained:
            _require_modules(lm, self.config, rule)
            if not self._replay and (idle := why_idle(rule, [parts.rule_modules(lm, i) for i in self._sources])):
                raise ConfigError(f"{idle} {IDLE_ADVICE}")
        if "gradients" in rule.needs:
            require_differentiable(lm)
        _require_memory(lm, rule, [parts.layer_device(lm, index) for index in self._sources])
        if "prior" in rule.needs:
            self._prior()

    def steps(
        self, mark: Mark, ids: Tensor, wanted: int = 0, *, generated: int = 0, ended: int = 0, hold_last: bool = False
    ) -> Iterator[Step]:
        """Read ids [n] after `mark`. The last step has the mark after them all.

        A rule recalls only for the last `wanted` tokens that are run, so only their hidden states are final.
        A chunk that reaches the last `generated` ids gets no gradients, and one that reaches `ended` ones no write.
        With `hold_last`, the last id waits for the next call, so that no chunk is run twice for its sake.
        """
        tokens = torch.cat([mark.pending, ids])
        unwritten = generated if "gradients" in self.rule.needs and not self.rule.writes_replies else ended
        self.require_room(mark, len(ids))
        spanned = len(mark.past) - mark.run + len(tokens) - hold_last
        self.require_positions(spanned if self.window is None else min(spanned, SINKS + self.window + self.chunk))
        while len(tokens) >= self.chunk + (1 if hold_last else self.lookahead):
            chunk, labels, tokens = tokens[: self.chunk], tokens[1 : self.chunk + 1], tokens[self.chunk :]
            own = wanted - len(tokens) + hold_last
            if self.writes and len(tokens) >= unwritten + self.lookahead:
                step = self._write(mark, chunk, labels, own, is_given=len(tokens) > generated)
            else:
                step = self._attend(mark, chunk[mark.run :], own)
            history = None if mark.history is None else (*mark.history, chunk)
            position, past = mark.position + self.chunk, self.trimmed(step.mark.past)
            mark = replace(step.mark, position=position, pending=tokens[:0], run=0, past=past, history=history)
            yield step._replace(mark=mark)
        run = max(len(tokens) - hold_last, mark.run)
        step = self._attend(mark, tokens[mark.run : run], wanted)
        yield step._replace(mark=replace(step.mark, pending=tokens.clone(), run=run))

    def trimmed(self, past: Past) -> Past:
        """What attention keeps when a chunk closes."""
        return past.trimmed(self.lm, self.window)

    def settled(self, mark: Mark, *, partial: bool) -> Weights:
        """The weights if the text ended here. With `partial`, an unfinished chunk is written if the rule can."""
        ids = mark.pending[: len(mark.pending) - self.lookahead]
        if self.writes and len(ids) and (len(ids) == self.chunk or (partial and not self.rule.whole_chunks)):
            return self._write(mark, ids, mark.pending[1:]).mark.weights
        return mark.weights

    def zeros(self) -> dict[int, Tensor]:
        """Δ = 0 for each adapted layer, in no memory."""
        shape = self.lm.config.hidden_size, self.lm.config.intermediate_size
        devices = {layer: parts.layer_device(self.lm, layer) for layer in self.config.layers or ()}
        return {layer: torch.zeros((), dtype=torch.float32, device=at).expand(shape) for layer, at in devices.items()}

    def require_positions(self, spanned: int) -> None:
        """Past the model's positions: refuse if no window bounds the past below them, and warn if the chunk does it."""
        if spanned <= (positions := parts.positions_of(self.lm.config)) or self._replay:
            return
        message = (
            f"Attention spans {spanned:,} tokens here, and the model breaks down past its {positions:,} positions. "
            f"Give a `window` and a `chunk` that add up to at most {positions - SINKS:,}, or a shorter text."
        )
        if self.window is None or SINKS + self.window >= positions:
            raise InputError(message)
        warnings.warn(message, TTTWarning, stacklevel=4)

    def require_room(self, mark: Mark, tokens: int) -> None:
        total = mark.weights.rows() + len(mark.pending) + tokens
        if self.writes and total > (self.rule.capacity or total):
            raise InputError(
                f"The {self.rule.name} rule holds at most {self.rule.capacity:,} tokens; this would make {total:,}. "
                "Read a shorter text, forget an earlier one, or choose a rule whose state does not grow, such as ridge."
            )

    def in_force(self, mark: Mark) -> tuple[Deltas, ...]:
        """All that a mark's tokens read: the rule's own weights first."""
        return mark.weights.in_force(self.rule, self.config.lr, self._prior), *mark.fixed

    def recall(self, mark: Mark, probe: Probe, row: int, ids: Tensor, hidden: Tensor, wanted: int, seen: int) -> Step:
        """After a pass that ran `ids` in a row, while attention saw `seen` tokens. The probe watched `recalls_in`."""
        if not len(ids) or not (recalls := recalls_in(self.in_force(mark))):
            return Step(mark, hidden, None)
        wanted, carried = min(max(wanted, 0), len(ids)), {}
        early, late = hidden[: len(ids) - wanted], widen(hidden[len(ids) - wanted :])
        for key, recall in recalls.items():
            chunk = self._chunk(probe, key[1], row, ids, mark.position + mark.run, self._predictions(ids, hidden, seen))
            with full_precision(chunk.keys.device):
                added, carried[key] = recall(chunk, wanted, mark.carried.get(key))
            late = late + added.to(late)
        return Step(replace(mark, carried=carried), torch.cat([early, late.to(hidden)]), None)

    def _write(self, mark: Mark, ids: Tensor, labels: Tensor, wanted: int = 0, *, is_given: bool = True) -> Step:
        """Run the chunk `ids`, and hand the rule what each layer saw.

        It is one pass from the chunk's start, however it arrived, so that the state does not depend on that.
        """
        lm, trace, states = self.lm, is_given and "gradients" in self.rule.needs, dict(mark.weights.states)
        probe, closed = self._probe(mark, *self._sources, trace=trace), mark.closed
        with deterministic():
            with torch.set_grad_enabled(trace), probing(probe):
                hidden, past = closed.attend(lm, ids)
                losses, asked = self._gradients(probe, hidden, labels) if trace else (None, {})
            prior = self._prior() if "prior" in self.rule.needs else None
            for index in self._sources:
                own: dict[str, Any] = asked.get(index, {})
                if "predictions" in self.rule.needs:
                    own |= self._predictions(ids, hidden, len(closed)) | {"labels": labels}
                chunk, before = self._chunk(probe, index, 0, ids, mark.position, own), states.get(index)
                states[index] = checked_write(self.rule, before, chunk, prior)
                require_finite(index, *new_tensors(states[index], before or {}))
        step = Step(mark, hidden.detach()[mark.run :], None if losses is None else losses[mark.run :])
        if recalls_in(self.in_force(mark)[wanted <= 0 :]):
            step = self.recall(mark, probe, 0, ids[mark.run :], step.hidden, wanted, len(mark.past))
        carried = {key: value for key, value in step.mark.carried.items() if key[0]}  # the rule's own is now written
        return step._replace(mark=replace(mark, weights=Weights(states), past=past, carried=carried))

    def _gradients(self, probe: Probe, hidden: Tensor, labels: Tensor) -> tuple[Tensor, dict[int, dict[str, Tensor]]]:
        traced, exact = sorted(set(self._sources.values())), self.rule.exact_gradients
        outputs = [probe.outputs[index] for index in traced]
        losses, entropy, found = scoring.losses_and_gradients(self.lm, hidden, labels, outputs, exact=exact)
        return losses, {
            index: {"gradients": found[traced.index(source)][0], "entropy": entropy, "losses": losses}
            for index, source in self._sources.items()
        }

    def _predictions(self, ids: Tensor, hidden: Tensor, seen: int) -> dict[str, Any]:
        return {"hidden": hidden.detach().float(), "ids": ids, "head": parts.ends_of(self.lm), "seen": seen}

    def _chunk(self, probe: Probe, layer: int, row: int, ids: Tensor, position: int, asked: Mapping[str, Any]) -> Chunk:
        """What a watched layer saw of a row's last ids, on its device."""
        lm, device = self.lm, probe.keys[layer].device
        seen = [part[layer][row, -len(ids) :].detach() for part in (probe.keys, probe.inputs, probe.outputs)]
        cast = Tensor.float if "head" in asked else widen  # a head gives fp32, also in an fp64 model
        keys, inputs, outputs, embeddings = (cast(tensor).to(device) for tensor in (*seen, parts.embed(lm, ids)))
        asked = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in asked.items()}
        depths = self._depths | {layer: layer / lm.config.num_hidden_layers}  # a session's rule may recall at another
        weight, own = partial(parts.base_weight, lm, layer), parts.rule_modules(lm, layer) if self.rule.trained else {}
        return Chunk(keys, inputs, outputs, embeddings, self.config.lr, layer, position, depths, weight, own, asked)

    def _probe(self, mark: Mark, *watch: int, trace: bool = False) -> Probe:
        own, *fixed = row = self.in_force(mark)
        watch += tuple(layer for _, layer in recalls_in(row))
        return Probe(own, readers=readers_of([fixed]), watch=watch, trace=trace)

    def _attend(self, mark: Mark, ids: Tensor, wanted: int) -> Step:
        if not len(ids):
            return Step(mark, torch.empty(0, self.lm.config.hidden_size), None)
        with probing(self._probe(mark)) as probe:
            hidden, past = mark.past.attend(self.lm, ids)
        return self.recall(replace(mark, past=past), probe, 0, ids, hidden, wanted, len(mark.past))


def _require_modules(lm: Any, config: TTTConfig, rule: Rule) -> None:
    own = config_of(lm)
    if own.make_rule() != rule or not set(config.layers or ()) <= set(own.layers or ()):
        raise ConfigError(
            f"The {config.rule} rule has trained modules, and this model has none for these options and layers: it was "
            f"patched for the {own.rule} rule at layers {list(own.layers or ())}. Load a checkpoint trained with them."
        )


def _require_memory(lm: Any, rule: Rule, devices: list[torch.device]) -> None:
    """A `read` holds up to three versions of each state, so that a failed call changes nothing, and a prior's f × f."""
    d, f = lm.config.hidden_size, lm.config.intermediate_size
    for device in set(devices):
        needed = 4 * devices.count(device) * (3 * rule.state_size(d, f) + f * f * ("prior" in rule.needs))
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + unused
        else:
            free = psutil.virtual_memory().available
        if needed > free:
            raise ConfigError(
                f"The {rule.name} rule needs up to {needed / 1e9:.1f} GB on {device} for {devices.count(device)} "
                f"layers, and {free / 1e9:.1f} GB is free. Adapt fewer layers, with `layers` or --layers."
            )
