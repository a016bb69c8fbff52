"""Against values computed by the authors' release."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import ttt
from tests.helpers import ROOT, call, token_losses

assert_conforms = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(params=["qwen3-hidden", "qwen3-embed", "llama-hidden", "llama-noproj"])
def folder(request):
    return ROOT / "tests/fixtures/conformance" / request.param


@pytest.fixture
def expected(folder):
    return load_file(folder / "expected.safetensors")


@pytest.fixture(params=["eager", "sdpa"])
def model(request, folder):
    return ttt.load(folder, attn_implementation=request.param)


def expected_deltas(model, expected):
    layers = [int(key.split(".")[1]) for key in expected if key.startswith("final_weight.")]
    return {i: expected[f"final_weight.{i}"] - model.model.layers[i].mlp.down_proj.weight for i in layers}


def test_logits_and_final_weights(model, expected):
    logits, cache = call(model, expected["input_ids"])
    assert_conforms(logits, expected["logits"])
    assert_conforms({i: delta[0] for i, delta in ttt.deltas(cache).items()}, expected_deltas(model, expected))


def test_logits_with_the_write_off(model, expected):
    assert_conforms(call(ttt.unpatch(model), expected["input_ids"])[0], expected["logits_ttt_off"])


def test_loss_and_gradients(model, expected):
    loss = model.train()(expected["input_ids"], labels=expected["input_ids"]).loss
    loss.backward()
    assert_conforms(loss, expected["loss"])
    wanted = {key.removeprefix("grad."): value for key, value in expected.items() if key.startswith("grad.")}
    assert wanted
    assert_conforms({name: model.get_parameter(name).grad for name in wanted}, wanted)


@pytest.mark.parametrize("use_cache", [True, False])
def test_greedy_ids(model, expected, use_cache):
    length = expected["greedy_ids"].shape[1]
    ids = model.generate(expected["input_ids"], max_length=length, do_sample=False, use_cache=use_cache)
    assert ids.tolist() == expected["greedy_ids"].tolist()


def test_stream(model, expected):
    ids, greedy = expected["input_ids"][0], expected["greedy_ids"][0]
    stream = ttt.Stream(model, window=None)
    assert_conforms(stream.read(ids), token_losses(expected["logits"][0], ids))
    assert_conforms(stream.deltas(), expected_deltas(model, expected))
    assert stream.generate(max_new_tokens=len(greedy) - len(ids)).tolist() == greedy[len(ids) :].tolist()
    off = ttt.Stream(model, window=None, write=False).read(ids)
    assert_conforms(off, token_losses(expected["logits_ttt_off"][0], ids))
