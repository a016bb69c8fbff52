"""Train a rule's modules: `train(read_recipe("configs/tiny-recall.yaml"))`, or `dry_run` to check a recipe first."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ttt.training.parsing import read_recipe
from ttt.training.recipe import Recipe

if TYPE_CHECKING:
    from ttt.training.planning import dry_run
    from ttt.training.running import train

# Imported on first use, so that a bad recipe is refused without waiting for torch.
_LAZY = {"dry_run": "ttt.training.planning", "train": "ttt.training.running"}

__all__ = ["Recipe", "dry_run", "read_recipe", "train"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ttt.training' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
