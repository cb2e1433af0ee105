"""The `torch.distributed` backend. Import it, then call `init_process_group("shoal")`."""

from typing import Any

import torch
import torch.distributed as dist

from shoal import Error
from shoal._extension import Extension
from shoal.torch import _flight_recorder, _gloo_only
from shoal.torch._epilogue import all_reduce_rms_norm
from shoal.torch._experts import Dispatched, Experts, Routing
from shoal.torch._options import Options

__all__ = [
    "Dispatched",
    "Experts",
    "Options",
    "Routing",
    "all_reduce_rms_norm",
    "fp8_compress_hook",
    "int8_compress_hook",
]

_NAME = "shoal"
_EXTENSION = Extension("shoal_torch", "torch/c10d")


def fp8_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook that averages gradients as block-scaled FP8. The state is a Shoal group, or None for the default."""
    return _average(process_group, bucket.buffer(), _EXTENSION.load().COMPRESS_FP8)


def int8_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As fp8_compress_hook, with block-scaled INT8."""
    return _average(process_group, bucket.buffer(), _EXTENSION.load().COMPRESS_INT8)


def _average(group: dist.ProcessGroup | None, tensor: torch.Tensor, compression: int) -> torch.futures.Future[Any]:
    backend = _backend_of(group, tensor.device)
    if backend is None:
        raise Error('the hook needs a Shoal group as its state; pass one from new_group(backend="shoal")')
    return backend.average(tensor, compression).get_future().then(lambda ended: ended.value()[0])


def _backend_of(group: dist.ProcessGroup | None, device: torch.device) -> Any:
    """Returns None unless Shoal serves the group's tensors on that device."""
    group = group or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup) or torch.device(device.type) not in group._device_types:
        return None
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if backend.name() == _NAME and isinstance(backend, _EXTENSION.load().Backend) else None


def _create(given: Any, options: object, *more_settings: str) -> Any:
    """Another backend's options have nothing for Shoal, and a program that was written for it may pass them."""
    if not isinstance(options, Options | torch._C._distributed_c10d.Backend.Options | None):
        raise Error(f"pg_options is a {type(options).__name__}; pass a shoal.torch.Options, or nothing")
    settings = options._settings() if isinstance(options, Options) else getattr(options, "settings", [])
    backend = _EXTENSION.load(lambda: given.store).Backend(
        given.store,
        given.group_rank,
        given.group_size,
        given.timeout,
        given.group_id,
        given.global_ranks_in_group,
        [*settings, *more_settings],
    )
    _flight_recorder.follow(_EXTENSION.load(), backend, getattr(given, "process_group", None))
    return backend


def _create_group(given: Any, options: object) -> Any:
    """Returns a whole group where it can, because PyTorch's own would go by the name `custom`."""
    backend = _create(given, options)
    if not _needs_no_other_backend(given):
        return backend
    group = _EXTENSION.load().named_group(given.process_group, backend)
    _flight_recorder.follow(_EXTENSION.load(), backend, group)
    return group


def _needs_no_other_backend(given: Any) -> bool:
    """PyTorch asks for one device's backend after another, and from version 2.14 shows the group that it has begun.

    That bears the name of the GPU's backend, unless it is bound to the CPU. If the name is a plugin's and the CPU comes
    first, PyTorch would give both devices to this backend. The store's prefix tells which device it asks for.
    """
    group = getattr(given, "process_group", None)
    if group is None or group.name() != "custom" or group._device_types:
        return False
    if group.bound_device_id is not None and group.bound_device_id.type == "cpu":
        return False
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # whose checks wrap only a backend
        return False
    key = f"shoal/device/{given.group_rank}"
    given.store.set(key, "1")
    for_cpu: bool = dist.PrefixStore("cpu/", group.get_group_store()).check([key])
    given.store.delete_key(key)
    return for_cpu


def _register() -> None:
    """From version 2.14 PyTorch calls this itself, through an entry point."""
    if _NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(_NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
        if torch.__version__ < (2, 14):
            _gloo_only.open_monitored_barrier(lambda group: _backend_of(group, torch.device("cpu")) is not None)


_register()
