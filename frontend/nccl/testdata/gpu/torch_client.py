"""Uses PyTorch's nccl backend. Run it with the library preloaded.

torch_client.py train FILE    trains, and writes the losses; this is for NCCL itself
torch_client.py all FILE      does the same, and uses the rest of the backend
torch_client.py kill          kills a rank; not under MPS, whose other clients may not survive that
torch_client.py CASE          runs one of CASES on two ranks
"""

import ctypes
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # each rank would import it later
import torch.distributed as dist
from ranks import launch, uses_shoal
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

DEVICE, BACKEND = torch.device("cuda", 0), "nccl"
SIZES, STEPS, BATCH, WIDTH = (2, 4), 30, 16, 512
MIB, GIB = 1 << 20, 1 << 30
rendezvous = tempfile.TemporaryDirectory()


def join(rank, size):
    """Four ranks connect at once and split their subgroups off. Two connect at each group's first use."""
    torch.set_num_threads(1)
    torch.cuda.set_device(DEVICE)
    store = dist.FileStore(f"{rendezvous.name}/{size}", size)
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=size, device_id=DEVICE if size == 4 else None)


def new_model():
    torch.manual_seed(0)
    layers = [nn.Linear(32, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)]
    return nn.Sequential(*layers).to(DEVICE)


