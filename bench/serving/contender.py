"""The interface between the benchmark and a library. A library's module has a function `contenders(place)`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

OPERANDS = 5  # the matrices of Operands


@dataclass(frozen=True)
class Place:
    """A rank's place in a group. All its ranks call `contenders` together, with the device already current."""

    rank: int
    ranks: int
    group: dist.ProcessGroup  # Gloo's, for exchanging handles
    shoal: dist.ProcessGroup
    device: str
    capacity: int  # the most elements in a call

    @property
    def memory_bytes(self) -> int:
        return OPERANDS * self.capacity * 2


@dataclass(frozen=True)
class Operands:
    """Contiguous bfloat16 matrices of rows by hidden size, and a row of weights. Only a call in place changes `x`."""

    x: Tensor
    summed: Tensor
    residual: Tensor
    residual_out: Tensor
    normed: Tensor
    weight: Tensor
    eps: float = 1e-5


@dataclass(frozen=True)
class Contender:
    """One setting of a library. Its calls go on the current stream, and must bear capture in a graph."""

    name: str

    all_reduce: Callable[[Operands], object]
    """Sums `x` over the ranks into `summed`."""

    fused: Callable[[Operands], object] | None = None
    """Adds that sum and `residual` into `residual_out`, and puts its RMSNorm into `normed`."""

    memory: Tensor | None = None
    """`place.memory_bytes` bytes for the operands, which start with `x`. By default they are ordinary tensors."""

    takes: Callable[[int, int], bool] = lambda rows, hidden: True
    """Whether it can run a shape."""

    in_place: bool = False
    """Whether `summed` must be `x`. Every call then changes the next one's input, so one call alone is checked."""


def device_memory(address: int, size: int) -> Tensor:
    """Returns bytes that a library has allocated, as a tensor."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
