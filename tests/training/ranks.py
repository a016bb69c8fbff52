"""Run a function on several CPU ranks. They are forked from one server, so torch is imported only once."""

import multiprocessing
import os
import socket
from multiprocessing.connection import wait
from unittest.mock import patch

import torch

_TIMEOUT = 600  # seconds
multiprocessing.set_forkserver_preload(
    ["ttt.training.running", "datasets", "deepspeed", "peft", "tests.training.workers"]
)


def launch(function, *args, ranks=2, on_gpu=False):
    """Each rank's exit code. As under a launcher, the others are ended when one fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    context = multiprocessing.get_context("spawn" if on_gpu else "forkserver")  # CUDA does not survive a fork
    running = processes = [context.Process(target=_main, args=(place, function, args)) for place in places]
    with patch.dict(os.environ, {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}):
        for process in processes:
            process.start()
    try:
        while running and not any(process.exitcode for process in processes):
            assert wait([process.sentinel for process in running], _TIMEOUT), "the ranks hang"
            running = [process for process in running if process.is_alive()]
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


def _main(place, function, args):
    os.environ.update({name: str(value) for name, value in place.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    function(*args)
