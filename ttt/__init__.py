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
    from ttt.audit.blame import blame
    from ttt.audit.diff import diff
    from ttt.audit.merging import export_adapter, export_merged
    from ttt.audit.replay import verify_replay
    from ttt.audit.report import write_report
    from ttt.modeling.cache import deltas
    from ttt.modeling.loading import load, load_tokenizer
    from ttt.modeling.patching import config_of, is_patched, patch, unpatch
    from ttt.sessions.batching import ask_many, complete_many
    from ttt.sessions.policy import Policy, PolicyError, Proposal
    from ttt.sessions.receipts import Receipt
    from ttt.sessions.session import Answer, Session
    from ttt.sessions.store import Store
    from ttt.storage import StoreError, Write
    from ttt.stream import Stream
    from ttt.tokens import encode

# Imported on first use, so that commands which need no model do not wait for torch.
_LAZY = {
    "Answer": "ttt.sessions.session",
    "Policy": "ttt.sessions.policy",
    "PolicyError": "ttt.sessions.policy",
    "Proposal": "ttt.sessions.policy",
    "Receipt": "ttt.sessions.receipts",
    "Session": "ttt.sessions.session",
    "Store": "ttt.sessions.store",
    "StoreError": "ttt.storage",
    "Stream": "ttt.stream",
    "Write": "ttt.storage",
    "ask_many": "ttt.sessions.batching",
    "blame": "ttt.audit.blame",
    "complete_many": "ttt.sessions.batching",
    "config_of": "ttt.modeling.patching",
    "deltas": "ttt.modeling.cache",
    "diff": "ttt.audit.diff",
    "encode": "ttt.tokens",
    "export_adapter": "ttt.audit.merging",
    "export_merged": "ttt.audit.merging",
    "is_patched": "ttt.modeling.patching",
    "load": "ttt.modeling.loading",
    "load_tokenizer": "ttt.modeling.loading",
    "patch": "ttt.modeling.patching",
    "unpatch": "ttt.modeling.patching",
    "verify_replay": "ttt.audit.replay",
    "write_report": "ttt.audit.report",
}

__all__ = [
    "Answer",
    "ConfigError",
    "InputError",
    "LoadError",
    "NonFiniteWriteError",
    "Policy",
    "PolicyError",
    "Proposal",
    "Receipt",
    "Session",
    "Store",
    "StoreError",
    "Stream",
    "TTTConfig",
    "TTTError",
    "TTTWarning",
    "UnsupportedError",
    "Write",
    "ask_many",
    "blame",
    "complete_many",
    "config_of",
    "deltas",
    "diff",
    "encode",
    "export_adapter",
    "export_merged",
    "is_patched",
    "load",
    "load_tokenizer",
    "patch",
    "unpatch",
    "verify_replay",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ttt' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
