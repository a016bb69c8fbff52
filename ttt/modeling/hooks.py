"""The hooks that make an MLP fast, and that bring it what it must know about the call.

A decoder layer calls its MLP with the hidden states alone. So a hook on the decoder adds a `Call` to
the keywords that travel to each attention module, and a hook there leaves it in a context variable
for the MLP that follows. Gradient checkpointing replays both, and threads do not share the variable.
Hooks, unlike a new class or `forward`, also survive accelerate's dispatch and fused MLP kernels.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ttt.config import TTTConfig
from ttt.errors import TTTWarning, UnsupportedError
from ttt.modeling.cache import FastLayer, fast_layer, require_supported
from ttt.modeling.layout import Layout, find_layout, isolate_documents
from ttt.modeling.rows import Rows, advance
from ttt.rules.delta import read, require_finite

_CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it between 5.17 and 5.27

# Runs the learned rule in place of the hook, for a call without a cache that passes it as `ttt_driver`.
# (layer, keys, targets, layout, make_values) -> the reads, as `advance` returns them.
Driver = Callable[[int, Tensor, Tensor, Layout, Callable[[Tensor], Tensor]], Tensor | None]


@dataclass
class Probe:
    """Fixed fast weights for the calls in a `with probing(...)` block, and what those calls saw.

    Under a probe the model writes nothing by itself. Only the last call's tensors are kept.
    """

    deltas: Mapping[int, Tensor] = field(default_factory=dict)  # [d, f] for all rows, or [B, d, f]
    offsets: Mapping[int, Tensor] = field(default_factory=dict)  # [T, d], added to the MLP's output
    stop_after: int | None = None  # end the `with` block at this layer, to spare those above
    watch: tuple[int, ...] = ()  # the layers for which to fill in the rest
    trace: bool = False  # whether to fill in `outputs`, for a backward pass
    keys: dict[int, Tensor] = field(default_factory=dict)  # [B, T, f]
    targets: dict[int, Tensor] = field(default_factory=dict)  # [B, T, d], for the learned rule
    outputs: dict[int, Tensor] = field(default_factory=dict)  # [B, T, d], the MLP's, in the graph
    # For fast weights in another form: from a layer's keys [B, T, f] to what they add [B, T, d], if anything.
    readers: Mapping[int, Callable[[Tensor], Tensor | None]] = field(default_factory=dict)


class Call:
    """One forward pass. Not a dataclass, which FSDP would take apart and copy."""

    def __init__(self, probe: Probe | None, driver: Driver | None = None) -> None:
        self.probe = probe
        self.driver = driver
        self.layout: Layout | None = None  # set when the learned rule runs inside the pass
        self.embeddings: Tensor | None = None
        self.staged: list[tuple[FastLayer, Rows]] = []


@dataclass
class _Frame:
    """One decoder layer's share of a pass."""

    call: Call
    cache: Any
    keys: Tensor | None = None


class _Stop(Exception):
    """Unwinds a pass that has reached its probe's `stop_after`."""


_probe: ContextVar[Probe | None] = ContextVar("ttt_probe", default=None)
_frame: ContextVar[_Frame | None] = ContextVar("ttt_frame", default=None)


@contextmanager
def probing(probe: Probe) -> Iterator[Probe]:
    """Run this thread's calls of a patched model under `probe`."""
    token = _probe.set(probe)
    try:
        yield probe
    except _Stop:
        pass
    finally:
        _probe.reset(token)


def cache_keyword(decoder: Any) -> str:
    """The name under which this version of transformers takes the cache."""
    return "cache" if "cache" in inspect.signature(type(decoder).forward).parameters else "past_key_values"


def _cache_in(kwargs: Mapping[str, Any]) -> Any:
    return next((kwargs[name] for name in _CACHE_KEYWORDS if kwargs.get(name) is not None), None)


def make_values(mlp: Any, targets: Tensor) -> Tensor:
    """The learned rule's values for whole chunks of targets [c, C, d]."""
    values = mlp.ttt_conv(targets)
    return (mlp.ttt_proj(values) if hasattr(mlp, "ttt_proj") else values).to(targets.device)


