"""A long job's folder: its settings, and each result as soon as it is made, so that a stopped job resumes.

Each process appends to a file of its own, and all read all of them. So a job may resume with another
number of processes, and shards need nothing but a shared folder.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ttt.errors import ConfigError, InputError
from ttt.io.atomic import write_text

FORMAT = 1
Row = dict[str, Any]
_OLD_FILLER = "ad10122978faa1d1a1a5fb5dd29192a3190a770fe2e1b5c7508e21aac2fbe42c"  # its digest, as job.json has it


def digest_of(data: object) -> str:
    """A setting that stands for a task's data."""
    return hashlib.sha256(ascii(data).encode()).hexdigest()


class Ledger:
    """Rows are named by their `key` columns, their arm and its version. With no folder, nothing is saved."""

    def __init__(self, folder: Path | None, key: tuple[str, ...], rank: int = 0) -> None:
        self.folder, self._key, self._rank = folder, (*key, "arm", "version"), rank
        self.rows: dict[tuple, Row] = {}
        self._file: int | None = None

    def require(self, settings: Mapping[str, Any]) -> None:
        """Refuse settings that differ from those of the saved rows, and save the others."""
        if self.folder is None:
            return
        path, given = self.folder / "job.json", json.loads(json.dumps({"format": FORMAT, **settings}))
        with _writing(self.folder), (self.folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            saved = self._saved_settings(path)
            changed = [f"{k} ({v!r}, not {saved[k]!r})" for k, v in given.items() if saved.get(k, v) != v]
            if changed and any(file.stat().st_size for file in self._files()):
                if saved.get("essays") == _OLD_FILLER != given.get("essays", _OLD_FILLER):
                    raise ConfigError(
                        f"The job in {str(self.folder)!r} was begun with the filler that an earlier release bundled "
                        "for the essays. Today's is another text, and the two must not be mixed. Use another --out."
                    )
                raise ConfigError(
                    f"{str(self.folder)!r} holds a job with other settings: {'; '.join(changed)}. "
                    "Use those settings to resume it, or another --out."
                )
            write_text(path, json.dumps(given if changed else saved | given, indent=2) + "\n")

    @contextmanager
    def opened(self) -> Iterator["Ledger"]:
        """Read the saved rows, and take this process's file."""
        if self.folder is None:
            yield self
            return
        self._require_ours(self.folder)
        with _writing(self.folder):
            (self.folder / "predictions").mkdir(parents=True, exist_ok=True)
            file = (self.folder / "predictions" / f"rank-{self._rank}.jsonl").open("ab+")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"A job is running in {str(self.folder)!r}. Wait, or use another --out.") from None
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)  # a line that a kill cut short
            self._file = file.fileno()
            self.reload()
            yield self

    def reload(self) -> None:
        """Take in what the other processes have saved."""
        for path in self._files():
            for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
                try:
                    row = {"version": 1} | json.loads(line)
                    self.rows.setdefault(self._key_of(row), row)
                except (ValueError, KeyError, TypeError, RecursionError):
                    raise InputError(f"Line {number} of {str(path)!r} is damaged. Remove it, and run again.") from None

    def find(self, named: Row) -> Row | None:
        return self.rows.get(self._key_of(named))

    def add(self, row: Row) -> None:
        if self.folder is not None and self._file is not None:
            with _writing(self.folder):
                data = json.dumps(row).encode() + b"\n"
                while data:
                    data = data[os.write(self._file, data) :]
                os.fsync(self._file)
        self.rows[self._key_of(row)] = row

    def _key_of(self, row: Row) -> tuple:
        return tuple(row[column] for column in self._key)

    def _files(self) -> list[Path]:
        return [] if self.folder is None else sorted((self.folder / "predictions").glob("rank-*.jsonl"))

    def _saved_settings(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError, RecursionError):
            if any(file.stat().st_size for file in self._files()):
                raise InputError(f"{str(path)!r} is missing or damaged. Restore it, or use another --out.") from None
            return {}

    @staticmethod
    def _require_ours(folder: Path) -> None:
        taken = [path.name for path in folder.glob("results.*")]
        if taken and not (folder / "job.json").exists():
            raise ConfigError(f"{str(folder)!r} holds {taken[0]}, which no job of ours wrote. Use another --out.")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {str(folder)!r}: {error.strerror}. What is saved is kept. Make room, or change --out."
        ) from None
