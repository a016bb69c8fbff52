"""Run with `pytest -m gpu`. Skipped without a CUDA device."""

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

import ttt
from tests.helpers import assert_identical, byte_tokenizer, call, learned, ridge, stock, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("patched", [learned, ridge])
def test_a_stream_matches_the_cpu(family, patched):
    cpu, gpu = (ttt.Stream(patched(family).to(device), window=6) for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.read(tokens(40)), cpu.read(tokens(40)), atol=1e-2, rtol=1e-2)
    assert all(delta.is_cuda and delta.any() for delta in gpu.deltas().values())


def test_padded_beams_match_the_cpu(family):
    ids = tokens(2, 11)
    ids[0, :3] = 0
    cpu, gpu = (
        learned(family).to(at).generate(ids.to(at), attention_mask=(ids != 0).to(at), num_beams=2, max_new_tokens=9)
        for at in ("cpu", "cuda")
    )
    assert gpu.tolist() == cpu.tolist()


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs flash-attn")
def test_flash_attention_matches_sdpa(family):
    model, ids = learned(model=stock(family).to("cuda", torch.bfloat16)), tokens(2, 14).cuda()
    expected = call(model, ids)[0]
    model.set_attn_implementation("flash_attention_2")
    torch.testing.assert_close(call(model, ids)[0], expected, atol=0.2, rtol=0.05)


def test_a_session_forgets_exactly(tmp_path, monkeypatch, request):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model, tokenizer = ridge(model=stock().cuda(), chunk=16), byte_tokenizer()
    session, never = (ttt.Store(tmp_path).session(name, model, tokenizer) for name in "ab")
    write = session.read("A secret that is longer than a chunk.")
    for each in (session, never):
        each.read("Another text that is longer than a chunk.")
        each.remember("The code of Mira is 1234.")
    session.forget(write.id)
    assert len(session.complete("The code of Mira is").write_ids) == 2
    assert_identical(session.deltas("The code of Mira is"), never.deltas("The code of Mira is"))
