"""A training run from start to end."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ttt.config import TTTConfig
from ttt.training import engines, models, planning
from ttt.training.checkpoints import Checkpoints, Progress
from ttt.training.engines import Setup
from ttt.training.fitting import fit_fast_weights
from ttt.training.folder import FINAL, RunFolder
from ttt.training.logs import Logs
from ttt.training.monitor import Monitor
from ttt.training.objective import Objective
from ttt.training.preemption import Preemption
from ttt.training.recipe import Recipe, require
from ttt.training.rows import Rows
from ttt.training.trainer import FastWeightTrainer, Feed

logger = logging.getLogger(__name__)


def train(recipe: Recipe) -> dict[str, Any]:
    """Run a recipe, in every process that a launcher started. Return the last checkpoint and its held-out scores.

    After SIGTERM it saves the last complete step and returns early, with "stopped" true.
    """
    planning.load_plugins(recipe)
    recipe = recipe.shared_among(engines.launched_ranks())
    setup = Setup.of(recipe, engines.launched_ranks())
    engines.require_runnable(recipe, setup)
    recipe.accumulation(setup.ranks)
    folder = RunFolder(recipe)
    resumed = folder.latest()
    progress = Progress.read(resumed) if resumed else Progress()
    if resumed is not None and resumed.name == FINAL:
        return _result(folder, progress)

    model_config = models.base_config(recipe.model) if recipe.model.base else models.architecture_config(recipe.model)
    config = planning.check_model(recipe, model_config)
    has_fast_weights = models.trained_settings(model_config) is not None
    tokenizer = models.tokenizer_for(recipe.model)
    if recipe.mode == "scratch":
        model_config.update({"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id})
    rows = planning.open_rows(recipe, model_config, tokenizer)
    data = planning.survey(recipe, rows, config)
    if resumed is not None:
        progress.require_same_sharding(setup)
        require(
            progress.data_digest == data["digest"],
            f"The data has changed since {str(resumed)!r} was saved. Restore it, or start a new run from there.",
        )
        rows.restore(progress.data)
        logger.info(f"Resuming from {resumed}.")
    progress.data_digest, progress.setup = data["digest"], asdict(setup)

    arguments = engines.training_arguments(recipe, setup)
    set_seed(recipe.seed)
    lm, checkpoints = _model(folder, setup, model_config, config, tokenizer, resumed)

    arguments.distributed_state.wait_for_everyone()  # all have looked at the folder before it changes
    with ExitStack() as stack:
        stack.enter_context((preemption := Preemption()).watched())
        logs = Logs(folder) if arguments.process_index == 0 else None
        if logs is not None:
            stack.enter_context(folder.claimed())
            require(folder.latest() == resumed, f"Another run has saved to {recipe.output_dir!r}. Start again.")
            stack.enter_context(logs.opened(progress.step))
        if recipe.fast_weights and recipe.fast_weights.init == "fit" and resumed is None:
            if has_fast_weights:
                logger.info("The base has trained fast weights. They are kept, and the fit is skipped.")
            else:
                progress.fit = _fit(lm.to(arguments.device), recipe, rows, recipe.fast_weights.fit_tokens)
        _announce(recipe, setup, lm, data)
        objective = Objective(lm, recipe.window, engines.context_group(recipe.context_parallel))
        feed = Feed(rows, recipe, arguments.process_index, setup.ranks, progress.step)
        trainer = FastWeightTrainer(objective, feed, arguments)
        trainer.add_callback(monitor := Monitor(trainer, checkpoints, logs, progress, resumed, preemption))
        if recipe.steps:
            trainer.train()
        else:
            lm.to(arguments.device)
            monitor.score()
            monitor.save()
    return _result(folder, progress)


def _model(
    folder: RunFolder, setup: Setup, model_config: Any, config: TTTConfig | None, tokenizer: Any, resumed: Path | None
) -> tuple[Any, Checkpoints]:
    """What is trained is fp32, since bf16 would round small updates away. DeepSpeed makes its own fp32 copy."""
    recipe = folder.recipe
    is_frozen = recipe.mode == "fast_weights"
    dtype = torch.bfloat16 if setup.precision == "bf16" and (is_frozen or setup.is_deepspeed) else torch.float32
    lm = models.starting_model(recipe, model_config, dtype, setup.attention, None if is_frozen else resumed)
    models.add_fast_weights(lm, recipe, config)
    revision = getattr(model_config, "_commit_hash", None) or recipe.model.revision
    checkpoints = Checkpoints(folder, setup, lm, tokenizer, revision)
    if recipe.lora:
        models.add_lora(lm, recipe.lora)
    for parameter in lm.parameters():
        if parameter.requires_grad and not setup.is_deepspeed:
            parameter.data = parameter.data.float()
    if is_frozen and resumed is not None:
        checkpoints.restore_overlay(resumed)
    return lm, checkpoints


def _fit(lm: Any, recipe: Recipe, rows: Rows, tokens: int) -> dict[str, float]:
    began, batch = time.perf_counter(), rows.take(max(math.ceil(tokens / recipe.data.row_length), 2))
    logger.info(f"Fitting the convolution and the projection on {batch.ids.numel():,} tokens.")
    fit_fast_weights(lm, batch, recipe.window)
    return {"tokens": batch.ids.numel(), "seconds": time.perf_counter() - began}


def _announce(recipe: Recipe, setup: Setup, lm: Any, data: dict[str, Any]) -> None:
    trained = sum(p.numel() for p in lm.parameters() if p.requires_grad)
    where = "one process" if setup.engine == "single" else f"{setup.ranks} process(es) under {setup.engine}"
    logger.info(
        f"Training {trained:,} of {sum(p.numel() for p in lm.parameters()):,} parameters on {where} "
        f"({setup.device}, {setup.precision}, {setup.attention}), into {recipe.output_dir}."
    )
    if data["after_chunk"] is not None:
        logger.info(f"{data['after_chunk']:.1%} of the first tokens follow a complete chunk of their own document.")


def _result(folder: RunFolder, progress: Progress) -> dict[str, Any]:
    recipe, latest = folder.recipe, folder.latest()
    return {
        "checkpoint": latest and str(latest),
        "stopped": progress.step < recipe.steps,
        "metrics": progress.metrics,
        "steps": progress.step,
        "tokens": progress.step * recipe.batch_size * recipe.data.row_length,
        "seconds": progress.seconds,
        "fit": progress.fit,
        "seed": recipe.seed,
        **progress.setup,
    }
