"""Subgroups, meshes and a group's options."""

import copy
import os

import shoal.torch
import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, backend_of, failing, only_on, same, since, spare_group, total, values


def test_subgroups():
    for members in [0, SIZE - 1], [1]:
        group = dist.new_group(members)
        if RANK in members:
            assert (dist.get_backend(group), backend_of(group).name(), group.size()) == ("shoal", "shoal", len(members))
            tensor = values(RANK, 9)
            dist.all_reduce(tensor, group=group)
            same(tensor, sum(values(r, 9) for r in members))
            dist.destroy_process_group(group)
            with failing("closed", "closed"):
                group.allreduce([tensor]).wait()


def test_a_group_goes_by_its_backends_name():
    since(2, 14)
    with spare_group() as group:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(DEVICE), process_group=group)
        assert group.name() == model._get_ddp_logging_data()["backend_name"] == dist.get_backend(group) == "shoal"
        assert type(group) is dist.ProcessGroup  # as torch.compile wants it


def test_a_group_of_one_leaves_no_sockets():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        dist.destroy_process_group(dist.new_group([RANK], use_local_synchronization=True))
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_split():
    members = list(range(1, SIZE))
    group = dist.group.WORLD.split_group(members)
    assert (group is not None) == (RANK in members)
    if group:
        tensor = values(RANK, 9)
        group.allreduce([tensor]).wait()
        same(tensor, sum(values(r, 9) for r in members))
        group.shutdown()


def test_a_split_takes_options():
    options = shoal.torch.Options(compression="int8")
    group = dist.group.WORLD.split_group(list(range(SIZE)), opts=options)
    child = group.split_group([RANK])
    for inheritor in group, child:
        assert copy.deepcopy(backend_of(inheritor).options).settings == ["SHOAL_LOW_PRECISION=int8"]
        inheritor.shutdown()


def test_shrinking():
    bound = {"device_id": DEVICE} if DEVICE.type == "cuda" else {}
    for failed in False, True:
        group = dist.new_group(**bound)
        dist.barrier()
        if RANK == 0:
            if failed:
                group.abort()
            dist.barrier()
            dist.destroy_process_group(group)
            # PyTorch names groups by counting them, and the others make one.
            dist.destroy_process_group(dist.new_group([0], use_local_synchronization=True))
            continue
        dist.barrier()
        flags = dist.distributed_c10d.SHRINK_ABORT if failed else dist.distributed_c10d.SHRINK_DEFAULT
        rest, tensor = dist.shrink_group([0], group, flags), values(RANK, 9)
        dist.all_reduce(tensor, group=rest)
        assert (rest.rank(), rest.size()) == (RANK - 1, SIZE - 1)
        same(tensor, total(9) - values(0, 9))
        dist.destroy_process_group(rest)


def test_one_backend_for_each_device():
    mixes = {"cpu:gloo,cuda:shoal": "gloo", "cuda:shoal,cpu:gloo": "gloo", "cpu:shoal,cuda:gloo": "shoal"}
    for config, on_cpu in mixes.items():
        with spare_group(backend=config) as group:
            assert group._get_backend(torch.device("cpu")).name() == on_cpu
            assert group._get_backend(torch.device("cuda")).name() != on_cpu
            for tensor in values(RANK, 9), values(RANK, 9).cpu():
                dist.all_reduce(tensor, group=group)
                same(tensor.to(DEVICE), total(9))


def test_a_group_with_a_device_connects_at_once():
    only_on("cuda")
    with spare_group(device_id=DEVICE) as group:
        assert group.bound_device_id == DEVICE
        tensor = values(RANK, 9)
        if RANK == 0:  # a batch that is the group's first call, and meets a lone receive
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1, group)])[0].wait()
        elif RANK == 1:
            dist.recv(tensor, 0, group)
            same(tensor, values(0, 9))


def test_distributed_tensors():
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    mesh = init_device_mesh(DEVICE.type, (1, SIZE), mesh_dim_names=("one", "all"))["all"]
    tensor = DTensor.from_local(values(RANK, 7, 5), mesh, [Partial()])
    same(tensor.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).full_tensor(), total(7, 5))


def test_bad_options():
    with failing("invalid", "one of off, fp8"):
        shoal.torch.Options(compression="fp4")
    for least in "1M", "", 0.0, True, False, -1:
        with failing("invalid", "whole number"):
            shoal.torch.Options(compression_min_bytes=least)
    with failing("invalid", "shoal.torch.Options"):
        dist.new_group(pg_options={"compression": "fp8"})
