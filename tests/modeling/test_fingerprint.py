"""The cache of weight digests. The stores in tests/fixtures hold digests as they were released."""

from unittest.mock import Mock

import pytest
import torch

import ttt
from tests.helpers import learned, stock
from ttt.modeling import fingerprint as module
from ttt.modeling.fingerprint import fingerprint


@pytest.fixture
def hashes(tmp_path, monkeypatch):
    monkeypatch.setenv("TTT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(module, "_digest", counted := Mock(wraps=module._digest))
    return counted


def test_a_checkpoint_is_hashed_once_until_it_changes(tmp_path, hashes):
    stock().save_pretrained(tmp_path / "model")
    (first,) = {fingerprint(ttt.load(tmp_path / "model"), fast_weights=fast) for fast in (True, False)}
    assert fingerprint(learned(model=ttt.load(tmp_path / "model"))) == first
    assert hashes.call_count == 1
    stock(seed=1).save_pretrained(tmp_path / "model")
    assert fingerprint(ttt.load(tmp_path / "model")) != first


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight[3, 5].add_(0.01),
        lambda weight: weight[:, 1::2].neg_(),
        lambda weight: weight[1:3].copy_(weight[1:3].flip(0)),
        lambda weight: weight[:, 1:3].copy_(weight[:, 1:3].flip(1)),
    ],
    ids=["one entry", "signs", "two rows swapped", "two columns swapped"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_in_memory_is_never_answered_from_the_cache(hashes, edit, dtype):
    clean, edited = stock().to(dtype), stock().to(dtype)
    edit(edited.model.layers[1].mlp.up_proj.weight.data)  # which leaves no trace but the values
    assert fingerprint(clean) != fingerprint(edited)


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, hashes, monkeypatch):
    expected = fingerprint(stock())
    (entry,) = (tmp_path / "cache/fingerprints").iterdir()
    entry.write_bytes(b"\xff")
    assert fingerprint(stock()) == expected
    monkeypatch.setenv("TTT_CACHE", str(entry))
    assert fingerprint(stock()) == expected
