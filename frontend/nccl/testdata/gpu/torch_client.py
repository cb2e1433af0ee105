"""Uses PyTorch's nccl backend. Run it with the library preloaded.

torch_client.py train FILE    trains, and writes the losses; this is for NCCL itself
torch_client.py all FILE      does the same, and uses the rest of the backend
torch_client.py kill          kills a rank; not under MPS, whose other clients may not survive that
"""

import json
import os
import re
import signal
import sys
import tempfile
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


def main(command, path=None):
    if command != "kill":
        function = {"train": training, "all": everything}[command]
        runs = {f"rank {r} of {size}": run for size in SIZES for r, run in enumerate(launch(size, function))}
        Path(path).write_text(json.dumps({f"{name}, {who}": run[name] for who, run in runs.items() for name in run}))
    else:
        for size in SIZES:
            errors = [error for error in launch(size, killing, victim=1) if error is not None]
            print(errors[0])
            assert all(re.search(r"Last error:.*\brank 1\b", error, re.DOTALL) for error in errors), errors


main(*sys.argv[1:])
