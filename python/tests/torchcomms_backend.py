"""The calls of the Torchcomms backend."""

import contextlib
import itertools
import time
import weakref
from datetime import timedelta

import shoal.torchcomms  # noqa: F401  (a checkout has no entry point)
import torch
import torch.distributed as dist
import torchcomms
from ranks import DEVICE, NEXT, PREVIOUS, RANK, SIZE, WAIT_LIMIT, blank, failing, only_on, same, total, values
from torchcomms.device_mesh import _create_torchcomm_process_group

SUM = torchcomms.ReduceOp.SUM
_numbers = itertools.count()


@contextlib.contextmanager
def communicator(device=DEVICE, timeout=WAIT_LIMIT, **options):
    comm = torchcomms.new_comm("shoal", device, name=f"test {next(_numbers)}", timeout=timeout, **options)
    yield comm
    dist.barrier()
    comm.finalize()


def process_group(comm):
    """init_device_mesh would replace the default group too."""
    return _create_torchcomm_process_group(comm, comm.get_name())


def eventually(condition):
    deadline = time.monotonic() + WAIT_LIMIT.total_seconds()
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_every_collective():
    everyone, root = [values(rank, 6) for rank in range(SIZE)], SIZE - 1
    mine, table = everyone[RANK], values(RANK, SIZE, 6)
    column = torch.stack([values(rank, SIZE, 6)[RANK] for rank in range(SIZE)])
    with communicator() as comm:
        assert (comm.get_rank(), comm.get_size(), comm.get_device()) == (RANK, SIZE, DEVICE)
        for later in False, True:

            def result(name, output, *arguments, rows=False, later=later):
                getattr(comm, name)(list(output) if rows else output, *arguments, later).wait()
                return output

            same(result("all_reduce", mine.clone(), SUM), total(6))
            same(result("all_reduce", mine.clone(), torchcomms.ReduceOp.MAX), torch.stack(everyone).amax(0))
            same(result("reduce", mine.clone(), root, SUM), total(6) if root == RANK else mine)
            same(result("broadcast", mine.clone(), root), everyone[root])
            same(result("all_gather", blank(SIZE, 6), mine, rows=True), torch.stack(everyone))
            same(result("all_gather_single", blank(SIZE, 6), mine), torch.stack(everyone))
            same(result("reduce_scatter", blank(6), list(table), SUM), total(SIZE, 6)[RANK])
            same(result("reduce_scatter_single", blank(6), table, SUM), total(SIZE, 6)[RANK])
            same(result("all_to_all", blank(SIZE, 6), list(table), rows=True), column)
            same(result("all_to_all_single", blank(SIZE, 6), table), column)
            same(result("all_to_all_v_single", blank(SIZE, 6), table, [1] * SIZE, [1] * SIZE), column)
            same(result("scatter", blank(6), list(table), root), values(root, SIZE, 6)[RANK])
            gathered = torch.stack(everyone) if root == RANK else blank(SIZE, 6)
            same(result("gather", blank(SIZE, 6), mine, root, rows=True), gathered)
            same(result("gather_single", blank(SIZE, 6), mine, root), gathered)
            comm.barrier(later).wait_blocking()


def test_parts_of_different_lengths():
    lengths = list(range(SIZE))
    part, parts = blank(RANK), [blank(n) for n in lengths]
    with communicator() as comm:
        comm.reduce_scatter_v(part, list(values(RANK, sum(lengths)).split(lengths)), SUM, async_op=True).wait()
        comm.all_gather_v(parts, part, async_op=False)
        same(torch.cat(parts), total(sum(lengths)))


