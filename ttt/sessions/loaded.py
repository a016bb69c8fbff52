"""The records in force, held in memory between answers."""

from dataclasses import dataclass, field

from ttt.records.records import Records
from ttt.records.selection import Index
from ttt.sessions.residency import Residency
from ttt.storage import Journal


@dataclass(frozen=True)
class _Held:
    records: dict[str, Records] = field(default_factory=dict)
    index: Index | None = None
    revision: str | None = None  # at which the index was last up to date
    size: int = 0


class LoadedRecords:
    def __init__(self, journal: Journal, residency: Residency) -> None:
        self._journal, self._residency = journal, residency
        self._held = _Held()  # replaced whole, so that `drop` needs no lock

    def get(self, id: str) -> Records:
        return self._held.records.get(id) or Records.from_bytes(self._journal.payload(id))

    def index(self) -> Index | None:
        """Of the records in force. Call it under the journal's lock."""
        held = self._held
        if (revision := self._journal.revision()) != held.revision:
            ids = self._journal.ids("records")
            if held.index is not None and ids == list(held.records):
                held = _Held(held.records, held.index, revision, held.size)
            else:
                # First let go, as a load may fail.
                self._held = held = _Held({id: kept for id in ids if (kept := held.records.get(id))})
                records = {id: held.records.get(id) or self.get(id) for id in ids}
                index = Index(dict(records)) if ids else None
                held = _Held(records, index, revision, index.nbytes() if index else 0)
            self._held = held
        self._residency.use(self, held.size)
        return held.index

    def release(self, erased: list[str]) -> None:
        """Drop these writes. The index is built again when a prompt next needs it."""
        records = self._held.records
        if found := records.keys() & erased:
            for id in found:
                records.pop(id, None)
            self._held = _Held(records)

    def drop(self) -> None:
        self._held = _Held()
