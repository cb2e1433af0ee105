"""Coalesced calls are either made, or reported as not made."""

import contextlib
from unittest import mock

import torch.distributed as dist
from ranks import DEVICE, NEXT, PREVIOUS, RANK, blank, failing, same, total, values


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
    with failing("invalid", "wider type"), dist._coalescing_manager(device=DEVICE):
        dist.all_reduce(values(RANK, 4).short())
    later_calls_are_made()


def test_a_bad_call_that_the_block_catches():
    with failing("invalid", "were not made"), dist._coalescing_manager(device=DEVICE):
        dist.broadcast(values(RANK, 4), 0)
        with failing("invalid", "clone"):
            dist.broadcast(blank(1).expand(2), 0)
    later_calls_are_made()


def test_a_bad_transfer_in_a_batch():
    transfers = [dist.P2POp(dist.irecv, blank(1).expand(2), PREVIOUS), dist.P2POp(dist.isend, blank(2), NEXT)]
    as_on_a_gpu = mock.patch.object(dist.group.WORLD, "_get_backend", lambda _: mock.Mock(supports_coalescing=True))
    with as_on_a_gpu, failing("invalid", "clone"):
        dist.batch_isend_irecv(transfers)
    later_calls_are_made()


def test_an_exception_of_the_program():
    for exception in ValueError, StopIteration, KeyboardInterrupt:
        with contextlib.suppress(exception), dist._coalescing_manager(device=DEVICE):
            dist.all_reduce(values(RANK, 4))
            work = dist.broadcast(values(RANK, 4), 0, async_op=True)
            raise exception
        later_calls_are_made()
        with failing("invalid", "has not been made"):
            work.wait()


def test_coalescing_that_never_ends():
    dist.group.WORLD._start_coalescing(DEVICE)
    with failing("invalid", "has not been made"):
        dist.all_reduce(values(RANK, 4))
    with failing("invalid", "has not ended"), dist._coalescing_manager(device=DEVICE):
        pass
    later_calls_are_made()
