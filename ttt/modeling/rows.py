"""A trained rule over a batch: each row has its own Δ, padding, chunk edges and documents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from ttt.modeling.forms import Plain
from ttt.modeling.layout import Layout
from ttt.rules import State
from ttt.rules.arithmetic import read, widen


@dataclass(frozen=True)
class Rows:
    """One layer's state between calls. Nothing in it is ever changed in place.

    The unfinished chunks lie in the last n columns of the batch. Their keys and targets are kept as
    the pieces in which they came, so that a decoding step copies nothing.
    """

    delta: Tensor | None  # [B, d, f]; None until some row writes
    keys: tuple[Tensor, ...]  # joined: [B, n, f]
    targets: tuple[Tensor, ...]  # joined: [B, n, ·], as the form made them
    flags: tuple[Tensor, ...]  # joined: `waiting`. A decoding step's piece may still be on the device
    removable: int  # how many of the last columns came after every write
    most: int = 0  # no row has more tokens waiting
    written: tuple[tuple[int, State], ...] = ()  # with `delta`: each row's tokens written, and its state beside Δ

    @cached_property
    def waiting(self) -> Tensor:
        """[B, n] on the CPU: real tokens that are not yet written. Reading it may wait for the device."""
        runs = groupby(self.flags, lambda piece: piece.device)
        return _joined([_joined(list(pieces), 1).cpu() for _, pieces in runs], 1)

    @classmethod
    def empty(cls, rows: int) -> "Rows":
        return cls(None, (), (), (torch.zeros(rows, 0, dtype=torch.bool, device="cpu"),), 0)

    def select(self, rows: Tensor) -> "Rows":
        """The state of the given rows, in their order."""

        def pick(tensor: Tensor) -> Tensor:
            return tensor[rows.to(tensor.device)]

        return replace(
            self,
            delta=None if self.delta is None else pick(self.delta),
            keys=(pick(torch.cat(self.keys, 1)),) if self.keys else (),
            targets=(pick(torch.cat(self.targets, 1)),) if self.targets else (),
            flags=(pick(self.waiting),),
            written=tuple(self.written[row] for row in rows.tolist()) if self.written else (),
        )

    def without_last(self, count: int) -> "Rows":
        """The state before the last `count` columns, for 0 < count <= `removable`."""
        return replace(
            self,
            keys=(torch.cat(self.keys, 1)[:, :-count],),
            targets=(torch.cat(self.targets, 1)[:, :-count],),
            flags=(self.waiting[:, :-count],),
            removable=self.removable - count,
        )


def advance(
    state: Rows,
    keys: Tensor,
    targets: Tensor,
    layout: Layout,
    form: Plain,
) -> tuple[Tensor | None, Rows]:
    """Read keys [B, T, f] and write the chunks they complete. Return the reads [B, T, d] and the new state.

    The reads are None where they are all zero.
    """
    size, length = form.size, keys.shape[1]
    pieces = (*state.keys, keys), (*state.targets, targets), (*state.flags, layout.real)
    joined = Rows(state.delta, *pieces, state.removable + length, state.most + length, state.written)
    if joined.most >= size:  # only now is the padding looked at, so a decoding step seldom waits for the device
        joined = replace(joined, flags=(joined.waiting,), most=int(joined.waiting.sum(1).max()))
    if layout.starts is not None or joined.most >= size:
        return _read_and_write(joined, length, layout, form)
    reads = None if state.delta is None else read(keys, state.delta)
    if torch.is_grad_enabled():
        # DDP wants every parameter in the graph, and ZeRO-3 wants every rank to call each module once.
        nothing = form.nothing(targets)
        reads = nothing if reads is None else reads + nothing
    return reads, joined


def _read_and_write(state: Rows, length: int, layout: Layout, form: Plain) -> tuple[Tensor, Rows]:
    size = form.size
    keys, targets = _joined(state.keys, 1), _joined(state.targets, 1)
    old = keys.shape[1] - length
    documents = [_documents(state.waiting, layout.starts, row) for row in range(len(keys))]

    # One call for all chunks, as ZeRO-3 gathers a module's weights at each call.
    chunks = [
        _take(row_targets, columns[: len(columns) // size * size]).unflatten(0, (len(columns) // size, size))
        for row_targets, row in zip(targets, documents, strict=True)
        for columns in row
    ]
    counts = [len(piece) for piece in chunks]
    all_values = form.values(_joined(chunks) if any(counts) else targets.new_zeros(1, *chunks[0].shape[1:]))
    values = iter(all_values[: sum(counts)].split(counts))

    reads, deltas, written, waiting = [], [], [], torch.zeros_like(state.waiting)
    for index, (row_keys, row) in enumerate(zip(keys, documents, strict=True)):
        pieces = []
        for number, columns in enumerate(row):
            position, rest = state.written[index] if state.written and number == 0 else (0, {})
            start = rest | {"delta": state.delta[index]} if position and state.delta is not None else None
            piece, end = form.run(_take(row_keys, columns), next(values), start, position, int((columns < old).sum()))
            pieces.append(piece)
        row_reads = _joined(pieces)
        if len(row_reads) < length:  # padding reads nothing
            where = state.waiting[index, old:].nonzero()[:, 0].to(keys.device)
            row_reads = row_reads.new_zeros(length, row_reads.shape[1]).index_copy(0, where, row_reads)
        reads.append(row_reads)
        rest, whole = dict(end or {}), len(columns) // size * size
        deltas.append(rest.pop("delta") if end else widen(keys.new_zeros(row_reads.shape[1], keys.shape[2])))
        written.append((position + whole, rest))
        waiting[index, columns[whole:]] = True

    first = _first(waiting.any(0))
    removable = _first((state.waiting & ~waiting).any(0).flip(0))
    kept = Rows(
        _joined([delta[None] for delta in deltas]),
        (keys[:, first:].clone(),),  # a view would keep the whole prompt's activations alive
        (targets[:, first:].clone(),),
        (waiting[:, first:],),
        min(removable, waiting.shape[1] - first),
        int(waiting.sum(1).max()),
        tuple(written),
    )
    all_reads = _joined([row[None] for row in reads])
    return all_reads if any(counts) else all_reads + all_values[:0].sum(), kept  # the empty sum: see `advance`


def _documents(waiting: Tensor, starts: Tensor | None, row: int) -> tuple[Tensor, ...]:
    """The columns of each document in a row. Packed rows have no earlier columns: they use no cache."""
    columns = waiting[row].nonzero()[:, 0]
    return (columns,) if starts is None else columns.tensor_split(starts[row, columns].nonzero()[:, 0])


def _joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces), dim)


def _take(tensor: Tensor, columns: Tensor) -> Tensor:
    """`tensor[columns]`, with no copy where the columns are adjacent."""
    if len(columns) and columns[-1] - columns[0] == len(columns) - 1:
        return tensor.narrow(0, int(columns[0]), len(columns))
    return tensor[columns.to(tensor.device)]


def _first(flags: Tensor) -> int:
    """The index of the first true flag, or the number of flags if none is."""
    return int(flags.nonzero()[0]) if flags.any() else len(flags)
