"""Shoal, through the calls that its plugins make."""

from collections.abc import Iterator

import shoal.torch
import torch
from contender import Contender, Operands, Place


def contenders(place: Place) -> Iterator[Contender]:
    backend = place.shoal._get_backend(torch.device(place.device))
    backend.sum_into(*torch.zeros(2, 1, device=place.device))  # connects

    def all_reduce(o: Operands) -> None:
        backend.sum_into(o.summed, o.x)

    def fused(o: Operands) -> None:
        shoal.torch.all_reduce_rms_norm(
            o.x, o.residual, o.weight, o.eps, group=place.shoal, out=o.normed, residual_out=o.residual_out
        )

    yield Contender("shoal", all_reduce, fused)
    if place.device == "cuda":
        memory = torch.empty(place.memory_bytes, dtype=torch.uint8, device="cuda")
        backend.register_tensor(memory)
        yield Contender("shoal-registered", all_reduce, fused, memory)
