"""The `torch.distributed` backend. Import it, then call `init_process_group("shoal")`."""

from typing import Any

import torch
import torch.distributed as dist

from shoal import Error, _abi
from shoal.torch._elements import REDUCTIONS
from shoal.torch._group import NAME, Group
from shoal.torch._options import Options

__all__ = ["Options", "fp8_compress_hook", "int8_compress_hook"]


def fp8_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook that averages gradients as block-scaled FP8. The state is a Shoal group, or None for the default."""
    return _average(process_group, bucket.buffer(), _abi.COMPRESS_FP8)


def int8_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As fp8_compress_hook, with block-scaled INT8."""
    return _average(process_group, bucket.buffer(), _abi.COMPRESS_INT8)


def _average(group: dist.ProcessGroup | None, tensor: torch.Tensor, compression: int) -> torch.futures.Future[Any]:
    group = group or dist.group.WORLD
    if not isinstance(group, Group):
        raise Error('the hook needs a Shoal group as its state; pass one from new_group(backend="shoal")')
    batch = group.comms.batch()
    batch.compression = compression
    batch.all_reduce(tensor, REDUCTIONS["AVG"])
    return group.comms.launch(batch, asynchronous=True).get_future().then(lambda ended: ended.value()[0])


def _create(given: Any, options: object) -> Group:
    return Group(given.store, given.group_rank, given.group_size, given.timeout, options)


def _register() -> None:
    """From version 2.14 PyTorch calls this itself, through an entry point."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


_register()
