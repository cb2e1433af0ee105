"""A program written for Gloo. It imports nothing of Shoal's, and runs under `shoal run --gloo -- torchrun`."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert "shoal.torch" not in sys.modules, "the backend was loaded before any group needed it"


def check(group):
    tensor = torch.full((4,), float(rank))
    dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
    assert tensor.tolist() == [(size - 1) / 2] * 4
    assert type(group._get_backend(torch.device("cpu"))).__module__.startswith(("shoal", "_shoal"))
    assert group.name() != "gloo", "DDP would cast the backend to Gloo's class"
    assert "cpu:gloo" in dist.get_backend_config(group)
    dist.barrier(group)


def train():
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model(torch.full((1, 2), float(rank))).backward()
    assert model.module.weight.grad.tolist() == [[(size - 1) / 2] * 2]


def transfer_with_tags():
    if rank == 0:
        for work in [dist.isend(torch.tensor([tag]), 1, tag=tag) for tag in (7, 8)]:
            work.wait()
    elif rank == 1:
        for tag in 8, 7:
            tensor = torch.tensor([0])
            assert dist.recv(tensor, tag=tag) == 0 and tensor.item() == tag


store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
for backend in ["gloo", "GLOO", "cpu:gloo"] + ([] if torch.cuda.is_available() else [None]):
    dist.init_process_group(backend, store=dist.PrefixStore(str(backend), store), rank=rank, world_size=size)
    for group in dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo"):
        check(group)
    train()
    transfer_with_tags()
    if backend == "gloo":
        assert dist.get_backend() == dist.Backend.GLOO
        dist.monitored_barrier(timeout=timedelta(seconds=60))
    dist.barrier()
    dist.destroy_process_group()

del os.environ["SHOAL_SOCKET_IFNAME"]
os.environ["SHOAL_SHM_DISABLE"] = "1"  # ranks of one host would need no interface
try:
    dist.init_process_group("gloo", store=dist.PrefixStore("interface", store), rank=rank, world_size=size)
except RuntimeError as error:
    assert "shoal: " in str(error) and os.environ["GLOO_SOCKET_IFNAME"] in str(error), error
else:
    raise AssertionError("GLOO_SOCKET_IFNAME, which names no interface, had no effect")
print(f"ok rank {rank}")
