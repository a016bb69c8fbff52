"""A run's records, to the terminal, to log.jsonl and to wandb."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ttt.errors import ConfigError
from ttt.io.atomic import write_text
from ttt.training.folder import LOG, RunFolder

logger = logging.getLogger(__name__)


class Logs:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path / LOG
        self.wandb: Any = None

    @contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Go on from `step`. Records of later steps, which will be run again, are dropped."""
        kept = []
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a line that a kill cut short
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        write_text(self.path, "".join(kept))
        if self.folder.recipe.wandb:
            self._start_wandb()
        failed = True
        try:
            yield
            failed = False
        finally:
            if self.wandb is not None:
                self.wandb.finish(exit_code=int(failed))

    def write(self, record: dict[str, Any]) -> None:
        logger.info(_line(record, self.folder.recipe.steps))
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self.wandb is not None:
            self.wandb.log(dict(_flat(record)))

    def _start_wandb(self) -> None:
        import wandb

        folder = self.folder
        try:
            self.wandb = wandb.init(
                project=folder.recipe.wandb,
                name=folder.path.name,
                id=folder.run["id"],
                resume="allow",
                dir=folder.path,
                config=folder.run["recipe"],
            )
        except wandb.Error as error:
            raise ConfigError(
                f"wandb did not start: {str(error).rstrip('.')}. Run `wandb login` or set WANDB_MODE=offline, "
                "and start again with --resume."
            ) from error
        self.wandb.define_metric("*", step_metric="step")


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", value


def describe(metrics: dict[str, Any]) -> str:
    """Held-out scores in words."""
    scores = f"{metrics['write_off']:.4f}"
    if metrics["write_on"] is not None:
        scores = f"{metrics['write_on']:.4f} with the write on, {scores} with it off"
    return f"held-out {metrics['measure']} {scores} ({metrics['tokens']:,} tokens)"


def _line(record: dict[str, Any], steps: int) -> str:
    parts = [f"step {record['step']}/{steps}"]
    if "held_out" in record:
        return f"{parts[0]}  {describe(record['held_out'])}"
    parts += [f"loss {record['loss']:.4f}", f"{record['tokens_per_second']:,.0f} tokens/s"]
    if record["delta_ratio"]:
        parts.append(f"after a chunk {record['after_chunk']:.0%}")
        parts.append("‖Δ‖/‖W‖ " + " ".join(f"{layer}:{ratio:.2g}" for layer, ratio in record["delta_ratio"].items()))
    return "  ".join(parts)
