"""The small pretrained models that selection uses. Each loads once in a process, on first use."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ttt.errors import TTTWarning

DEFAULT_ENCODER = "ibm-granite/granite-embedding-107m-multilingual"
WORDS_ALONE = "none"
_FILES = ["*.json", "*.safetensors", "*.model", "*.txt"]  # no pickle, and no copy for another runtime


@dataclass(frozen=True)
class Encoder:
    name: str  # with its revision
    model: Any

    def passages(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors. Each text is encoded alone, since padding in a batch would change its last bits."""
        return self.model.encode_document(list(texts), batch_size=1, **_AS_UNIT_VECTORS).cpu()

    def query(self, text: str) -> Tensor:
        return self.model.encode_query(text, **_AS_UNIT_VECTORS).cpu()


_AS_UNIT_VECTORS = {"normalize_embeddings": True, "convert_to_tensor": True, "show_progress_bar": False}


def encoder_name(name: str | None) -> str:
    return name or os.environ.get("TTT_ENCODER") or DEFAULT_ENCODER


@cache
def load_encoder(name: str) -> Encoder | None:
    """None, with a warning, if the model is neither on this machine nor can be downloaded."""
    if name == WORDS_ALONE or (folder := _fetch(name)) is None:
        return None
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32, "use_safetensors": True})
    return Encoder(f"{name}@{folder.name}", model)


def _fetch(name: str) -> Path | None:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    for is_offline in (True, False):
        try:
            return Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=is_offline))
        except OSError:
            continue
    warnings.warn(
        f"The sentence encoder {name!r} is not on this machine and cannot be downloaded, so records are selected "
        f"by their words alone. Name a folder that holds it in TTT_ENCODER, or set that to {WORDS_ALONE!r}.",
        TTTWarning,
        stacklevel=2,
    )
    return None
