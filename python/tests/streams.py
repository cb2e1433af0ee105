"""Calls keep their place on a GPU's streams, and in its graphs."""

import torch
import torch.distributed as dist
from ranks import RANK, SIZE, backend_of, blank, failing, same, spare_group, total, values

LENGTH = 1 << 20


def dawdle():
    """Keeps the current stream busy, longer on later ranks, so that a missing dependency shows."""
    torch.cuda._sleep(20_000_000 * (RANK + 1))


def test_calls_follow_the_current_stream():
    mine, tensor, expected = values(RANK, LENGTH), blank(LENGTH), total(LENGTH) + 1
    for finish in None, lambda work: work.wait(), lambda work: work.get_future().wait():
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            dawdle()
            tensor.copy_(mine)
            work = dist.all_reduce(tensor, async_op=finish is not None)
            if finish:
                finish(work)
            same(tensor + 1, expected)


def test_the_host_does_not_wait():
    tensor = values(RANK, LENGTH)
    torch.cuda.synchronize()
    if RANK > 0:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    if RANK == 0:
        assert not work.is_completed()
        for peer in range(1, SIZE):
            dist.send(torch.zeros(1), peer)
    same(tensor, total(LENGTH))
    assert work.is_completed()


def test_a_freed_input_is_not_reused_early():
    outputs, mine = [blank(LENGTH) for _ in range(SIZE)], values(RANK, LENGTH)
    dawdle()
    works = [dist.all_reduce(blank(4), async_op=True), dist.all_gather(outputs, mine.clone(), async_op=True)]
    for _ in range(4):
        torch.zeros_like(mine)
    works[1].wait()
    same(outputs, [values(r, LENGTH) for r in range(SIZE)])


def test_dropped_work_keeps_its_input():
    output, mine = blank(SIZE * LENGTH), values(RANK, LENGTH)
    dawdle()
    dist.all_reduce(blank(4), async_op=True)
    dist.group.WORLD._allgather_base(output, mine.clone())
    for _ in range(4):
        torch.zeros_like(mine)
    torch.cuda.synchronize()
    same(output, torch.cat([values(r, LENGTH) for r in range(SIZE)]))


def test_memory_is_free_at_once_after_a_wait():
    tensor = values(RANK, LENGTH)
    torch.cuda.synchronize()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    dawdle()
    dist.all_reduce(tensor.clone(), async_op=True).wait()
    assert torch.cuda.memory_stats()["active_bytes.all.current"] <= before


def test_graphs_replay():
    flat, strided = values(RANK, 1000), values(RANK, 30, 20).T
    dist.all_reduce(flat)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(strided, async_op=True)
        dist.all_reduce(flat)
        work.wait()
        result = flat.sum() + strided.sum()
    for scale in 1, 2, 3:
        flat.copy_(values(RANK, 1000) * scale)
        strided.copy_(values(RANK, 30, 20).T * scale)
        graph.replay()
        same(result, (total(1000).sum() + total(30, 20).sum()) * scale)


def test_a_first_call_cannot_be_captured():
    tensor = values(RANK, 4)
    with spare_group() as group, torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with failing("invalid", "before the capture"):
            dist.all_reduce(tensor, group=group)


def exchange_in_a_batch(group, *peers, length=100):
    received = [blank(length) for _ in peers]
    ops = [dist.P2POp(dist.irecv, tensor, peer, group) for tensor, peer in zip(received, peers, strict=True)]
    ops += [dist.P2POp(dist.isend, values(RANK, length), peer, group) for peer in peers]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same(received, [values(peer, length) for peer in peers])


def test_a_barrier_connects_the_gpus():
    tensor, graph = values(RANK, 4), torch.cuda.CUDAGraph()
    with spare_group() as group:
        dist.barrier(group)
        if RANK == 0:
            exchange_in_a_batch(group, RANK)
    with spare_group() as group:
        dist.barrier(group)
        with torch.cuda.graph(graph):  # which a group that is not connected refuses
            dist.all_reduce(tensor, group=group)
        graph.replay()
        same(tensor, total(4))


def test_some_ranks_can_batch_after_a_barrier_that_connected_nothing():
    with spare_group() as group:
        dist.barrier(group, async_op=True).wait()  # as is one before the process has used its GPU
        if RANK == 0:
            exchange_in_a_batch(group, RANK)
        if RANK < 2:
            exchange_in_a_batch(group, 1 - RANK)
        exchange_in_a_batch(group, *reversed(range(SIZE)), length=4 * LENGTH)
        tensor = values(RANK, 4)
        dist.all_reduce(tensor, group=group)
        same(tensor, total(4))
        exchange_in_a_batch(group, *range(SIZE))


def test_calls_are_timed_and_reported():
    reports = []
    with spare_group() as group:
        group._register_on_completion_hook(lambda info: reports.append((info.seq, info.active_duration)))
        work = dist.all_reduce(values(RANK, LENGTH), group=group, async_op=True)
        dist.all_reduce(values(RANK, LENGTH), group=group)
        torch.cuda.synchronize()
        group._wait_for_pending_works()
        assert work._get_duration() > 0
        assert [seq for seq, duration in reports if duration.total_seconds() > 0] == [1, 2], reports


def test_suspending_gives_memory_back():
    with spare_group() as group:
        backend, tensor = backend_of(group), values(RANK, 8 * LENGTH)
        dist.all_reduce(tensor.clone(), group=group)
        if RANK < 2:  # which gives the pair queues of its own
            (dist.recv if RANK else dist.send)(tensor.clone(), 1 - RANK, group)
        backend.suspend()
        stats = backend.memory_stats()
        assert stats["suspended"] and 0 < stats["suspend"] == stats["total"] - stats["persist"], stats
        with failing("invalid", "suspended"):
            dist.all_reduce(tensor, group=group)
        backend.resume()
        dist.all_reduce(tensor, group=group)
        same(tensor, total(8 * LENGTH))
