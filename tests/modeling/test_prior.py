import pytest
import torch

import ttt
from tests.helpers import assert_identical, ridge, stock, tokens
from ttt.modeling import prior


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TTT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_is_measured_once_for_each_model_and_reading_leaves_no_trace(cache, monkeypatch):
    first = ttt.Stream(ridge()).read(tokens(20))
    (file,) = cache.glob("prior-*")
    saved = file.read_bytes()
    ttt.Stream(ridge(model=stock(seed=1)))
    assert len(list(cache.glob("prior-*"))) == 2
    monkeypatch.setattr(prior, "measure", None)
    ttt.Stream(ridge()).read(tokens(20, seed=1))
    assert_identical(ttt.Stream(ridge()).read(tokens(20)), first)
    assert file.read_bytes() == saved


def test_a_damaged_file_is_measured_again_without_touching_the_global_seed(cache):
    ttt.Stream(ridge())
    (file,) = cache.glob("prior-*")
    saved, model = file.read_bytes(), ridge()
    file.write_bytes(saved[:100])
    seed = torch.get_rng_state()
    ttt.Stream(model)
    assert file.read_bytes() == saved
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_cache_that_cannot_be_written_only_warns(cache):
    cache.write_text("a file in the folder's place")
    with pytest.warns(ttt.TTTWarning, match="TTT_CACHE"):
        assert ttt.Stream(ridge()).read(tokens(20)).isfinite().all()
