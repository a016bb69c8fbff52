"""This process's share of a job that torchrun or accelerate started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ttt.errors import ConfigError
from ttt.evaluation.ledger import Ledger


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world: int = 1
    local_rank: int = 0

    def owns(self, number: int) -> bool:
        return number % self.world == self.rank

    def take(self, wanted: str) -> str:
        """The device. With several processes, each takes its own GPU. More processes than GPUs share them."""
        if self.world > 1 and wanted in ("auto", "cuda") and torch.cuda.is_available():
            wanted = f"cuda:{self.local_rank % torch.cuda.device_count()}"
            torch.cuda.set_device(wanted)  # or every process would also take memory on the first GPU
        return wanted

    def gather(self, ledger: Ledger) -> bool:
        """Wait for every process. The first then reads all their rows, and is the one for which this is true."""
        if self.world > 1:
            dist.barrier()
            if self.rank == 0:
                ledger.reload()
        return self.rank == 0


@contextmanager
def joined(folder: Path | None) -> Iterator[Shard]:
    world = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
    if world == 1:
        yield Shard()
        return
    if folder is None:
        raise ConfigError("Several processes need a folder that they share. Name one with --out.")
    dist.init_process_group("gloo", timeout=timedelta(days=14))  # shards may end hours apart
    try:
        yield Shard(dist.get_rank(), world, int(os.environ.get("LOCAL_RANK", "0")))
    finally:
        dist.destroy_process_group()
