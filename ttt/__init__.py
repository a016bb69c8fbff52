"""Memory in a language model's own weights: In-Place Test-Time Training for Qwen3 and LLaMA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ttt.config import TTTConfig
from ttt.errors import (
    ConfigError,
    InputError,
    LoadError,
    NonFiniteWriteError,
    TTTError,
    TTTWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from ttt.memory.session import Answer, Session
    from ttt.memory.store import Store
    from ttt.modeling.cache import deltas
    from ttt.modeling.loading import load, load_tokenizer
    from ttt.modeling.patching import config_of, is_patched, patch, unpatch
    from ttt.storage import StoreError, Write
    from ttt.stream import Stream
    from ttt.tokens import encode

# Imported on first use, so that commands which need no model do not wait for torch.
_LAZY = {
    "Answer": "ttt.memory.session",
    "Session": "ttt.memory.session",
    "Store": "ttt.memory.store",
    "StoreError": "ttt.storage",
    "Write": "ttt.storage",
    "Stream": "ttt.stream",
    "config_of": "ttt.modeling.patching",
    "deltas": "ttt.modeling.cache",
    "encode": "ttt.tokens",
    "is_patched": "ttt.modeling.patching",
    "load": "ttt.modeling.loading",
    "load_tokenizer": "ttt.modeling.loading",
    "patch": "ttt.modeling.patching",
    "unpatch": "ttt.modeling.patching",
}

__all__ = [
    "Answer",
    "ConfigError",
    "InputError",
    "LoadError",
    "NonFiniteWriteError",
    "Session",
    "Store",
    "StoreError",
    "Stream",
    "TTTConfig",
    "TTTError",
    "TTTWarning",
    "UnsupportedError",
    "Write",
    "config_of",
    "deltas",
    "encode",
    "is_patched",
    "load",
    "load_tokenizer",
    "patch",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ttt' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
