"""The Torchcomms backend. `torchcomms.new_comm("shoal", ...)` imports it through an entry point."""

import functools
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchcomms
from torch import Tensor

from shoal import Error
from shoal.torch._batch import Batch
from shoal.torch._communicators import CPU, Communicators
from shoal.torch._elements import REDUCTIONS, Reduction
from shoal.torch._options import Options
from shoal.torch._work import Work, nanoseconds

__all__: list[str] = []

_Tensors = Sequence[Tensor]

# In the order that Torchcomms tries them.
_RANK_AND_SIZE = (
    ("TORCHCOMM_RANK", "TORCHCOMM_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
)


class _Backend(torchcomms.TorchCommBackend):  # type: ignore[misc]
    def init(self, device: torch.device, name: str, options: Any) -> None:
        rank, size = _rank_and_size()
        store = options.store or _launcher_store(rank, size, options.timeout)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % max(torch.cuda.device_count(), 1))
        self._join(store, rank, size, device, name, options, Options())

    def split(self, ranks: list[int], name: str, options: Any) -> "_Backend | None":
        comms = self._comms
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < comms.size for rank in ranks):
            raise Error(f"the split's ranks are {ranks}; name ranks from 0 to {comms.size - 1}, each once")
        if not ranks:
            return None
        if comms.rank not in ranks:
            raise Error(f"Current rank {comms.rank} is not included in {ranks}; pass its own group's ranks, or none")
        child = _Backend()
        store = dist.PrefixStore(f"split from {ranks[0]}", comms.store)
        child._join(store, ranks.index(comms.rank), len(ranks), self._device, name, options, comms.options)
        return child

    def _join(
        self, store: dist.Store, rank: int, size: int, device: torch.device, name: str, options: Any, base: Options
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise Error(f"the device is {device}; use cpu or cuda")
        self._device, self._name = CPU if device.type == "cpu" else device, name
        timeout = nanoseconds(options.timeout or dist.default_pg_timeout)
        self._comms = Communicators(
            dist.PrefixStore(name, store), rank, size, timeout, _from_hints(options.hints, base)
        )
        if self._device != CPU:
            self._comms.connect(device)

    def finalize(self) -> None:
        self._comms.close()

    def get_rank(self) -> int:
        return self._comms.rank

    def get_size(self) -> int:
        return self._comms.size

    def get_backend_name(self) -> str:
        return "shoal"

    def get_comm_name(self) -> str:
        return self._name

    def send(self, tensor: Tensor, peer: int, async_op: bool) -> Work | None:
        return self._do(Batch.send, async_op, tensor, peer)

    def recv(self, tensor: Tensor, peer: int, async_op: bool) -> Work | None:
        return self._do(Batch.recv, async_op, tensor, peer)

    def broadcast(self, tensor: Tensor, root: int, async_op: bool) -> Work | None:
        return self._do(Batch.broadcast, async_op, tensor, root)

    def all_reduce(self, tensor: Tensor, op: Any, async_op: bool) -> Work | None:
        return self._do(Batch.all_reduce, async_op, tensor, _reduction(op))

    def reduce(self, tensor: Tensor, root: int, op: Any, async_op: bool) -> Work | None:
        return self._do(Batch.reduce, async_op, tensor, root, _reduction(op))

    def all_gather(self, outputs: _Tensors, tensor: Tensor, async_op: bool) -> Work | None:
        return self._do(Batch.all_gather, async_op, outputs, tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, async_op: bool) -> Work | None:
        return self._do(Batch.all_gather_single, async_op, output, tensor)

    def reduce_scatter(self, output: Tensor, inputs: _Tensors, op: Any, async_op: bool) -> Work | None:
        return self._do(Batch.reduce_scatter, async_op, output, inputs, _reduction(op))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Any, async_op: bool) -> Work | None:
        return self._do(Batch.reduce_scatter_single, async_op, output, tensor, _reduction(op))

    all_gather_v = all_gather
    reduce_scatter_v = reduce_scatter

    def all_to_all(self, outputs: _Tensors, inputs: _Tensors, async_op: bool) -> Work | None:
        return self._do(Batch.all_to_all, async_op, outputs, inputs)

    def all_to_all_single(self, output: Tensor, tensor: Tensor, async_op: bool) -> Work | None:
        return self._do(Batch.all_to_all_single, async_op, output, tensor, [], [])

    def all_to_all_v_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], async_op: bool
    ) -> Work | None:
        return self._do(Batch.all_to_all_single, async_op, output, tensor, output_rows, input_rows)

    def scatter(self, output: Tensor, inputs: _Tensors, root: int, async_op: bool) -> Work | None:
        return self._do(Batch.scatter, async_op, output, inputs, root)

    def gather(self, outputs: _Tensors, tensor: Tensor, root: int, async_op: bool) -> Work | None:
        return self._do(Batch.gather, async_op, outputs, tensor, root)

    def barrier(self, async_op: bool) -> Work | None:
        return self._do(Batch.barrier, async_op, self._device)

    def _do(self, add: Any, async_op: bool, *arguments: object) -> Work | None:
        batch = self._comms.batch()
        add(batch, *arguments)
        # Torchcomms completes a Python backend's future only in wait, which DDP on the CPU never calls.
        asynchronous = async_op and (batch.device != CPU or batch.only_transfers())
        work = self._comms.launch(batch, asynchronous)
        return work if asynchronous else None


def _reduction(op: Any) -> Reduction:
    if op.type.name not in REDUCTIONS:
        raise Error(f"Torchcomms hides the factor of {op.type.name} from Python backends; scale the tensor, then sum")
    return REDUCTIONS[op.type.name]


def _from_hints(hints: dict[str, str], base: Options) -> Options:
    compression: Any = hints.get("compression", base.compression)
    least: Any = hints.get("compression_min_bytes", base.compression_min_bytes)
    return Options(compression=compression, compression_min_bytes=int(least) if str(least).isdecimal() else least)


def _rank_and_size() -> tuple[int, int]:
    for rank, size in _RANK_AND_SIZE:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    raise Error("the rank is unknown; start the program with torchrun, or set RANK and WORLD_SIZE")


def _launcher_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    if size == 1:
        return dist.HashStore()
    return _store_at(os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), rank, size, timeout)


@functools.cache
def _store_at(address: str | None, port: str | None, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Kept for good: rank 0 may be its server, and others may already be making their next communicator."""
    if not address or not port:
        raise Error("there is no store; start the program with torchrun, set MASTER_ADDR and MASTER_PORT, or pass one")
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    return dist.PrefixStore("torchcomms", store)


torchcomms.register_backend("shoal", _Backend)
