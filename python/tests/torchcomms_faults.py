"""Timeouts, abort and reconfigure in the Torchcomms backend."""

import os
import socket
import threading
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torchcomms
from ranks import NEXT, PREVIOUS, RANK, SIZE, WAIT_LIMIT, blank, failing, only_on, same, total, values
from torchcomms_backend import SUM, communicator, eventually, process_group

SHORT = timedelta(milliseconds=200)


def reconfigurable(**options):
    return communicator(enable_reconfigure=True, hints={"address": "127.0.0.1"}, **options)


def handles_of(comm):
    handles = [None] * SIZE
    dist.all_gather_object(handles, comm.get_init_handle())
    return handles


def check_sum(comm, ranks):
    tensor = values(RANK, 100)
    comm.all_reduce(tensor, SUM, async_op=False)
    same(tensor, sum(values(rank, 100) for rank in ranks))


def test_the_timeout_of_a_call():
    only_on("cpu")
    with communicator() as comm:
        hooks = []
        comm.register_abort_hook(lambda: hooks.append("ran"))
        if RANK == 0:
            with failing("timeout", "rank"):
                comm.all_reduce(blank(4), SUM, async_op=False, timeout=SHORT)
            assert comm.is_aborted() and hooks == ["ran"]


def test_the_timeout_of_a_receive():
    only_on("cpu")
    with communicator() as comm:
        if RANK == 0:
            work = comm.recv(blank(4), 1, async_op=True, timeout=SHORT)
            with failing("timeout", "rank"):
                work.wait()


def test_a_new_timeout():
    only_on("cpu")
    if not hasattr(torchcomms.TorchComm, "set_timeout"):
        raise unittest.SkipTest("this Torchcomms has no set_timeout")
    with communicator() as comm:
        if RANK == 0:
            comm.set_timeout(SHORT)
            work = comm.all_reduce(blank(4), SUM, async_op=True)
            with failing("timeout", "rank"):
                work.wait()
            assert not work.is_completed()


def test_ddp_never_steps_after_a_failure():
    only_on("cpu")
    with communicator() as comm:
        group = process_group(comm)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        loss = model(blank(2)).sum()
        dist.barrier()
        if RANK == 0:
            comm.abort()
            return
        try:
            loss.backward()
        except RuntimeError as error:
            assert "abort" in str(error), error
        else:
            raise AssertionError("the gradients were taken for reduced")


def test_abort_ends_a_wait_and_reconfigure_recovers():
    with reconfigurable() as comm:
        handles, tensor = handles_of(comm), values(RANK, 1 << 18)
        comm.reconfigure(1, handles).wait()
        comm.tensor_register(tensor)
        check_sum(comm, range(SIZE))
        dist.all_reduce(torch.zeros(1))
        if RANK == 0:
            assert comm.is_abort_supported() and not comm.is_aborted()
            work = comm.all_reduce(blank(100), SUM, async_op=True)
            aborter = threading.Timer(0.05, comm.abort)
            aborter.start()
            with failing("aborted", ""):
                work.wait_blocking()
            aborter.join()
            with failing("aborted", "call reconfigure"):
                comm.barrier(False)
        eventually(comm.is_aborted)
        comm.reconfigure(2, handles).wait()
        assert not comm.is_aborted()
        comm.all_reduce(tensor, SUM, async_op=False)
        same(tensor, total(1 << 18))
        comm.tensor_deregister(tensor)


def test_a_window_is_registered_again_after_reconfigure():
    with reconfigurable() as comm:
        handles, tensor = handles_of(comm), blank(4)
        comm.reconfigure(1, handles).wait()
        window = comm.new_window(tensor)
        comm.reconfigure(2, handles).wait()
        with failing("invalid", "tensor_register again"):
            window.signal(NEXT, False)
        window.tensor_register(tensor)
        window.put(values(RANK, 4), NEXT, 0, False)
        window.tensor_deregister()
        same(tensor, values(PREVIOUS, 4))


def test_ranks_leave_and_return():
    for options in {}, {"store": dist.PrefixStore("reconfigure", dist.group.WORLD.get_group_store())}:
        with reconfigurable(**options) as comm:
            handles = handles_of(comm)
            comm.reconfigure(1, handles[::-1], timeout=WAIT_LIMIT).wait()
            assert comm.get_rank() == SIZE - 1 - RANK
            check_sum(comm, range(SIZE))
            if RANK < SIZE - 1:  # without the rank that they met at
                comm.reconfigure(2, handles[:-1]).wait()
                assert comm.get_size() == SIZE - 1
                check_sum(comm, range(SIZE - 1))
            comm.reconfigure(3, set(handles)).wait()
            assert comm.get_rank() == sorted(handles).index(handles[RANK])
            check_sum(comm, range(SIZE))


def test_a_member_that_never_comes():
    with reconfigurable() as comm:
        handles = handles_of(comm)
        if RANK == 0:
            with failing("timeout", ""):
                comm.reconfigure(1, handles, timeout=SHORT)
            with failing("invalid", "call reconfigure"):
                comm.barrier(False)
        comm.reconfigure(2, handles).wait()
        check_sum(comm, range(SIZE))


def test_ranks_that_never_start_are_named_without_torchrun():
    only_on("cpu")
    if RANK != 0:
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    by_hand = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    with mock.patch.dict(os.environ, by_hand), failing("timeout", "rank 1.* did not join"):
        torchcomms.new_comm("shoal", torch.device("cpu"), name="alone", timeout=SHORT)


def test_bad_handles_change_nothing():
    with reconfigurable() as comm:
        with failing("invalid", "call reconfigure"):
            comm.barrier(False)
        handles = handles_of(comm)
        comm.reconfigure(1, handles).wait()
        for members, advice in (
            ([], "not among the members"),
            (handles * 2, "given twice"),
            ([*handles, "gloo"], "is no handle"),
            (["shoal/1", *handles], "some without"),
            (["shoal/1@nowhere", *handles], "damaged"),
        ):
            with failing("invalid", advice):
                comm.reconfigure(2, members)
        check_sum(comm, range(SIZE))
