"""What both plugins call: Shoal's counterpart of one of an engine's groups."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

import shoal.torch
from shoal.serving.exchange import Exchange, Layer

FLOATS = torch.bfloat16, torch.float16, torch.float32


class Group:
    def __init__(self, beside: dist.ProcessGroup, name: str, device: torch.device, *, invariant: bool = False):
        """The ranks of the engine's group make it together. An invariant one sums a row alike in any batch.

        The name goes into compiled graphs, so it must be the same in every run.
        """
        self.name, self.device = f"shoal:{name}", device
        self.rank, self.size = beside.rank(), beside.size()
        # Not new_group, which would also involve the ranks outside this one.
        store = dist.PrefixStore(self.name, beside.get_group_store())
        given = SimpleNamespace(
            store=store,
            group_rank=self.rank,
            group_size=self.size,
            timeout=dist.default_pg_timeout,
            group_id=self.name,
            global_ranks_in_group=dist.get_process_group_ranks(beside),
        )
        self._backend = shoal.torch._create(given, None, *["SHOAL_BATCH_INVARIANT=1"] * invariant)
        self.process_group = dist.ProcessGroup(store, self.rank, self.size)
        self.process_group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        self.process_group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, self._backend)
        self.process_group._set_group_name(self.name)
        _register_process_group(self.name, self.process_group)
        self._exchanges: dict[Layer, Exchange] = {}
        self.all_reduce(torch.zeros(1, device=device))  # connects, which a captured call cannot do

    def takes(self, x: Tensor) -> bool:
        return bool(x.device.type == self.device.type and x.dtype in FLOATS)

    def all_reduce(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x) if out is None else out
        self._backend.sum_into(out, x)
        return out

    def fuses(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
        """Whether all_reduce_rms_norm takes these."""
        alike = all(t is None or (t.dtype == x.dtype and t.is_contiguous()) for t in (x, residual, weight))
        fits = weight.shape == x.shape[-1:] and (residual is None or residual.dim() == x.dim())
        return self.takes(x) and alike and fits

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, weight_offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm and the new residual, both new tensors."""
        group = self.process_group
        return shoal.torch.all_reduce_rms_norm(x, residual, weight, eps, group=group, weight_offset=weight_offset)

    def exchange(self, layer: Layer) -> Exchange:
        """All ranks call it together, outside a capture. Layers of one shape share their buffers."""
        if layer not in self._exchanges:
            self._exchanges[layer] = Exchange(layer, self.process_group, self.device)
        return self._exchanges[layer]

    def close(self) -> None:
        self._exchanges.clear()
        _unregister_process_group(self.name)
        self._backend.shutdown()
