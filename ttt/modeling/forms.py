"""How a trained rule runs over one document inside a forward pass: by its own `write`, or by the scan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ttt.rules import Chunk, Rule, State
from ttt.rules.arithmetic import read, widen
from ttt.rules.base import AdditiveRule
from ttt.rules.checking import checked_write
from ttt.rules.scan import read_then_write


@dataclass(frozen=True)
class Plain:
    """One layer's rule, chunk by chunk. A token's target is all that a `Chunk` holds of it but its key."""

    rule: Rule
    modules: Mapping[str, nn.Module]
    size: int  # of a chunk
    lr: float
    layer: int
    depths: Mapping[int, float]
    read_weight: Callable[[], Tensor]

    def targets(self, inputs: Tensor, outputs: Tensor, embeddings: Tensor | None) -> Tensor:
        assert embeddings is not None
        return torch.cat([inputs, outputs, embeddings.to(inputs.device)], -1)

    def values(self, chunks: Tensor) -> Tensor:
        """What `run` is to get for whole chunks of targets [c, C, ·]."""
        return chunks

    def nothing(self, targets: Tensor) -> Tensor:
        """A zero that depends on every parameter, as DDP wants them all in the graph."""
        parameters = (parameter for module in self.modules.values() for parameter in module.parameters())
        return sum((parameter.flatten()[:0].sum() for parameter in parameters), targets.new_zeros(()))

    def run(
        self, keys: Tensor, values: Tensor, state: State | None, position: int, already_read: int
    ) -> tuple[Tensor, State | None]:
        """As `read_then_write`, from a state that has been written `position` tokens."""
        reads = []
        for index, chunk_keys in enumerate(widen(keys).split(self.size)):
            zeros = chunk_keys.new_zeros(len(chunk_keys), values.shape[2] // 3)
            reads.append(zeros if state is None else read(chunk_keys, state["delta"]))
            if index < len(values):
                inputs, outputs, embeddings = widen(values[index]).chunk(3, -1)
                seen = chunk_keys, inputs, outputs + reads[-1], embeddings
                start = position + index * self.size
                chunk = Chunk(*seen, self.lr, self.layer, start, self.depths, self.read_weight, self.modules)
                with torch.autocast(keys.device.type, enabled=False):
                    state = checked_write(self.rule, state, chunk)
        return torch.cat(reads)[already_read:] + self.nothing(keys), state


@dataclass(frozen=True)
class Scanned(Plain):
    """An additive rule's faster form. It calls the rule's modules once in a pass, as ZeRO-3 needs."""

    rule: AdditiveRule

    def targets(self, inputs: Tensor, outputs: Tensor, embeddings: Tensor | None) -> Tensor:
        return inputs if embeddings is None else embeddings.to(inputs.device)

    def values(self, chunks: Tensor) -> Tensor:
        return self.rule.values(self.modules, chunks)

    def nothing(self, targets: Tensor) -> Tensor:
        return self.values(targets[:1, :1])[:0].sum()

    def run(
        self, keys: Tensor, values: Tensor, state: State | None, position: int, already_read: int
    ) -> tuple[Tensor, State | None]:
        start, clip = None if state is None else state["delta"], self.rule.limit
        reads, delta = read_then_write(keys, values, start, lr=self.lr, clip=clip, already_read=already_read)
        return reads, None if delta is None else {"delta": delta}


def form_of(rule: Rule) -> type[Plain]:
    return Scanned if rule.scans else Plain


def needs_embeddings(rule: Rule) -> bool:
    return not (isinstance(rule, AdditiveRule) and rule.scans) or rule.source == "embeddings"
