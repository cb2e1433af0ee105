"""Coalesced calls are either made, or reported as not made."""

import torch.distributed as dist
from ranks import DEVICE, NEXT, PREVIOUS, RANK, blank, failing, only_on, same, total, values


def later_calls_are_made():
    summed, copied = values(RANK, 4), values(RANK, 4)
    dist.all_reduce(summed)
    dist.broadcast(copied, 0)
    same([summed, copied], [total(4), values(0, 4)])


def test_calls_end_with_their_block():
    first, second = values(RANK, 4, 3).T, values(RANK, 5)
    with dist._coalescing_manager(device=DEVICE, async_ops=True):
        work = dist.broadcast(first, 0, async_op=True)
        dist.broadcast(second, 1)
    work.wait()
    same([first, second], [values(0, 4, 3).T, values(1, 5)])


def test_blocking_transfers_end_with_their_block():
    received = blank(4)
    with dist._coalescing_manager(device=DEVICE):
        dist.send(values(RANK, 4), NEXT)
        dist.recv(received, PREVIOUS)
    same(received, values(PREVIOUS, 4))


def test_a_bad_call():
    with failing("invalid", "clone"), dist._coalescing_manager(device=DEVICE):
        dist.all_reduce(blank(1).expand(2))
    later_calls_are_made()


def test_a_bad_call_among_others():
    tensor = values(RANK, 4)
    with failing("invalid", "clone"), dist._coalescing_manager(device=DEVICE):
        work = dist.broadcast(tensor, 0, async_op=True)
        dist.irecv(blank(1).expand(2), PREVIOUS)
    with failing("invalid", "has not been made"):
        work.wait()
    same(tensor, values(RANK, 4))
    later_calls_are_made()


def test_a_batch_on_the_cpu_has_a_work_for_each_transfer():
    only_on("cpu")
    received = blank(4)
    ring = [dist.P2POp(dist.isend, values(RANK, 4), NEXT), dist.P2POp(dist.irecv, received, PREVIOUS)]
    sending, receiving = dist.batch_isend_irecv(ring)
    assert receiving.wait() and sending.wait()
    same(received, values(PREVIOUS, 4))


def test_coalescing_that_never_ends():
    for later in dist.barrier, lambda: dist.group.WORLD._start_coalescing(DEVICE):
        dist.group.WORLD._start_coalescing(DEVICE)
        dist.broadcast(values(RANK, 4), 0)
        with failing("invalid", "has not ended"):
            later()
        later_calls_are_made()
