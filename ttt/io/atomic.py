"""The one way to write a file or a folder so that it appears whole, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ttt.errors import InputError


@contextmanager
def appearing(target: Path) -> Iterator[Path]:
    """A free path beside `target`, at which to build a file or a folder. It then takes `target`'s place, or goes.

    A kill leaves what was built, as `.ttt-<8 hex digits>.partial`. A caller that writes private text
    must so record the path first, and remove it later. `OSError` is the caller's to explain.
    """
    partial = target.absolute().parent / f".ttt-{secrets.token_hex(4)}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        partial.replace(target)
        sync(partial.parent)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step."""
    try:
        with appearing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror}. Check the path and the disk.") from None


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
