"""Ranks that are forked after the import work, even twice over on one store, and a killed one is named."""

import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import shoal.torch
import torch
import torch.distributed as dist


def expect_error(kind, words, attempt):
    try:
        attempt()
    except shoal.Error as error:
        assert error.kind == kind and words in str(error), error
    else:
        raise AssertionError(f"no {kind} error")


def fork(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def status(process):
    process.join()
    return process.exitcode


def run(rank, path):
    store = dist.FileStore(path)
    for _ in range(3):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("shoal", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=1))
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor)
        assert tensor == 3
    if rank == 1:
        dist.recv(tensor, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    if (child := os.fork()) == 0:
        expect_error("forked", "fork", dist.barrier)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.isend(tensor, 1)
    expect_error("rank_lost", "rank 1", dist.barrier)


def run_alone(rank):
    options = {"store": dist.HashStore(), "rank": rank, "world_size": 2, "timeout": timedelta(seconds=0.3)}
    expect_error("timeout", "did not join", lambda: dist.init_process_group("shoal", **options))


assert "libshoal-core" not in Path("/proc/self/maps").read_text()
ranks = [fork(run, rank, os.path.join(sys.argv[1], "store")) for rank in range(2)]
assert [status(process) for process in ranks] == [0, -signal.SIGKILL]
assert [status(fork(run_alone, rank)) for rank in range(2)] == [0, 0]
