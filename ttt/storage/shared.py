"""Files that belong to a model and not to a session. Each carries its digest in its name."""

from pathlib import Path

from ttt.storage import files
from ttt.storage.names import file_name
from ttt.storage.root import SHARED, Root

SUFFIX = ".safetensors"


def find(root: Root, key: str) -> Path | None:
    prefix, folder = f"{file_name(key)}.", root.path / SHARED
    names = (name for name in files.names_in(folder) if name.startswith(prefix) and name.endswith(SUFFIX))
    return next((folder / name for name in names), None)


def digest_of(path: Path) -> str:
    return path.name.removesuffix(SUFFIX).rpartition(".")[2]


def read(path: Path) -> bytes:
    return files.read_checked(path, digest_of(path), "Restore it from a backup: the model's sessions depend on it.")


def add(root: Root, key: str, data: bytes) -> None:
    """Store `data`, unless the key has a file already."""
    target = root.path / SHARED / f"{file_name(key)}.{files.digest(data)}{SUFFIX}"
    root.publish(target, lambda scratch: files.write(scratch, data), unless=lambda: find(root, key))
