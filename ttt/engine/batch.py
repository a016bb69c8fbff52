"""A `Reader` behind a model's plain calls: each row of a batch has its own place in its text, and its own Δ.

No rule gets gradients on what the model generates, and none learns after its row has ended.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ttt.config import TTTConfig
from ttt.engine.reader import Mark, Reader
from ttt.engine.tokens import checked_ids
from ttt.engine.weights import recalls_in
from ttt.errors import UnsupportedError
from ttt.modeling.attention import Past
from ttt.modeling.parts import dtype_of, output_device
from ttt.modeling.patching import own_pass
from ttt.modeling.probes import Probe, Reads, probing, readers_of
from ttt.modeling.takeover import Tokens

OnWrite = Callable[[int, Mark, Mark], None]


@dataclass(frozen=True, eq=False)
class Batch:
    """What a cache carries from call to call. The marks' pasts are kept as one, padded on the left."""

    marks: tuple[Mark, ...]
    past: Past
    lengths: tuple[int, ...]  # of each row's past
    settings: tuple[TTTConfig, int | None]  # with the window
    zeros: Mapping[int, Tensor]

    @classmethod
    def of(cls, reader: Reader, marks: Sequence[Mark]) -> "Batch":
        pasts = [mark.past for mark in marks]
        bare = tuple(replace(mark, past=Past()) for mark in marks)
        return cls(bare, Past.stacked(pasts), tuple(map(len, pasts)), (reader.config, reader.window), reader.zeros())

    def __len__(self) -> int:
        return len(self.marks)

    def row(self, index: int) -> Mark:
        first = len(self.past) - self.lengths[index]
        past = self.past.cut(lambda tensor: tensor[index : index + 1, :, first:]) if self.lengths[index] else Past()
        return replace(self.marks[index], past=past)

    def select(self, rows: list[int]) -> "Batch":
        marks, lengths = tuple(self.marks[row] for row in rows), tuple(self.lengths[row] for row in rows)
        return replace(self, marks=marks, past=self.past.cut(lambda tensor: tensor[rows]), lengths=lengths)

    def deltas(self) -> dict[int, Tensor]:
        """A copy of each adapted layer's Δ [rows, d, f]."""
        rows = [mark.weights.deltas for mark in self.marks]
        return {layer: torch.stack([row.get(layer, zero) for row in rows]) for layer, zero in self.zeros.items()}


class Driver:
    """For `take_over`. A new cache begins at the marks in `start`, one for each row, or else at nothing.

    A call's `on_write` gets a row, with its marks before and after each chunk that is written.
    """

    def __init__(self, reader: Reader, start: Sequence[Mark] = ()) -> None:
        self._reader, self._start = reader, start
        self._stacked: tuple[list[object], Mapping[int, Reads], tuple[int, ...]] = ([], {}, ())  # while weights stay

    def __call__(self, batch: Batch | None, tokens: Tokens, on_write: OnWrite | None = None) -> tuple[Tensor, Batch]:
        reader, lm, ids, keep = self._reader, self._reader.lm, tokens.ids, tokens.keep
        with own_pass(lm):
            if batch is None:
                starts = list(self._start) or [Mark()]
                batch = Batch.of(reader, [mark for mark in starts for _ in range(len(ids) // len(starts))])
            if batch.settings != (reader.config, reader.window) or len(batch) != len(ids):
                raise UnsupportedError("This cache has other rows, or another rule or window. Start from a new cache.")
            real = tokens.real.cpu()
            ids = checked_ids(ids.cpu().where(real, 0).flatten(), lm.config.vocab_size).view(ids.shape)
            room = reader.chunk + reader.lookahead - max(len(mark.pending) for mark in batch.marks)
            if ids.shape[1] < room and real.all():
                hidden, batch = self._together(batch, ids, keep)
                return hidden[:, -keep:], batch
            hidden = torch.zeros(len(ids), keep, lm.config.hidden_size, dtype=dtype_of(lm), device=output_device(lm))
            marks = [batch.row(row) for row in range(len(ids))]
            for row, out in enumerate(hidden):
                places = real[row].nonzero()[:, 0] - (ids.shape[1] - keep)  # in `out`; negative where none is wanted
                asked, ended = int((places >= 0).sum()), int(tokens.ended[row])
                for step in reader.steps(
                    marks[row], ids[row, real[row]], asked, generated=tokens.generated, ended=ended
                ):
                    own, places = places[: len(step.hidden)], places[len(step.hidden) :]
                    if len(wanted := own[own >= 0]):
                        out[wanted] = step.hidden[-len(wanted) :].to(out)
                    if on_write is not None and step.mark.weights is not marks[row].weights:
                        on_write(row, marks[row], step.mark)
                    marks[row] = step.mark
            return hidden, Batch.of(reader, marks)

    def _together(self, batch: Batch, ids: Tensor, keep: int) -> tuple[Tensor, Batch]:
        """One pass for all rows, where no chunk closes: nearly every step of decoding."""
        weights, stacked = [(mark.weights, id(mark.fixed)) for mark in batch.marks], self._stacked
        if weights != stacked[0]:
            rows = [self._reader.in_force(mark) for mark in batch.marks]
            watch = tuple({layer for row in rows for _, layer in recalls_in(row)})
            stacked = self._stacked = list(weights), readers_of(rows), watch
        self._reader.require_positions(len(batch.past) + ids.shape[1])
        with probing(Probe(readers=stacked[1], watch=stacked[2])) as probe:
            hidden, past = batch.past.attend_rows(self._reader.lm, ids, batch.lengths)
        marks, rows_hidden = [], list(hidden)  # never written to, as a recall may carry a view of it
        for row, (mark, new, seen) in enumerate(zip(batch.marks, ids, batch.lengths, strict=True)):
            if stacked[2]:
                mark, rows_hidden[row], _ = self._reader.recall(mark, probe, row, new, hidden[row], keep, seen)
            marks.append(replace(mark, pending=torch.cat([mark.pending, new]), run=mark.run + len(new)))
        lengths = tuple(seen + ids.shape[1] for seen in batch.lengths)
        return torch.stack(rows_hidden), replace(batch, marks=tuple(marks), past=past, lengths=lengths)
