"""Where the project keeps what it can measure or download again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$TTT_CACHE`, or else `inplace-ttt` in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "inplace-ttt"
    return Path(os.environ.get("TTT_CACHE") or home).expanduser()
