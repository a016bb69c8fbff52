"""Files that belong to a model and not to a session. Each carries its digest in its name."""

from pathlib import Path

from ttt.storage import files
from ttt.storage.errors import DamagedError
from ttt.storage.names import file_name
from ttt.storage.root import SHARED, Root
from ttt.storage.tree import History
from ttt.storage.values import Json

SUFFIX = ".safetensors"
_REMEDY = "Restore it from a backup: the model's sessions depend on it."


def keys_of(binding: Json) -> tuple[str, str]:
    """The keys of a session's prior and of its lexicon."""
    return binding["prior"], f"lexicon of {binding['prior']}"


def needed_by(history: History) -> tuple[str, ...]:
    """The keys of the files without which the session's writes cannot be used."""
    kinds = {node.kind for node in history.living() if node.status == "written"}
    if not kinds or "prior" not in history.binding:
        return ()
    keys = keys_of(history.binding)
    return keys if "records" in kinds else keys[:1] if history.binding["settings"]["rule"] == "ridge" else ()


def require_present(root: Root, history: History) -> None:
    for key in needed_by(history):
        if find(root, key) is None:
            raise DamagedError(root.path / SHARED / f"{file_name(key)}.*{SUFFIX}", "the file is missing", _REMEDY)


def find(root: Root, key: str) -> Path | None:
    prefix, folder = f"{file_name(key)}.", root.path / SHARED
    names = (name for name in files.names_in(folder) if name.startswith(prefix) and name.endswith(SUFFIX))
    return next((folder / name for name in names), None)


def digest_of(path: Path) -> str:
    return path.name.removesuffix(SUFFIX).rpartition(".")[2]


def read(path: Path) -> bytes:
    return files.read_checked(path, digest_of(path), _REMEDY)


def add(root: Root, key: str, data: bytes) -> None:
    """Store `data`, unless the key has a file already."""
    target = root.path / SHARED / f"{file_name(key)}.{files.digest(data)}{SUFFIX}"
    root.publish(target, lambda scratch: files.write(scratch, data), unless=lambda: find(root, key))