def test_split_sizes_on_the_device():
    def rows(sender, receiver, turn):
        return (3 * sender + receiver + turn) % 4

    room = 4 * SIZE
    sent, received = (torch.zeros(SIZE, dtype=torch.int64, device=DEVICE) for _ in range(2))
    with communicator() as comm:
        exchange = comm.get_backend_impl().device_alltoallv_single
        for shape, dtype, later in ((), torch.int64, False), ((5, 3), torch.bfloat16, True), ((7,), torch.int16, False):
            mine, output = values(RANK, room, *shape, dtype=dtype), blank(room, *shape, dtype=dtype)

            def call(output=output, mine=mine, later=later):
                exchange(output, mine, received, sent, later).wait()

            if DEVICE.type == "cuda":  # a capture would fail if the host looked at the sizes
                call()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    call()
                call = graph.replay
            for turn in range(3):
                sent.copy_(torch.tensor([rows(RANK, peer, turn) for peer in range(SIZE)]))
                received.copy_(torch.tensor([rows(peer, RANK, turn) for peer in range(SIZE)]))
                output.fill_(99)
                call()
                parts = []
                for peer in range(SIZE):
                    start = sum(rows(peer, earlier, turn) for earlier in range(RANK))
                    parts.append(values(peer, room, *shape, dtype=dtype)[start : start + rows(peer, RANK, turn)])
                same(output, torch.cat([*parts, blank(room - int(received.sum()), *shape, dtype=dtype)]))
        with failing("invalid", "int64"):
            exchange(output, mine, received.int(), sent, False)
        with failing("invalid", "one for each rank"):
            exchange(output, mine, received[1:], sent, False)
        if DEVICE.type == "cpu":
            with failing("invalid", "does not fit"):
                exchange(output, mine, received + room, sent + room, False)


def test_each_rank_has_its_own_factor():
    with communicator() as comm:
        for factor in RANK + 2.0, torch.tensor([RANK + 2.0], device=DEVICE):
            tensor = values(RANK, 100)
            comm.all_reduce(tensor, torchcomms.ReduceOp.PREMUL_SUM(factor), async_op=False)
            same(tensor, sum(values(rank, 100) * (rank + 2) for rank in range(SIZE)))


def test_a_batch_progresses_together():
    with communicator() as comm:
        for later in False, True:
            batch, received = comm.batch_op_create(), blank(1 << 21)
            batch.send(values(RANK, 1 << 21), NEXT)
            batch.recv(received, PREVIOUS)
            batch.issue(later).wait()
            same(received, values(PREVIOUS, 1 << 21))
        assert comm.batch_op_create().issue(True).is_completed()


def test_asynchronous_transfers_progress_together():
    only_on("cpu")
    received = blank(1 << 21)
    with communicator() as comm:
        for work in comm.send(values(RANK, 1 << 21), NEXT, True), comm.recv(received, PREVIOUS, True):
            work.wait()
        same(received, values(PREVIOUS, 1 << 21))


def test_work_completes_by_itself_and_not_early():
    strided, host = values(RANK, 8, 8).t(), torch.zeros(1)
    with communicator() as comm:
        comm.all_reduce(blank(64), SUM, async_op=False).wait_blocking()  # a GPU's first call may wait for its peers
        if RANK == 0:
            work = comm.all_reduce(strided, SUM, async_op=True)
            time.sleep(0.05)
            assert not work.is_completed()
        dist.all_reduce(host)
        if RANK != 0:
            work = comm.all_reduce(strided, SUM, async_op=True)
        eventually(work.is_completed)
        same(strided, total(8, 8).t())


def test_a_registered_tensor_is_kept_until_it_is_deregistered():
    with communicator() as comm:
        tensor = values(RANK, 1 << 20)
        comm.tensor_register(tensor)
        comm.tensor_register(tensor)
        comm.all_reduce(tensor, SUM, async_op=False)
        same(tensor, total(1 << 20))
        comm.tensor_deregister(tensor)
        comm.tensor_deregister(tensor)
        with failing("invalid", "not registered"):
            comm.tensor_deregister(tensor)
        with failing("invalid", "contiguous"):
            comm.tensor_register(tensor[::2])
        comm.tensor_register(tensor)
        storage = weakref.ref(tensor.untyped_storage())
        del tensor
        assert storage() is not None
    eventually(lambda: storage() is None)


