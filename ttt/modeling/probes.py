"""Give the calls in a block fixed fast weights, and look at what their layers see."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ttt.rules.arithmetic import Change, Factors, Nonlinear, read

Deltas = Mapping[int, Change]  # by layer
Reads = Callable[[Tensor], Tensor | None]  # from a layer's keys [B, T, f] to what is added to its output [B, T, d]


@dataclass
class Probe:
    """Fixed fast weights for the calls in a `with probing(...)` block, and what those calls saw.

    It may name any layer of a patched model, adapted or not. Only the last call's tensors are kept.
    """

    deltas: Deltas = field(default_factory=dict)  # [d, f] for all rows, or [B, d, f]
    offsets: Mapping[int, Tensor] = field(default_factory=dict)  # [T, d], added to the MLP's output
    readers: Mapping[int, Reads] = field(default_factory=dict)  # fast weights in any other form
    write: bool = False  # whether the model's own trained rule writes on top, as it does in a plain call
    stop_after: int | None = None  # end the `with` block at this layer, to spare those above
    watch: tuple[int, ...] = ()  # the layers for which to fill in the rest
    trace: bool = False  # whether `outputs` are to be in the graph, for a backward pass
    keys: dict[int, Tensor] = field(default_factory=dict)  # [B, T, f]
    inputs: dict[int, Tensor] = field(default_factory=dict)  # [B, T, d], the MLP's
    outputs: dict[int, Tensor] = field(default_factory=dict)  # [B, T, d], the MLP's

    def layers(self) -> set[int]:
        last = () if self.stop_after is None else (self.stop_after,)
        return {*self.deltas, *self.offsets, *self.readers, *self.watch, *last}

    def apply(self, layer: int, keys: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
        """The MLP's output under this probe."""
        if (delta := self.deltas.get(layer)) is not None:
            output = (output + read(keys, delta)).to(output.dtype)
        if layer in self.readers and (reads := self.readers[layer](keys)) is not None:
            output = (output + reads).to(output.dtype)
        if (offset := self.offsets.get(layer)) is not None:
            output = output + offset.to(output)
        if layer in self.watch:
            self.keys[layer], self.inputs[layer] = keys.detach(), inputs.detach()
            self.outputs[layer] = output.requires_grad_() if self.trace else output.detach()
        if layer == self.stop_after:
            raise _Stop
        return output


class _Stop(Exception):
    """Unwinds a pass that has reached its probe's `stop_after`."""


active_probe: ContextVar[Probe | None] = ContextVar("ttt_probe", default=None)


@contextmanager
def probing(probe: Probe) -> Iterator[Probe]:
    """Run this thread's calls of a patched model under `probe`."""
    token = active_probe.set(probe)
    try:
        yield probe
    except _Stop:
        pass
    finally:
        active_probe.reset(token)


def readers_of(rows: Sequence[Sequence[Deltas]]) -> dict[int, Reads]:
    """For `Probe.readers`: each row of a batch reads the sum of its own Δs."""
    readers: dict[int, Reads] = {}
    for layer in {layer for row in rows for deltas in row for layer in deltas}:
        own = [[deltas[layer] for deltas in row if layer in deltas] for row in rows]
        if all(list(map(id, each)) == list(map(id, own[0])) for each in own):
            readers[layer] = partial(_read_shared, own[0])
        else:
            readers[layer] = partial(_read_apart, _stacked(own))
    return readers


def _stacked(rows: list[list[Change]]) -> list[tuple[Tensor, Change]]:
    """The rows that own a matrix with those matrices, and likewise for factors, padded to one rank."""
    owned = [(number, delta) for number, row in enumerate(rows) for delta in row]
    stacks: list[tuple[Tensor, Change]] = [
        (torch.tensor([number], device=each.delta.device), each)
        for number, each in owned
        if isinstance(each, Nonlinear)
    ]
    if dense := [(number, delta) for number, delta in owned if isinstance(delta, Tensor)]:
        matrices = torch.stack([delta for _, delta in dense])
        stacks.append((torch.tensor([number for number, _ in dense], device=matrices.device), matrices))
    if factored := [(number, delta) for number, delta in owned if isinstance(delta, Factors)]:
        values, keys = (pad_sequence([getattr(f, part) for _, f in factored], True) for part in ("values", "keys"))
        stacks.append((torch.tensor([number for number, _ in factored], device=keys.device), Factors(values, keys)))
    return stacks


def _read_shared(deltas: list[Change], keys: Tensor) -> Tensor:
    first, *others = (read(keys, delta) for delta in deltas)
    return sum(others, first)


def _read_apart(stacks: list[tuple[Tensor, Change]], keys: Tensor) -> Tensor | None:
    total = None
    for owners, deltas in stacks:
        reads = read(keys[owners := owners.to(keys.device)], deltas)
        total = reads.new_zeros(len(keys), *reads.shape[1:]) if total is None else total
        total.index_add_(0, owners, reads.to(total.dtype))
    return total
