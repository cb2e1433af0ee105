"""Dispatch and combine in the shape that the engines' kernels for experts take.

Both engines have a path that gathers every token on every rank, with its experts and weights, and then sums the ranks'
outputs. Every kernel supports that path, so this gives a kernel the same. Where it saves enough, a token comes only
to the ranks that hold one of its experts. For `shoal.torch.Experts` each rank then counts as one expert.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions, ReduceScatterOptions

import shoal.torch

# For each rank. Larger batches would need larger buffers, and are left to the engine.
MAX_TOKENS = 256
# Sorting tokens by rank takes about 50 µs more than gathering them, in which a fast link moves this much both ways.
LEAST_SAVED_BYTES = 8 << 20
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
    routing: Any  # that of Experts, or each rank's number of tokens if all were gathered


class Exchange:
    def __init__(self, layer: Layer, group: dist.ProcessGroup, device: torch.device):
        self.layer, self._group, ranks = layer, group, group.size()
        if not self._sorts(ranks * MAX_TOKENS):
            return  # and leave the buffers' memory to the engine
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
        if not self._sorts(total):
            return self._gather([x, expert_ids, weights], tokens)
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
        if not isinstance(routing, list):
            return self._rows.combine(outputs.contiguous(), None, routing)
        sums, options = outputs.new_empty(routing[self._group.rank()], outputs.shape[1]), ReduceScatterOptions()
        options.asyncOp = False
        self._group.reduce_scatter([sums], [list(outputs.split(routing))], options)
        return sums

    def _sorts(self, tokens: int) -> bool:
        """Whether it pays to sort so many tokens, of all ranks together, by the ranks that need them."""
        spared = max(0, 1 - self.layer.top_k / self._group.size())  # the least share of the ranks that a token skips
        return bool(spared * tokens * self.layer.hidden * self.layer.dtype.itemsize >= LEAST_SAVED_BYTES)

    def _gather(self, own: list[Tensor], tokens: list[int]) -> Arrival:
        wholes, options = [part.new_empty(sum(tokens), part.shape[1]) for part in own], AllgatherOptions()
        options.asyncOp = False
        # As bytes they have one type, which a coalesced call needs, and are never compressed.
        outputs, inputs = ([tensor.contiguous().view(torch.uint8) for tensor in side] for side in (wholes, own))
        if min(tokens) == max(tokens):
            self._group.allgather_into_tensor_coalesced(outputs, inputs, options)
        else:
            for output, part in zip(outputs, inputs, strict=True):
                self._group.allgather([list(output.split(tokens))], [part], options)
        rows, expert_ids, weights = wholes
        return Arrival(rows, expert_ids, weights, list(tokens))