def train(model, rank):
    inputs = torch.randn(STEPS * BATCH, 32, generator=torch.Generator().manual_seed(rank))
    data = TensorDataset(inputs, inputs[:, :3].sin() + inputs[:, 3:6])
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for x, y in DataLoader(data, BATCH, num_workers=2, multiprocessing_context="fork"):
        loss = nn.functional.mse_loss(model(x.to(DEVICE)), y.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2, losses
    return losses


def train_both(rank, size):
    losses = {"DDP": train(nn.parallel.DistributedDataParallel(new_model()), rank)}
    model, mesh = new_model(), init_device_mesh(DEVICE.type, (size,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return losses | {"FSDP2": train(model, rank)}


def filled(count, value):
    return torch.full((count,), float(value), device=DEVICE)


def check_subgroups(rank, size):
    for members in (range(0, size, 2), range(1, size, 2), range(size - 2, size)):
        group = dist.new_group(list(members))
        if rank in members:
            data = filled(1000, rank + 1)
            dist.all_reduce(data, group=group)
            assert_close(data, filled(1000, sum(members) + len(members)))


def check_uneven_exchange(rank, size):
    def count(sender, receiver):
        return (sender + 2 * receiver) % 3 * 4001

    sent = [filled(count(rank, peer), 10 * rank + peer) for peer in range(size)]
    expected = [filled(count(peer, rank), 10 * peer + rank) for peer in range(size)]
    received = torch.zeros_like(torch.cat(expected))
    dist.all_to_all_single(received, torch.cat(sent), [len(t) for t in expected], [len(t) for t in sent])
    assert_close(received, torch.cat(expected))
    even = filled(size, 0)
    dist.all_to_all_single(even, filled(size, rank))
    assert even.tolist() == list(range(size))


def check_transfers(rank, size):
    after, before, received = (rank + 1) % size, (rank - 1) % size, filled(300_000, -1)
    batch = [dist.P2POp(dist.isend, filled(300_000, rank), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(received, filled(300_000, before))
    if rank == 0:
        dist.send(filled(300_000, 42), 1)
    elif rank == 1:
        dist.recv(received, 0)
        assert_close(received, filled(300_000, 42))


def check_the_rest(rank, size):
    data, objects = filled(1000, 1), [None] * size
    dist.all_reduce(data, dist._make_nccl_premul_sum(float(rank)), async_op=True).wait()
    assert_close(data, filled(1000, sum(range(size))))
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * peer for peer in range(size)]
    dist.barrier()


def check_graph(size):
    data, graph = filled(10_000, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
        data += 1
        dist.all_reduce(data, async_op=True).wait()
    for start in range(3):
        data.fill_(start)
        graph.replay()
        dist.all_reduce(data, dist.ReduceOp.MAX)
        assert_close(data, filled(10_000, (start * size + 1) * size))


def training(rank, world):
    join(rank, world.size)
    losses = train_both(rank, world.size)
    assert not uses_shoal()
    dist.destroy_process_group()
    return losses


def everything(rank, world):
    size = world.size
    join(rank, size)
    losses = train_both(rank, size)
    assert uses_shoal()
    for check in (check_subgroups, check_uneven_exchange, check_transfers, check_the_rest):
        check(rank, size)
    check_graph(size)
    dist.destroy_process_group()
    return losses


def killing(rank, world):
    join(rank, world.size)
    data = filled(1000, 0)
    try:
        for step in range(1000):
            if (rank, step) == (1, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(data)
            data.cpu()
    except RuntimeError as error:
        return str(error)
    return "no error"


def holds(tensor, value):
    """Allocates nothing of the tensor's size."""
    return tensor.min().item() == tensor.max().item() == value


def leave(world):
    assert uses_shoal()
    torch.cuda.synchronize()
    world.barrier.wait()
    dist.destroy_process_group()


def product_ms(matrix):
    def batch():
        started = time.perf_counter()
        for _ in range(10):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()
        return (time.perf_counter() - started) * 100

    time.sleep(0.3)  # each measurement starts on a rested GPU, whose clock drops under load
    return statistics.median(batch() for _ in range(7))


def pending_receives(rank, world):
    """A pipeline stage posts receives on three communicators, and computes. Only then does its peer send."""
    join(rank, world.size)
    groups = [dist.new_group() for _ in range(3)]
    tensors = [filled(16 * MIB, 0) for _ in groups]
    for tensor, group in zip(tensors, groups, strict=True):  # which connects them
        (dist.send if rank else dist.recv)(tensor, 1 - rank, group=group)
    for number, tensor in enumerate(tensors, 1):
        tensor.fill_(rank * number)
    torch.cuda.synchronize()
    world.barrier.wait()
    if rank == 0:
        matrix = torch.randn(8192, 8192, device=DEVICE, dtype=torch.bfloat16)
        product_ms(matrix)
        before = product_ms(matrix)
        receives = [dist.irecv(tensor, 1, group=group) for tensor, group in zip(tensors, groups, strict=True)]
        beside = product_ms(matrix)
        assert not any(receive.is_completed() for receive in receives)
        world.barrier.wait()
        for receive in receives:
            receive.wait()
        torch.cuda.synchronize()
        after = product_ms(matrix)
        print(f"a product takes {before:.2f} ms before the receives, {beside:.2f} beside them and {after:.2f} after")
        print(f"they slow it by {2 * beside / (before + after) - 1:.1%}")
    else:
        world.barrier.wait()
        for tensor, group in zip(tensors, groups, strict=True):
            dist.send(tensor, 0, group=group)
    assert all(holds(tensor, number) for number, tensor in enumerate(tensors, 1))
    leave(world)


def free_then_allocate(rank, world):
    """On a full GPU the allocator frees its cache and tries again at once, while the peer waits in a call."""
    join(rank, world.size)
    buckets = [torch.ones(GIB, dtype=torch.uint8, device=DEVICE) for _ in range(3)]
    for _ in range(3):
        for i in range(len(buckets)):  # no name may keep a bucket alive
            dist.all_reduce(buckets[i])
        torch.cuda.synchronize()
        time.sleep(0.2)
    assert all(holds(bucket, 8) for bucket in buckets)
    dist.barrier()
    world.barrier.wait()
    if rank == 0:
        filler = torch.empty(torch.cuda.mem_get_info()[0] - GIB, dtype=torch.uint8, device=DEVICE)
        buckets.clear()
        torch.empty(3 * GIB, dtype=torch.uint8, device=DEVICE)
        assert torch.cuda.memory_stats()["num_alloc_retries"] > 0
        del filler
    dist.barrier()
    leave(world)


def register_by_hand(tensor):
    """Returns the function that undoes it."""
    nccl, handle = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
    comm = ctypes.c_void_p(dist.group.WORLD._get_backend(DEVICE)._comm_ptr())
    address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    assert nccl.ncclCommRegister(comm, address, size, ctypes.byref(handle)) == 0
    return lambda: nccl.ncclCommDeregister(comm, handle)


def allocator_hook(rank, world):
    """Makes six large calls, on one tensor that is older than the communicator and one that is younger."""
    join(rank, world.size)
    tensors = [filled(32 * MIB, rank + 1)]
    dist.all_reduce(filled(1000, 0))
    torch.cuda.synchronize()
    tensors.append(filled(32 * MIB, rank + 1))
    # With expandable segments PyTorch turns its hook off, so a program has to register such memory itself.
    expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert expandable == os.environ["PYTORCH_CUDA_ALLOC_CONF"].endswith("True")
    undo = [register_by_hand(tensor) for tensor in tensors if expandable]
    world.barrier.wait()
    for _ in range(3):
        for i in range(len(tensors)):  # no name may keep a tensor alive
            dist.all_reduce(tensors[i])
    assert all(holds(tensor, 12) for tensor in tensors)

    size = sum(tensor.nbytes for tensor in tensors)
    for turn in range(world.size):  # one at a time, since free memory is counted for the whole device
        world.barrier.wait()
        if turn == rank:
            before = torch.cuda.mem_get_info()[0]
            assert not any(deregister() for deregister in undo)
            tensors.clear()
            torch.cuda.empty_cache()
            freed = torch.cuda.mem_get_info()[0] - before
            print(f"rank {rank} got {freed / MIB:.0f} MiB back for {size / MIB:.0f}", flush=True)
            assert freed >= 0.9 * size
    leave(world)


def capture_then_abort(rank, world):
    """The allocator's hook registers a segment during a capture, and deregisters one under a call that hangs."""
    join(rank, world.size)
    dist.all_reduce(filled(1000, 0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = filled(8 * MIB, rank + 1)
        dist.all_reduce(captured)
    graph.replay()
    assert holds(captured, 3) and uses_shoal()
    del graph

    stuck = filled(8 * MIB, 0)
    dist.all_reduce(stuck)
    torch.cuda.synchronize()
    world.barrier.wait()
    if rank == 0:
        dist.all_reduce(stuck, async_op=True)
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
    world.barrier.wait()
    if rank == 1:
        dist.distributed_c10d._abort_process_group()


CASES = {
    "pending-receives": pending_receives,
    "free-then-allocate": free_then_allocate,
    "allocator-hook": allocator_hook,
    "capture-then-abort": capture_then_abort,
}


def main(command, path=None):
    if command in CASES:
        launch(2, CASES[command])
    elif command != "kill":
        function = {"train": training, "all": everything}[command]
        runs = {f"rank {r} of {size}": run for size in SIZES for r, run in enumerate(launch(size, function))}
        Path(path).write_text(json.dumps({f"{name}, {who}": run[name] for who, run in runs.items() for name in run}))
    else:
        for size in SIZES:
            errors = [error for error in launch(size, killing, victim=1) if error is not None]
            print(errors[0])
            assert all(re.search(r"Last error:.*\brank 1\b", error, re.DOTALL) for error in errors), errors


main(*sys.argv[1:])
