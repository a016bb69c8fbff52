"""Whole runs in one process: the modes, the logs, and what a run leaves on disk."""

import fcntl
import json
import math
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
import torch

import ttt
from tests.helpers import ROOT, assert_identical, assert_match, byte_tokenizer, randomise, stock, token_losses
from tests.training.helpers import documents, records, save, weights, write_jsonl
from ttt.training import read_recipe, train
from ttt.training.checkpoints import TrainingError
from ttt.training.folder import RunFolder
from ttt.training.monitor import Monitor
from ttt.training.packing import TextRows
from ttt.training.trainer import FastWeightTrainer


def mean_loss(model, batch):
    return torch.cat([token_losses(model(ids[None]).logits[0], ids) for ids in batch.documents()]).mean()


def rows_of(recipe):
    return TextRows(recipe.data, byte_tokenizer(adds_start=True), recipe.seed)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_tiny_model_learns_to_recall_beyond_its_attention(tmp_path):
    settings = [f"output_dir={tmp_path}", "device=cpu", "steps=200", "schedule=constant", "data.held_out_rows=128"]
    metrics = train(read_recipe(ROOT / "configs/tiny-recall.yaml", settings))["metrics"]
    assert metrics["write_on"] >= 0.95
    assert metrics["write_off"] <= 0.10


