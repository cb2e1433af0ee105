"""Compression is applied where it was asked for, and only there."""

import shoal.torch
import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, same, spare_group, total, values


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


def gaussian(rank):
    return torch.randn(1 << 16, generator=torch.Generator().manual_seed(rank)).to(DEVICE)


def test_compression_of_a_group():
    for compression, bound in ("fp8", 0.04), ("int8", 0.01), ("int6", 0.04), ("int4", 0.16):
        options = shoal.torch.Options(compression=compression, compression_min_bytes=4096)
        with spare_group(pg_options=options) as group:
            large, small = gaussian(RANK), values(RANK, 100) * 1001
            dist.all_reduce(large, group=group)
            dist.all_reduce(small, group=group)
            assert bound / 10 < relative_error(large, sum(map(gaussian, range(SIZE)))) < bound
            same(small, total(100) * 1001)
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                here = gaussian(RANK)[:-7].to(dtype, copy=True)
                on_the_host = here.to("cpu", copy=True)
                dist.all_reduce(here, group=group), dist.all_reduce(on_the_host, group=group)
                same(here.cpu(), on_the_host)


def test_compression_hooks():
    for hook, bound in (shoal.torch.fp8_compress_hook, 0.04), (shoal.torch.int8_compress_hook, 0.01):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1 << 16, 1, bias=False, device=DEVICE))
        model.register_comm_hook(None, hook)
        model(gaussian(RANK)).backward()
        mean = sum(map(gaussian, range(SIZE))) / SIZE
        assert bound / 10 < relative_error(model.module.weight.grad[0], mean) < bound
