"""The part of a session that needs no model."""

from typing import Any

from ttt.errors import InputError
from ttt.storage import Forgotten, Journal, Snapshot, Tombstone, Write
from ttt.text import normalised

MAX_WRITE_CHARACTERS = 4_000_000


def require_text(text: object, what: str = "text") -> str:
    """The text, normalised as a file's is. Refuses, at once, what cannot be written or asked."""
    if not isinstance(text, str):
        raise InputError(f"The {what} must be a string; got {type(text).__name__}.")
    if len(text) > MAX_WRITE_CHARACTERS:
        raise InputError(
            f"The {what} has {len(text):,} characters, and the limit is {MAX_WRITE_CHARACTERS:,}. Split it into parts."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"The {what} holds bytes that are not valid Unicode. Pass it as UTF-8.") from None
    if not (text := normalised(text.removeprefix("\ufeff"))).strip():
        raise InputError(f"The {what} is empty. Give some words.")
    return text


def require_source(source: object) -> str | None:
    if source is not None and not isinstance(source, str):
        raise InputError(f"`source` must be a string; got {type(source).__name__}. Pass `str(source)`.")
    return source


class SessionHistory:
    """A tree of writes, and the point in it that is in force."""

    def __init__(self, journal: Journal) -> None:
        self.name = journal.name
        self._journal = journal

    @property
    def binding(self) -> dict[str, Any]:
        """The session's model (`model`, `revision`), its fingerprints and its `settings`."""
        return self._journal.binding

    def log(self, all: bool = False) -> list[Write]:
        """The writes in force, oldest first; with `all`, the reverted ones too."""
        return self._journal.log(all)

    def snapshot(self, name: str) -> Snapshot:
        """Name the present point."""
        return self._journal.snapshot(name)

    def snapshots(self) -> list[Snapshot]:
        return self._journal.snapshots()

    def tombstones(self) -> list[Tombstone]:
        """The id of each forgotten write, and when it was forgotten."""
        return self._journal.tombstones()

    def revert(self, point: str) -> str:
        """Move to a snapshot, a write's id or "clean". Returns the point it left; nothing is destroyed."""
        return self._journal.revert(point)

    def forget(self, write: str | Write, *, cascade: bool = False) -> Forgotten:
        """Erase a write everywhere, snapshots included, as if it had never been made.

        Later chained writes are replayed when a model next needs them. If their text was not kept,
        this raises with their ids, unless `cascade` is to erase them too.
        """
        return self._journal.forget(write.id if isinstance(write, Write) else write, cascade=cascade)
