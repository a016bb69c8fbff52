"""Sessions on disk. Nothing here knows of models: tensors come and go as safetensors bytes.

`docs/store-format.md` describes the files.
"""

from ttt.storage.archive import Archive
from ttt.storage.errors import (
    ArchiveError,
    BindingError,
    DamagedError,
    DependentsError,
    DiskFullError,
    ExistsError,
    NotFoundError,
    StaleError,
    StoreError,
    VersionError,
)
from ttt.storage.folder import Folder
from ttt.storage.journal import Journal
from ttt.storage.names import check_name
from ttt.storage.points import Point, parse_time
from ttt.storage.root import FORMAT_VERSION
from ttt.storage.tree import CLEAN, NOW
from ttt.storage.values import Compacted, Forgotten, Kind, Problem, Refusal, Report, Revert, Snapshot, Tombstone, Write

__all__ = [
    "CLEAN",
    "FORMAT_VERSION",
    "NOW",
    "Archive",
    "ArchiveError",
    "BindingError",
    "Compacted",
    "DamagedError",
    "DependentsError",
    "DiskFullError",
    "ExistsError",
    "Folder",
    "Forgotten",
    "Journal",
    "Kind",
    "NotFoundError",
    "Point",
    "Problem",
    "Refusal",
    "Report",
    "Revert",
    "Snapshot",
    "StaleError",
    "StoreError",
    "Tombstone",
    "VersionError",
    "Write",
    "check_name",
    "parse_time",
]