def test_a_memory_pool_takes_the_allocator():
    with communicator() as comm:
        assert comm.get_mem_allocator() is None
        if DEVICE.type == "cuda":
            pool = torch.cuda.MemPool(comm.get_mem_allocator())
            with torch.cuda.use_mem_pool(pool):
                tensor = blank(4)
            comm.new_window(tensor).tensor_deregister()


def test_persistent_all_gather():
    output = blank(SIZE, 50)
    with communicator() as comm:
        handle = comm.all_gather_p_init(output)
        for turn in range(2):
            comm.all_gather_p_exec(handle, values(RANK + turn, 50), async_op=True).wait()
            same(output, torch.stack([values(rank + turn, 50) for rank in range(SIZE)]))
        comm.all_gather_p_free(handle)
        with failing("invalid", "unknown or freed"):
            comm.all_gather_p_exec(handle, values(RANK, 50), async_op=False)


def error_of_a_sum(comm, **options):
    tensor, exact = values(RANK, 4096), total(4096)
    comm.all_reduce(tensor, SUM, async_op=False, **options)
    return (tensor - exact).norm() / exact.norm()


def test_a_split_inherits_compression():
    with communicator(hints={"compression": "fp8", "compression_min_bytes": "0"}) as comm:
        child = comm.split(list(range(SIZE))[::-1], "reversed")
        assert child.get_rank() == SIZE - 1 - RANK
        assert 0 < error_of_a_sum(child) < 0.04
        assert error_of_a_sum(child, hints={"compression": "off"}) == 0
        child.finalize()


def test_a_call_chooses_compression():
    with communicator() as comm:
        assert 0 < error_of_a_sum(comm, hints={"compression": "fp8"}) < 0.04
        assert error_of_a_sum(comm, hints={"for": "another backend"}) == 0
        if hasattr(comm, "set_hints"):
            comm.set_hints({"compression": "fp8"})
            assert 0 < error_of_a_sum(comm) < 0.04


def test_futures_of_torch_distributed():
    with communicator() as comm:
        group, tensor = process_group(comm), values(RANK, 1 << 18)
        same(group.allreduce([tensor]).get_future().wait()[0].clone(), total(1 << 18))


def test_calls_in_a_graph():
    only_on("cuda")
    tensor, graph = blank(256), torch.cuda.CUDAGraph()
    with communicator() as comm:
        comm.all_reduce(tensor, SUM, async_op=False)
        with torch.cuda.graph(graph):
            comm.all_reduce(tensor, SUM, async_op=True).wait()
            comm.all_reduce(tensor, SUM, async_op=False).wait()
        for _ in range(2):
            tensor.copy_(values(RANK, 256))
            graph.replay()
            same(tensor, total(256) * SIZE)


def test_hip_is_the_gpu():
    if not torch.cuda.is_available():
        with failing("invalid", "the device is hip, but PyTorch finds no GPU"):
            torchcomms.new_comm("shoal", torch.device("hip"), name="hip")
        return
    with communicator(torch.device("hip")) as comm:
        tensor = torch.ones(4, device=comm.get_device())
        comm.all_reduce(tensor, SUM, async_op=False)
        assert tensor.is_cuda and tensor.tolist() == [SIZE] * 4


def test_bad_input_leaves_the_communicator_usable():
    for device, hints, advice in (
        ("meta", {}, "use cpu, cuda or hip"),
        ("cpu", {"compression": "zip"}, "use one of off"),
        ("cpu", {"compression_min_bytes": "-1"}, "whole number"),
    ):
        with failing("invalid", advice):
            torchcomms.new_comm("shoal", torch.device(device), name="bad", hints=hints)
    with communicator() as comm:
        with failing("invalid", "each once"):
            comm.split([RANK, RANK], "twice")
        with failing("invalid", "not included"):
            comm.split([NEXT], "others")
        with failing("invalid", "enable_reconfigure=True"):
            comm.reconfigure(uuid=1, init_handles=[], timeout=timedelta(seconds=1))
        assert comm.split([], "none") is None
        assert error_of_a_sum(comm) == 0
    with failing("closed", "finalized"):
        comm.barrier(False)
