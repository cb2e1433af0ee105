"""Asynchronous work, and how waits end."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import time
import unittest
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import (
    DEVICE,
    NEXT,
    PREVIOUS,
    RANK,
    SIZE,
    WAIT_LIMIT,
    backend_of,
    blank,
    failing,
    only_on,
    same,
    signal_during_wait,
    spare_group,
    total,
    values,
)

MOMENT = timedelta(seconds=0.3)
# The other ranks are on their way to a barrier of the default group, or in it.
ABSENT = r"ranks? 1\b.* (not made the call|barrier of another communicator)"


@contextlib.contextmanager
def interrupted():
    signal_during_wait(signal.default_int_handler)
    with unittest.TestCase().assertRaises(KeyboardInterrupt):
        yield


def hear_of_failure(group):
    """Until then, a rank could complete a call with what another sent before it gave up."""
    dist.barrier()
    while backend_of(group).get_error() == torch._C._distributed_c10d.ErrorType.SUCCESS:
        time.sleep(0.001)


def test_work_may_be_waited_for_in_any_order():
    tensors = [values(RANK, n) for n in range(1, 20_000, 1000)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in works[::-1] + works:
        work.wait()
    same(tensors, [total(len(tensor)) for tensor in tensors])


def test_futures_chain():
    def again(future):
        return dist.all_reduce(future.value()[0], dist.ReduceOp.MAX, async_op=True).get_future().wait()[0] + 1

    same(dist.all_reduce(values(RANK, 7, 3).T, async_op=True).get_future().then(again).wait(), total(7, 3).T + 1)


def test_work_ends_by_itself():
    only_on("cpu")
    received, tensor, ended = blank(3), values(RANK, 1 << 20), threading.Event()
    receive = dist.irecv(received, PREVIOUS)
    receipt = receive.get_future()  # which must not hold up the next
    dist.all_reduce(tensor, async_op=True).get_future().add_done_callback(lambda _: ended.set())
    ended.wait()
    same(tensor, total(1 << 20))
    assert not receive.is_completed() and not receipt.done()
    dist.barrier()
    dist.send(values(RANK, 3), NEXT)
    same(receipt.wait(), [values(PREVIOUS, 3)])
    assert receive.is_completed()


def test_dropped_work_keeps_its_tensor_until_it_ends():
    only_on("cpu")
    tensor = values(RANK, 1 << 20)
    alive = weakref.ref(tensor)
    if RANK == 0:
        dist.isend(tensor, 1)
        del tensor
        gc.collect()
        assert alive() is not None
    dist.barrier()
    if RANK == 1:
        dist.recv(tensor, 0)
        same(tensor, values(0, 1 << 20))
    dist.barrier()
    assert RANK > 0 or alive() is None


def test_other_threads_run_during_a_wait():
    only_on("cpu")
    with spare_group() as group:
        if RANK == 0:
            release = threading.Timer(0.2, group.barrier)
            release.start()
        else:
            group.barrier().wait()
        dist.barrier()


def test_ctrl_c_ends_a_wait():
    only_on("cpu")
    for asynchronous in False, True:
        with spare_group() as group:
            if RANK == 0:
                with interrupted():
                    dist.all_reduce(values(RANK, 4), group=group, async_op=asynchronous).wait()
            hear_of_failure(group)
            with failing("aborted", "[Rr]ank 0"):
                dist.all_reduce(values(RANK, 4), group=group)


def test_a_handler_that_returns_does_not():
    only_on("cpu")
    with spare_group() as group:
        if RANK == 0:
            signal.signal(signal.SIGALRM, lambda *_: group.barrier())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            group.barrier().wait()
        dist.barrier()


def test_timeouts_name_the_missing_rank():
    def of_the_work(group):
        dist.all_reduce(values(RANK, 4), group=group, async_op=True).wait(MOMENT)

    def of_the_group(group):
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(MOMENT, group)
        dist.all_reduce(values(RANK, 4), group=group)
        dist.barrier(group)

    def of_a_barrier(group):
        group.barrier(MOMENT).wait(WAIT_LIMIT)

    def of_a_call(group):
        group.allreduce(torch.ones(4), dist.ReduceOp.SUM, MOMENT).wait(WAIT_LIMIT)

    for attempt in of_the_work, of_the_group, of_a_barrier, of_a_call:
        with spare_group() as group:
            dist.all_reduce(values(RANK, 4), group=group)
            dist.barrier(group)
            dist.barrier()
            if RANK == 0:
                began = time.monotonic()
                with failing("timeout", ABSENT):
                    attempt(group)
                assert time.monotonic() - began < WAIT_LIMIT.total_seconds() / 2
            dist.barrier()
            group.abort()


def test_giving_up_fails_the_group_while_a_future_waits():
    only_on("cpu")
    for kind, call in itertools.product(("timeout", "aborted"), ("all_reduce", "recv")):
        pattern = ABSENT + r".* gave up on .*4 x float32" if kind == "timeout" else "[Rr]ank 0"
        with spare_group() as group:
            tensor = values(RANK, 4)
            if RANK == 0:
                work = group.allreduce(tensor) if call == "all_reduce" else dist.irecv(tensor, 1, group)
                future = work.get_future()
                time.sleep(0.1)  # for its thread to start waiting
                if kind == "timeout":
                    with failing(kind, pattern):
                        work.wait(MOMENT)
                else:
                    with interrupted():
                        work.wait()
            hear_of_failure(group)
            with failing(kind, pattern):
                dist.all_reduce(tensor, group=group)
            if RANK == 0:
                with unittest.TestCase().assertRaisesRegex(RuntimeError, pattern):
                    future.wait()
                same(tensor, values(RANK, 4))


def test_the_timeout_that_a_group_was_made_with():
    with spare_group(timedelta(seconds=4)) as group:
        if RANK == 0:
            with failing("timeout", ABSENT):
                group.barrier().wait()


def test_a_mismatch_shows_both_calls():
    with spare_group() as group, failing("mismatch", r"(?s)(?=.*\b4 x float32)(?=.*\b5 x float32)"):
        dist.all_reduce(values(RANK, 5 if RANK == 1 else 4), group=group)
        dist.barrier(group)


def test_ddp_raises_the_diagnosis():
    only_on("cpu")
    with spare_group() as group:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1), process_group=group)
        try:
            if RANK == 1:
                dist.all_reduce(values(RANK, 77), group=group)
            model(values(RANK, 3)).backward()
        except RuntimeError as error:
            assert "77 x float32" in str(error), error
        else:
            raise AssertionError("no error")


def test_a_monitored_barrier_names_who_did_not_come():
    only_on("cpu")
    dist.monitored_barrier()
    for name_all, missing in (False, "Rank 1"), (True, "Ranks " + ", ".join(map(str, range(1, SIZE)))):
        with spare_group() as group:
            dist.barrier()
            if RANK == 0:
                with failing("timeout", f"{missing} failed to pass monitoredBarrier in 300 ms"):
                    dist.monitored_barrier(group, MOMENT, name_all)


def test_a_timeout_is_extended_for_one_call():
    with spare_group() as group:
        dist.all_reduce(values(RANK, 4), group=group)
        dist.barrier(group)
        if RANK == 0:
            group.set_timeout(MOMENT)
            backend_of(group)._add_ephemeral_timeout(WAIT_LIMIT)
        else:
            time.sleep(3 * MOMENT.total_seconds())
        tensor = values(RANK, 4)
        dist.all_reduce(tensor, group=group)
        same(tensor, total(4))
        dist.barrier()
        if RANK == 0:
            began = time.monotonic()
            with failing("timeout", ABSENT):
                dist.all_reduce(tensor, group=group)
                dist.barrier(group)
            assert time.monotonic() - began < WAIT_LIMIT.total_seconds() / 2
            assert backend_of(group).get_error() == torch._C._distributed_c10d.ErrorType.TIMEOUT
        dist.barrier()
        group.abort()


def test_the_result_of_work_is_a_future():
    outcomes = torch._C._distributed_c10d.WorkResult
    with spare_group() as group:
        for length, expected in (4, outcomes.SUCCESS), (4 + RANK, outcomes.COMM_ERROR):
            try:
                work = dist.all_reduce(values(RANK, length), group=group, async_op=True)
                assert work.get_future_result().wait() == expected.value
            except dist.DistBackendError:  # the others failed the group first
                assert expected == outcomes.COMM_ERROR
            dist.barrier()
        group.abort()


def test_destroying_a_group_reports_a_failed_kernel():
    only_on("cuda")
    group = dist.new_group()
    dist.all_reduce(values(RANK, 5 if RANK == 1 else 4), group=group, async_op=True)
    with failing("mismatch", "5 x float32"):
        group.shutdown()
    dist.destroy_process_group(group)
    torch.cuda.synchronize(DEVICE)


def test_a_short_call_that_comes_last_ends_at_once():
    only_on("cpu")
    if len(os.sched_getaffinity(0)) < 2:
        raise unittest.SkipTest("ranks that share a processor never spin")
    pair, tensor = dist.new_group([0, 1]), values(RANK, 4, 2)[:, 0]
    if RANK == 0:
        work = dist.all_reduce(tensor, group=pair, async_op=True)
        assert not work.is_completed()
    dist.barrier()
    if RANK == 1:
        work = dist.all_reduce(tensor, group=pair, async_op=True)
        assert work.is_completed()
    if RANK < 2:
        same(work.get_future().wait(), [(values(0, 4, 2) + values(1, 4, 2))[:, 0]])
        dist.destroy_process_group(pair)
