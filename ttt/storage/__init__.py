"""Sessions on disk. Nothing here knows of models: tensors come and go as safetensors bytes.

`docs/store-format.md` describes the files.
"""

from ttt.storage.errors import (
    BindingError,
    DamagedError,
    DependentsError,
    DiskFullError,
    NotFoundError,
    StaleError,
    StoreError,
    VersionError,
)
from ttt.storage.folder import Folder
from ttt.storage.journal import Journal
from ttt.storage.names import check_name
from ttt.storage.root import FORMAT_VERSION
from ttt.storage.values import Forgotten, Kind, Problem, Report, Snapshot, Tombstone, Write

__all__ = [
    "FORMAT_VERSION",
    "BindingError",
    "DamagedError",
    "DependentsError",
    "DiskFullError",
    "Folder",
    "Forgotten",
    "Journal",
    "Kind",
    "NotFoundError",
    "Problem",
    "Report",
    "Snapshot",
    "StaleError",
    "StoreError",
    "Tombstone",
    "VersionError",
    "Write",
    "check_name",
]
