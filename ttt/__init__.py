"""Memory in a language model's own weights: In-Place Test-Time Training for Qwen3 and LLaMA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ttt.config import TTTConfig
from ttt.errors import (
    ConfigError,
    InputError,
    LoadError,
    NonFiniteWriteError,
    RuleError,
    TTTError,
    TTTWarning,
    UnsupportedError,
)
from ttt.rules import Chunk, Rule, register_rule

if TYPE_CHECKING:
    from ttt.audit.blame import blame
    from ttt.audit.diff import diff
    from ttt.audit.documents import export_document
    from ttt.audit.merging import export_adapter, export_merged
    from ttt.audit.replay import verify_replay
    from ttt.audit.report import write_report
    from ttt.modeling.cache import deltas
    from ttt.modeling.loading import load, load_tokenizer
    from ttt.modeling.patching import config_of, is_patched, patch, unpatch
    from ttt.rules.checking import check_rule
    from ttt.sessions.batching import ask_many, complete_many
    from ttt.sessions.policy import Policy, PolicyError, Proposal
    from ttt.sessions.receipts import Receipt
    from ttt.sessions.session import Answer, Session
    from ttt.sessions.store import Store
    from ttt.storage import StoreError, Write
    from ttt.stream import Stream
    from ttt.tokens import encode
    from ttt.tracing import Trace, learning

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
    "Trace": "ttt.tracing",
    "Write": "ttt.storage",
    "ask_many": "ttt.sessions.batching",
    "blame": "ttt.audit.blame",
    "check_rule": "ttt.rules.checking",
    "complete_many": "ttt.sessions.batching",
    "config_of": "ttt.modeling.patching",
    "deltas": "ttt.modeling.cache",
    "diff": "ttt.audit.diff",
    "encode": "ttt.tokens",
    "export_adapter": "ttt.audit.merging",
    "export_document": "ttt.audit.documents",
    "export_merged": "ttt.audit.merging",
    "is_patched": "ttt.modeling.patching",
    "learning": "ttt.tracing",
    "load": "ttt.modeling.loading",
    "load_tokenizer": "ttt.modeling.loading",
    "patch": "ttt.modeling.patching",
    "unpatch": "ttt.modeling.patching",
    "verify_replay": "ttt.audit.replay",
    "write_report": "ttt.audit.report",
}

__all__ = [
    "Answer",
    "Chunk",
    "ConfigError",
    "InputError",
    "LoadError",
    "NonFiniteWriteError",
    "Policy",
    "PolicyError",
    "Proposal",
    "Receipt",
    "Rule",
    "RuleError",
    "Session",
    "Store",
    "StoreError",
    "Stream",
    "TTTConfig",
    "TTTError",
    "TTTWarning",
    "Trace",
    "UnsupportedError",
    "Write",
    "ask_many",
    "blame",
    "check_rule",
    "complete_many",
    "config_of",
    "deltas",
    "diff",
    "encode",
    "export_adapter",
    "export_document",
    "export_merged",
    "is_patched",
    "learning",
    "load",
    "load_tokenizer",
    "patch",
    "register_rule",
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
