"""Rows of packed documents, and how a batch of them is shared among ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # a label that is not scored


@dataclass(frozen=True)
class Batch:
    """Each is [B, T], on the CPU. A label is the token after its id. Positions restart with each document."""

    ids: Tensor
    labels: Tensor
    positions: Tensor

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> "Batch":
        """From rows [3, T] of ids, labels and positions."""
        return cls(*torch.from_numpy(np.stack(rows, 1)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> "Batch":
        return Batch(self.ids[index], self.labels[index], self.positions[index])

    @property
    def scored(self) -> int:
        return int((self.labels != IGNORED).sum())

    def after_chunk(self, chunk: int) -> int:
        """How many scored tokens follow a complete chunk of their own document, and so read a Δ."""
        return int(((self.labels != IGNORED) & (self.positions >= chunk)).sum())

    def documents(self) -> Iterator[Tensor]:
        """Each document's ids, followed by its last label. Padding is left out."""
        for ids, labels, positions in zip(self.ids, self.labels, self.positions, strict=True):
            starts = (positions == 0).nonzero()[1:, 0]
            for inputs, wanted in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
                if wanted[-1] != IGNORED:
                    yield torch.cat([inputs, wanted[-1:]])

    def shares(self, size: int, group: int, groups: int) -> list["Batch"]:
        """One group's micro-batches. Unscored rows fill the last ones: every rank must make as many calls."""
        rows = torch.arange(len(self) + -len(self) % (size * groups))
        filled = self[rows % len(self)]
        filled.labels[len(self) :] = IGNORED
        return [filled[part] for part in rows.split(size)[group::groups]]


def pack(pieces: Sequence[list[int]], length: int) -> np.ndarray:
    """A row [3, T] from pieces of documents. A piece of n + 1 ids gives n columns; unscored ones fill the rest."""
    row, start = np.zeros((3, length), dtype=np.int64), 0
    for piece in pieces:
        end = start + len(piece) - 1
        row[:, start:end] = piece[:-1], piece[1:], np.arange(end - start)
        start = end
    row[1, start:], row[2, start:] = IGNORED, np.arange(length - start)
    return row


class Rows(Protocol):
    """An endless supply of training rows, and a fixed set of held-out ones."""

    held_out: Batch
    measure: str  # which of "loss" and "accuracy" sums up the held-out rows

    def take(self, count: int) -> Batch: ...

    def state(self) -> dict[str, Any]:
        """The place in the data, as JSON."""

    def restore(self, state: dict[str, Any]) -> None: ...
