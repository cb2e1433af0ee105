"""Dispatch and combine as they are written in PyTorch. Each takes tokens, expert IDs and weights, and returns the
rows, their counts, and the combined tokens for experts that change nothing."""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

Result = tuple[Tensor, Tensor, Tensor]


def gather_rows(source: Tensor, order: Tensor, top_k: int, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a token for each entry of the order, up to the last end, and each entry's row, or -1."""
    if source.is_cuda:
        import kernels

        return kernels.gather_rows(source, order, top_k, ends)
    count = int(ends[-1])
    places = torch.full_like(order, -1).scatter_(0, order[:count], torch.arange(count))
    return source.index_select(0, order[:count] // top_k), places


def add_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Adds each token's rows times its weights, in float32."""
    if rows.is_cuda:
        import kernels

        return kernels.add_rows(rows, places, weights)
    present = places.view_as(weights) >= 0
    counts = present.sum(1)
    return torch.nn.functional.embedding_bag(
        places[present.view(-1)],
        rows,
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=weights[present].to(rows.dtype),
    )


def gather_and_scatter(group: dist.ProcessGroup, experts: int, device: torch.device) -> Callable[..., Result]:
    """Every rank gets all tokens, and picks its own. It never waits for the GPU, so a graph can hold it."""
    ranks, local = group.size(), experts // group.size()
    keys = torch.full((experts,), local, dtype=torch.int16, device=device)
    keys[group.rank() * local :][:local] = torch.arange(local)
    bounds = torch.arange(local + 1, dtype=torch.int16, device=device)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Result:
        gathered = [own.new_empty(ranks * own.shape[0], own.shape[1]) for own in (x, ids, weights)]
        with dist._coalescing_manager(group) if x.is_cuda else contextlib.nullcontext():
            for everyone, own in zip(gathered, (x, ids, weights), strict=True):
                dist.all_gather_into_tensor(everyone.view(torch.uint8), own.view(torch.uint8), group)
        sorted_keys, order = keys[gathered[1].view(-1)].sort(stable=True)
        starts = torch.searchsorted(sorted_keys, bounds)
        rows, places = gather_rows(gathered[0], order, ids.shape[1], starts)
        out = torch.empty_like(x)
        dist.reduce_scatter_tensor(out, add_rows(rows, places, gathered[2]), group=group)
        return rows, starts.diff(), out

    return run


def sort_and_exchange(group: dist.ProcessGroup, experts: int, device: torch.device) -> Callable[..., Result]:
    """Sends a row for each entry. The host must read the counts, so no graph can hold it."""
    ranks, local = group.size(), experts // group.size()
    bounds = torch.arange(experts + 1, dtype=torch.int16, device=device)
    keys = bounds[:local].repeat(ranks)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Result:
        sorted_ids, order = ids.view(-1).to(torch.int16).sort(stable=True)
        starts = torch.searchsorted(sorted_ids, bounds)
        counts = starts.new_empty(2, experts)
        torch.diff(starts, out=counts[0])
        dist.all_to_all_single(counts[1], counts[0], group=group)
        sent, places = gather_rows(x, order, ids.shape[1], starts)
        sends, receives = counts.view(2, ranks, local).sum(2).tolist()
        received = x.new_empty(sum(receives), x.shape[1])
        dist.all_to_all_single(received, sent, receives, sends, group)
        by_expert = keys.repeat_interleave(counts[1], output_size=len(received)).argsort(stable=True)
        everything = starts.new_full((1,), len(received))
        rows, by_rank = gather_rows(received, by_expert, 1, everything)
        dist.all_to_all_single(sent, gather_rows(rows, by_rank, 1, everything)[0], sends, receives, group)
        return rows, counts[1].view(ranks, local).sum(0), add_rows(sent, places, weights)

    return run