class DecoderHook:
    """Runs before the decoder: checks the call, and describes it to the layers."""

    def __init__(self, config: TTTConfig) -> None:
        self.config = config
        self.explained = False

    def __call__(self, decoder: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        call = Call(_probe.get(), kwargs.pop("ttt_driver", None))
        if args:
            names = list(inspect.signature(type(decoder).forward).parameters)[1:]
            kwargs = dict(zip(names, args, strict=False)) | kwargs
        kwargs = kwargs | {"ttt_call": call}
        inputs = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs.get("inputs_embeds")
        if inputs is None:
            return (), kwargs  # transformers explains this one
        if call.probe is None:
            self.explain_idle_rule(decoder, plain_call=True)
        if self.config.rule == "learned":
            if call.probe is None:
                call.layout = self._layout(kwargs, *inputs.shape[:2])
            if self.config.target == "input_embed":
                call.embeddings = self._embed(decoder, kwargs)
        return (), kwargs

    def _layout(self, kwargs: dict[str, Any], rows: int, length: int) -> Layout:
        cache = _cache_in(kwargs)
        if cache is not None:
            require_supported(cache)
        layout = find_layout(kwargs, rows, length)
        if layout.starts is not None:
            isolate_documents(layout, kwargs, cache)
        return layout

    def _embed(self, decoder: Any, kwargs: dict[str, Any]) -> Tensor:
        for layer in decoder.layers if decoder.training and torch.is_grad_enabled() else ():
            options = getattr(getattr(layer, "_gradient_checkpointing_func", None), "keywords", {})
            if layer.gradient_checkpointing and options.get("use_reentrant"):
                raise UnsupportedError(
                    'Reentrant gradient checkpointing cannot reach the target "input_embed". '
                    "Enable checkpointing with `use_reentrant=False`, the default."
                )
        if kwargs.get("inputs_embeds") is None:
            kwargs.update(inputs_embeds=decoder.embed_tokens(kwargs["input_ids"]), input_ids=None)
        return kwargs["inputs_embeds"]

    def explain_idle_rule(self, decoder: Any, *, plain_call: bool) -> None:
        """Say once, outside training, why the fast weights will change nothing."""
        if self.explained:
            return
        if self.config.rule == "ridge" and plain_call:
            self.explained = True
            warnings.warn(
                "The ridge rule needs a backward pass, so a plain call of the model writes nothing. "
                "Read through `ttt.Stream(model)`.",
                TTTWarning,
                stacklevel=2,
            )
        elif self.config.rule == "learned" and not (decoder.training and torch.is_grad_enabled()):
            self.explained = True
            kernels = [decoder.layers[i].mlp.ttt_conv.weight for i in self.config.layers or ()]
            # A sharded or offloaded kernel cannot be read from here.
            readable = all(type(k) is torch.nn.Parameter and k.numel() and not k.is_meta for k in kernels)
            if readable and not any(kernel.any() for kernel in kernels):
                warnings.warn(
                    "The learned rule's convolution (`ttt_conv`) is still zero, so the fast weights do "
                    'nothing. Train the model, or patch it with `TTTConfig(rule="ridge")`.',
                    TTTWarning,
                    stacklevel=2,
                )


def before_attention(attention: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    call = kwargs.get("ttt_call")
    _frame.set(None if call is None else _Frame(call, _cache_in(kwargs)))


def before_down_proj(down_proj: Any, args: tuple) -> None:
    if (frame := _frame.get()) is not None:
        frame.keys = args[0]


class MLPHook:
    """Runs after an adapted MLP, and adds the fast weights' share to its output."""

    def __init__(self, index: int, config: TTTConfig) -> None:
        self.index = index
        self.config = config

    def __call__(self, mlp: Any, args: tuple, output: Tensor | None) -> Tensor | None:
        frame = _frame.get()
        _frame.set(None)
        if output is None:  # the MLP raised
            return None
        if frame is None or frame.keys is None:
            raise UnsupportedError(
                f"The MLP of layer {self.index} ran outside a call of its model, or without its `down_proj`. "
                "Checkpoint whole decoder layers, and replace or fuse modules before `ttt.patch`."
            )
        call, keys = frame.call, frame.keys
        targets = args[0] if call.embeddings is None else call.embeddings.to(keys.device)
        if call.probe is not None:
            return self._probed(call.probe, keys, targets, output)
        if call.layout is None:
            return output
        if call.driver is not None:
            reads = call.driver(self.index, keys, targets, call.layout, lambda t: make_values(mlp, t))
            return output if reads is None else (output + reads).to(output.dtype)

        layer = None if frame.cache is None else fast_layer(frame.cache, self.index, keys.shape[1])
        before = Rows.empty(len(keys)) if layer is None or layer.rows is None else layer.rows
        reads, after = advance(before, keys, targets, call.layout, lambda t: make_values(mlp, t), self.config)
        if after.delta is not None and after.delta is not before.delta:
            require_finite(self.index, after.delta)
        if layer is not None:
            layer.delta_shape = (output.shape[-1], keys.shape[-1])
            self._keep(call, layer, after)
        return output if reads is None else (output + reads).to(output.dtype)

    def _keep(self, call: Call, layer: FastLayer, rows: Rows) -> None:
        """The layers' states change together, so that a refused write leaves all of them as they were."""
        call.staged.append((layer, rows))
        if self.index == max(self.config.layers or ()):
            for staged_layer, staged_rows in call.staged:
                staged_layer.rows, staged_layer.seen = staged_rows, staged_layer.get_seq_length()
            call.staged.clear()

    def _probed(self, probe: Probe, keys: Tensor, targets: Tensor, output: Tensor) -> Tensor:
        if (delta := probe.deltas.get(self.index)) is not None:
            output = (output + read(keys, delta.to(keys.device))).to(output.dtype)
        if self.index in probe.readers and (reads := probe.readers[self.index](keys)) is not None:
            output = (output + reads).to(output.dtype)
        if (offset := probe.offsets.get(self.index)) is not None:
            output = output + offset.to(output)
        if self.index in probe.watch:
            probe.keys[self.index], probe.targets[self.index] = keys.detach(), targets.detach()
            if probe.trace:
                probe.outputs[self.index] = output.requires_grad_()
        if self.index == probe.stop_after:
            raise _Stop
        return output
