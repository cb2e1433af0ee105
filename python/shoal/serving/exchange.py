"""Dispatch and combine in the shape that the engines' kernels for experts take.

Both engines have a path that gathers every token on every rank, with its experts and weights, and then sums the ranks'
outputs. Every kernel supports that path. This gives a kernel the same, except that a token comes only to the ranks
that hold one of its experts. So for `shoal.torch.Experts` each rank counts as one expert.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import shoal.torch

# For each rank. Larger batches would need larger buffers, and are left to the engine.
MAX_TOKENS = 256
# A token of shoal.torch.Experts has no more experts, and is a multiple of so many bytes.
MAX_RANKS, ALIGNMENT = 32, 16


@dataclass(frozen=True)
class Layer:
    experts: int  # in equal runs, rank by rank
    top_k: int
    hidden: int
    dtype: torch.dtype

    def can_cross(self, ranks: int) -> bool:
        return ranks <= MAX_RANKS and self.experts % ranks == 0 and self.hidden * self.dtype.itemsize % ALIGNMENT == 0


class Arrival(NamedTuple):
    """A row for each token of all ranks. Those that did not come are last: zeros, for another rank's expert."""

    rows: Tensor
    expert_ids: Tensor
    weights: Tensor
    routing: Any


class Exchange:
    def __init__(self, layer: Layer, group: dist.ProcessGroup, device: torch.device):
        self.layer, ranks = layer, group.size()
        self._per_rank = layer.experts // ranks
        shared = {"experts": ranks, "top_k": ranks, "max_tokens": MAX_TOKENS, "device": device, "group": group}
        self._rows = shoal.torch.Experts(hidden=layer.hidden, dtype=layer.dtype, **shared)
        # A token's experts and weights go the same way, and so arrive in the same order. A second copy aligns them.
        self._copies = 1 + layer.top_k % 2
        self._choices = shoal.torch.Experts(hidden=2 * layer.top_k * self._copies, dtype=torch.float32, **shared)
        self._ranks = torch.arange(ranks, dtype=torch.int32, device=device)
        self._places = torch.arange(ranks * MAX_TOKENS, dtype=torch.int32, device=device)[:, None]
        elsewhere = (group.rank() + 1) % ranks * self._per_rank
        self._no_choice = torch.tensor([elsewhere] * layer.top_k + [0] * layer.top_k, device=device).float()

    def takes(self, x: Tensor, expert_ids: Tensor, tokens: list[int]) -> bool:
        """All ranks answer alike, given the number of tokens that each has."""
        fits = x.shape[1:] == (self.layer.hidden,) and expert_ids.shape[1:] == (self.layer.top_k,)
        return bool(fits and x.dtype == self.layer.dtype and 0 < max(tokens) <= MAX_TOKENS)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor, tokens: list[int]) -> Arrival:
        total, top_k = sum(tokens), self.layer.top_k
        holds = ((expert_ids // self._per_rank).unsqueeze(2) == self._ranks).any(1)
        destinations = torch.where(holds, self._ranks, -1)
        arrived = self._rows.dispatch(x.contiguous(), destinations)
        choices = torch.cat([expert_ids.float(), weights.float()] * self._copies, 1)
        choices = self._choices.dispatch(choices, destinations).rows[:total, : 2 * top_k]
        absent = self._places[:total] >= arrived.counts
        choices = torch.where(absent, self._no_choice, choices)
        return Arrival(
            arrived.rows[:total].masked_fill_(absent, 0),
            choices[:, :top_k].to(expert_ids.dtype),
            choices[:, top_k:].to(weights.dtype).contiguous(),
            arrived.routing,
        )

    def combine(self, outputs: Tensor, routing: Any) -> Tensor:
        """Takes each row's weighted sum over this rank's experts, and returns the whole sums of this rank's tokens."""
        return self._rows.combine(outputs.contiguous(), None, routing)
