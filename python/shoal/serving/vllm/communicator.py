"""The communicator, and the calls through which models bypass it."""
# mypy: allow-subclassing-any

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_tp_group

from shoal.serving import logger
from shoal.serving.group import Group
from shoal.serving.vllm.platform import Builtin

Theirs: Any = pkgutil.resolve_name(Builtin.get_device_communicator_cls())


class ShoalCommunicator(Theirs):
    """vLLM's own backends stay, for the other collectives and for the kernels of particular models."""

    def __init__(self, *arguments: Any, **keywords: Any):
        super().__init__(*arguments, **keywords)
        self.shoal: Group | None = None
        config, tensor_parallel = get_current_vllm_config_or_none(), self.unique_name.startswith("tp:")
        # Micro-batches hand each all-reduce to another stream, and a fused call would pass that by.
        self.fuses = not (config and config.parallel_config.use_ubatching)
        is_elastic = keywords.get("tcp_store_group") is not None
        if is_elastic or self.world_size == 1 or not (tensor_parallel or self.use_all2all):
            return
        self.shoal = Group(self.cpu_group, self.unique_name, self.device, invariant=envs.VLLM_BATCH_INVARIANT)
        if tensor_parallel:
            _replace_fused_calls()
            logger("vllm").info("shoal: serving the all-reduces of %s, on %d ranks", self.unique_name, self.world_size)
        else:
            _replace_dispatch()

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self.shoal and self.shoal.takes(input_):
            return self.shoal.all_reduce(input_)
        return super().all_reduce(input_)

    def destroy(self) -> None:
        if self.shoal:
            self.shoal.close()
            self.shoal = None
        super().destroy()


def fusing_group() -> Group | None:
    """Returns the group that fuses the tensor-parallel all-reduces, if there is one."""
    communicator = get_tp_group().device_communicator
    return communicator.shoal if isinstance(communicator, ShoalCommunicator) and communicator.fuses else None


def _wrap(module: str, name: str, around: Callable[..., Any]) -> None:
    """Has `around` called with the function and its arguments, also from modules that have imported it already."""
    original = getattr(importlib.import_module(module), name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    for path, importer in list(sys.modules.items()):
        if path.startswith("vllm.") and vars(importer).get(name) is original:
            setattr(importer, name, wrapper)


@functools.cache
def _replace_fused_calls() -> None:
    """Models that run without the compiler call these two."""

    def fused(offset: float, theirs: Any, hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        group = fusing_group()
        whole_rows = getattr(norm, "variance_size_override", None) is None
        if group and whole_rows and group.fuses(hidden_states, residual, norm.weight):
            return group.all_reduce_rms_norm(hidden_states, residual, norm.weight, norm.variance_epsilon, offset)
        return theirs(hidden_states, residual, norm)

    for package, name, offset in (
        ("vllm.models.common.ops", "fused_allreduce_rms_norm", 0.0),
        ("vllm.model_executor.layers", "fused_allreduce_gemma_rms_norm", 1.0),
    ):
        _wrap(f"{package}.{name}", name, functools.partial(fused, offset))


@functools.cache
def _replace_dispatch() -> None:
    from shoal.serving.vllm.experts import choose

    _wrap("vllm.model_executor.layers.fused_moe.all2all_utils", "maybe_make_prepare_finalize", choose)
