"""SIGTERM, which a scheduler such as Slurm sends before it takes a job's machines away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


class Preemption:
    """Notes the signal, so that training can stop where its state is whole."""

    def __init__(self) -> None:
        self._signalled = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
            yield
            return
        before = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)

    def is_due(self, device: torch.device) -> bool:
        """Whether any rank has had the signal. Every rank must ask at the same points."""
        if not dist.is_initialized():
            return self._signalled
        count = torch.tensor([float(self._signalled)], device=device)
        dist.all_reduce(count)
        return bool(count)

    def _note(self, *_: object) -> None:
        self._signalled = True