def test_a_run_equals_a_plain_loop(recipe, tmp_path):
    chosen = recipe("schedule=constant", "warmup=0", "weight_decay=0", "micro_batch_size=2")
    train(chosen)
    model, rows = ttt.load(chosen.model.base), rows_of(chosen)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0)
    for record in records(tmp_path / "run"):
        batch = rows.take(4)
        optimiser.zero_grad()
        (loss := mean_loss(model, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        assert_match([record["loss"], record["grad_norm"]], [loss.item(), norm.item()])
        assert record["after_chunk"] == (batch.positions >= 4).double().mean()
        assert record["tokens_per_second"] > 0
    assert_match(weights(tmp_path / "run/final"), dict(model.named_parameters()))


@pytest.mark.parametrize("settings", [(), ("mode=fast_weights",), ("mode=fast_weights", "lora.rank=2")])
def test_a_checkpoint_gives_the_scores_that_the_run_reported(recipe, stock_base, settings):
    chosen = recipe(f"model.base={stock_base}", "learning_rate=3e-2", *settings)
    result, held_out = train(chosen), rows_of(chosen).held_out
    model, metrics = ttt.load(result["checkpoint"]), result["metrics"]
    assert abs(metrics["write_on"] - metrics["write_off"]) > 1e-3
    assert model.config.use_cache
    assert_match(mean_loss(model, held_out).item(), metrics["write_on"])
    assert_match(mean_loss(ttt.unpatch(model), held_out).item(), metrics["write_off"])

    changed = {name for name, p in model.named_parameters() if not torch.equal(p, stock().get_parameter(name))}
    saved = weights(Path(result["checkpoint"]))
    if settings:
        assert all(".ttt_" in name or ".lora_" in name for name in saved)
        assert len(changed) == (3 * 7 if chosen.lora else 0)
    else:
        assert len(changed) == len(list(model.parameters()))
    assert {path.suffix for path in contents(Path(chosen.output_dir))} == {".json", ".jsonl", ".safetensors", ".jinja"}


def test_without_the_convolution_the_kernel_stays_fixed(recipe, tmp_path):
    train(recipe("mode=fast_weights", "fast_weights.conv=false"))
    kernel = ttt.load(tmp_path / "run/final").model.layers[0].mlp.ttt_conv.weight
    assert_identical(kernel, torch.tensor([0.0, 0, 1, 0, 0]).expand(32, 1, 5))


@pytest.mark.filterwarnings("ignore:The learned rule's convolution")
def test_the_fit_alone_lowers_the_held_out_loss(recipe, tmp_path):
    """Each document repeats a phrase of its own, which the write can carry past the window."""
    texts = [phrase * 8 for phrase in documents(80, 12, 12, "abcdefghijklmnopqrstuvwxyz")]
    base = save(stock(hidden_size=64, intermediate_size=256), tmp_path / "base")
    settings = [f"model.base={base}", f"data.sources={write_jsonl(tmp_path / 'a.jsonl', texts)}", "data.length=97"]
    settings += ["mode=fast_weights", "window=0", "steps=0", "data.held_out_rows=8"]
    settings += ["fast_weights={layers: [1, 2], chunk: 24, target: input_embed, fit_tokens: 2300}"]
    zero, fitted = (train(recipe(*settings, f"fast_weights.init={x}", name=x))["metrics"] for x in ("zero", "fit"))
    assert zero["write_on"] == zero["write_off"] == fitted["write_off"]
    assert fitted["write_on"] < fitted["write_off"] - 0.1


def test_a_fit_that_is_worse_than_no_write_warns(recipe, stock_base, monkeypatch):
    monkeypatch.setattr("ttt.training.running.fit_fast_weights", lambda lm, *_: randomise(lm))
    settings = "fast_weights={init: fit, fit_tokens: 100, lr: 100}", "steps=0", f"model.base={stock_base}"
    with pytest.warns(ttt.TTTWarning, match="fit is worse than no write"):
        metrics = train(recipe(*settings))["metrics"]
    assert metrics["write_on"] > metrics["write_off"]


def test_the_rate_reaches_its_floor_after_the_decay_ratio(recipe, tmp_path):
    train(recipe("steps=8", "batch_size=1", "warmup=0", "decay_ratio=0.5", "min_learning_rate=2e-4", "save_every=0"))
    expected = [2e-4 + 1.8e-3 * (1 + math.cos(math.pi * min(step / 4, 1))) / 2 for step in range(8)]
    assert [record["learning_rate"] for record in records(tmp_path / "run")] == pytest.approx(expected)


@pytest.mark.parametrize(("passes", "saved"), [(1, None), (2, 1), (5, 2), (6, 3)])
def test_sigterm_saves_the_last_complete_step_and_resuming_loses_nothing(recipe, tmp_path, monkeypatch, passes, saved):
    """A step has two passes, so the signal comes at a step's end or in its middle."""
    calls, compute_loss, handler = count(1), FastWeightTrainer.compute_loss, signal.getsignal(signal.SIGTERM)

    def signalled(*args, **kwargs):
        if next(calls) == passes:
            signal.raise_signal(signal.SIGTERM)
        return compute_loss(*args, **kwargs)

    monkeypatch.setattr(FastWeightTrainer, "compute_loss", signalled)
    settings = "micro_batch_size=2", "resume=true"
    result = train(recipe(*settings))
    assert (result["stopped"], result["steps"]) == (True, saved or 0)
    assert result["checkpoint"] == (saved and str(tmp_path / f"run/step-{saved:06d}"))
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed, unbroken = (train(recipe(*settings, name=name)) for name in ("run", "unbroken"))
    assert not resumed["stopped"]
    assert_identical(weights(Path(resumed["checkpoint"])), weights(Path(unbroken["checkpoint"])))


def test_a_run_of_the_first_release_resumes(recipe, tmp_path):
    shutil.rmtree(train(recipe())["checkpoint"])
    run = json.loads((tmp_path / "run/run.json").read_text())
    del run["recipe"]["decay_ratio"], run["recipe"]["data"]["sources"][0]["encoding"]
    (tmp_path / "run/run.json").write_text(json.dumps(run))
    with pytest.raises(ttt.ConfigError, match=r"`decay_ratio` is 1\.0, not 0\.9"):
        train(recipe("resume=true", "decay_ratio=0.9"))
    assert train(recipe("resume=true"))["steps"] == 4


@pytest.mark.parametrize(("after_step", "message"), [(3, "loss of step 4 is not finite"), (4, "After step 4, lm_head")])
def test_what_is_not_finite_stops_the_run_and_is_never_saved(
    recipe, stock_base, tmp_path, monkeypatch, after_step, message
):
    def spoil(self, args, state, control, model, **_):
        if state.global_step == after_step:
            model.lm_head.weight.data[0, 0] = torch.nan

    monkeypatch.setattr(Monitor, "on_step_end", spoil)
    with pytest.raises(TrainingError, match=f"{message}.*last good checkpoint is .*step-000002"):
        train(recipe(f"model.base={stock_base}", "steps=8", "keep=1"))
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == ["step-000002"]
    assert all(p.isfinite().all() for p in ttt.load(tmp_path / "run/step-000002").parameters())


def test_a_write_that_overflows_stops_the_run(recipe):
    with pytest.raises(TrainingError, match=r"step 1 is not finite.*No checkpoint.*`fast_weights.lr`"):
        train(recipe("fast_weights.lr=1e38"))


def test_a_full_disk_keeps_the_last_checkpoint(recipe, tmp_path, monkeypatch):
    def fail(folder, step, publish=RunFolder.publish):
        if step > 2:
            raise OSError(28, "No space left on device")
        publish(folder, step)

    monkeypatch.setattr(RunFolder, "publish", fail)
    with pytest.raises(TrainingError, match=r"No space left.*step-000002"):
        train(recipe("keep=1"))
    monkeypatch.undo()
    assert train(recipe("keep=1", "resume=true"))["steps"] == 4


def test_a_folder_that_holds_anything_else_is_never_changed(recipe, tmp_path):
    result = train(recipe())
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for chosen, message in [
        (recipe(), "already holds a run. Go on with it by --resume"),
        (recipe("resume=true", "seed=1"), "another run: its `seed` is 0, not 1"),
        (recipe("resume=true", "fast_weights.chunk=8"), "`fast_weights.chunk` is 4, not 8"),
        (recipe("resume=true", name="other"), "other files, such as 'notes.txt'"),
        (recipe(name="other/notes.txt"), "Not a directory"),
    ]:
        with pytest.raises(ttt.ConfigError, match=message):
            train(chosen)
    assert train(recipe("resume=true", "log_every=3")) == result
    assert contents(tmp_path) == before


def test_a_run_that_ended_before_its_first_record_leaves_the_folder_free(recipe, tmp_path):
    with pytest.raises(TrainingError):
        train(recipe("fast_weights.lr=1e38"))
    assert train(recipe("steps=1"))["steps"] == 1
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["fast_weights"]["lr"] is None


def test_a_base_in_a_pickle_is_never_opened(recipe, tmp_path):
    base = save(stock(), tmp_path / "base")
    (base / "model.safetensors").unlink()
    torch.save(stock().state_dict(), base / "pytorch_model.bin")
    with pytest.raises(ttt.LoadError, match="safetensors"):
        train(recipe(f"model.base={base}"))


def test_a_folder_in_use_is_refused_before_the_fit(recipe, stock_base, tmp_path, monkeypatch):
    monkeypatch.setattr("ttt.training.running.fit_fast_weights", lambda *_: pytest.fail("the fit ran"))
    (tmp_path / "run").mkdir()
    descriptor = os.open(tmp_path / "run", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(ttt.ConfigError, match="Another run is writing"):
        train(recipe(f"model.base={stock_base}", "fast_weights={init: fit, fit_tokens: 100}"))
    os.close(descriptor)


def test_resuming_refuses_changed_data_and_a_damaged_checkpoint(recipe, tmp_path):
    chosen = recipe(f"data.sources={write_jsonl(tmp_path / 'a.jsonl', documents())}", "resume=true")
    train(chosen)
    shutil.rmtree(tmp_path / "run/final")
    (tmp_path / "run/step-000002/resume/optimizer-0.safetensors").write_bytes(b"cut")
    with pytest.raises(ttt.LoadError, match=r"Cannot resume from .*step-000002"):
        train(chosen)
    write_jsonl(tmp_path / "a.jsonl", documents(59))
    with pytest.raises(ttt.ConfigError, match="data has changed"):
        train(chosen)


def test_resuming_refuses_a_frozen_base_that_changed(recipe, tmp_path):
    chosen = recipe(f"model.base={save(stock(), tmp_path / 'base')}", "mode=fast_weights", "resume=true")
    shutil.rmtree(train(chosen)["checkpoint"])
    save(stock(seed=1), tmp_path / "base")
    with pytest.raises(ttt.ConfigError, match="base has changed"):
        train(chosen)


def test_wandb_offline_gets_every_figure(recipe, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    metrics = train(recipe("wandb=project"))["metrics"]
    wandb.teardown()
    (stored,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    stored, last = stored.read_bytes(), records(tmp_path / "run")[-1]
    for name in ("tokens_per_second", "delta_ratio/0", "delta_ratio/2", "held_out/write_on", "held_out/write_off"):
        assert name.encode() in stored
    for value in (last["loss"], last["delta_ratio"]["2"], metrics["write_on"], metrics["write_off"]):
        assert json.dumps(value).encode() in stored
