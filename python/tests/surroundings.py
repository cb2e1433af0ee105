"""The program's floating-point state and signal handlers, and ranks that are late."""

import os
import signal
import time

import torch
import torch.distributed as dist
from ranks import RANK, SIZE, failing, only_on, same, signal_during_wait, spare_group


def test_a_thread_that_flushes_denormals_gets_the_same_bits():
    only_on("cpu")
    for count, asynchronous in ((4, False), (100_000, False), (4, True)):
        bits = torch.full((count,), 1000, dtype=torch.int32)
        torch.set_flush_denormal(RANK == 0)
        work = dist.all_reduce(bits.view(torch.float32), async_op=asynchronous)
        if asynchronous:
            work.wait()
        tiny = torch.tensor([1000], dtype=torch.int32).view(torch.float32)
        still_flushes = (tiny + tiny).view(torch.int32).item() == 0
        torch.set_flush_denormal(False)
        same(bits, torch.full((count,), 1000 * SIZE, dtype=torch.int32))
        assert still_flushes == (RANK == 0)


def test_a_handler_aborts_the_group_that_it_interrupts():
    only_on("cpu")
    with spare_group() as group:
        dist.barrier()  # so that every rank has the group before it fails
        if RANK == 0:
            signal_during_wait(lambda *_: group.abort())
            with failing("aborted", "rank 0"):
                dist.recv(torch.zeros(1), 1, group=group)
        else:
            with failing("aborted", "rank 0 .* called Abort"):
                dist.recv(torch.zeros(1), 0, group=group)


def test_a_stopped_rank_fails_nothing_before_the_groups_timeout():
    only_on("cpu")
    pids = [torch.zeros(1, dtype=torch.int64) for _ in range(SIZE)]
    dist.all_gather(pids, torch.tensor([os.getpid()]))
    value = torch.ones(1)
    if RANK == 0:
        os.kill(int(pids[1]), signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(int(pids[1]), signal.SIGCONT)
    dist.all_reduce(value)
    assert value == SIZE
