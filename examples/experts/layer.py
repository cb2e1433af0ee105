"""A mixture-of-experts layer whose experts are spread over the ranks, checked against the same layer on one rank.

Usage: torchrun --nproc-per-node 4 layer.py [cpu|cuda]
"""

import sys

import shoal.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

EXPERTS, TOP_K, HIDDEN, INNER, MAX_TOKENS = 16, 4, 64, 128, 48


def route(router: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    scores, ids = router(x).topk(TOP_K)
    return scores.softmax(-1), ids


def parallel_layer(x: Tensor, router: nn.Module, own: nn.ModuleList, exchange: shoal.torch.Experts) -> Tensor:
    weights, ids = route(router, x)
    dispatched = exchange.dispatch(x, ids)
    # A grouped matrix product would take the counts on the device. Reading them here keeps the example short.
    counts = dispatched.counts.tolist()
    rows = dispatched.rows[: sum(counts)].split(counts)
    outputs = torch.cat([expert(part) for expert, part in zip(own, rows, strict=True)])
    return exchange.combine(outputs, weights, dispatched.routing)


def whole_layer(x: Tensor, router: nn.Module, experts: nn.ModuleList) -> Tensor:
    weights, ids = route(router, x)
    outputs = torch.stack([expert(x) for expert in experts], dim=1)
    return (outputs.take_along_dim(ids[..., None], dim=1) * weights[..., None]).sum(1)


def compare(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank draws the whole layer and all batches, for the comparison
    router = nn.Linear(HIDDEN, EXPERTS, bias=False).to(device)
    experts = nn.ModuleList(
        nn.Sequential(nn.Linear(HIDDEN, INNER), nn.SiLU(), nn.Linear(INNER, HIDDEN)) for _ in range(EXPERTS)
    ).to(device)
    batches = [torch.randn(MAX_TOKENS // (r + 1), HIDDEN).to(device).requires_grad_() for r in range(ranks)]
    exchange = shoal.torch.Experts(
        experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS, dtype=torch.float32, device=device
    )
    own = experts[rank * exchange.local_experts :][: exchange.local_experts]
    leaves = [router.weight, batches[rank], *own.parameters()]

    out = parallel_layer(batches[rank], router, own, exchange)
    gradients = torch.autograd.grad(out.square().sum(), leaves)
    dist.all_reduce(gradients[0])  # every rank has a copy of the router

    wanted = whole_layer(torch.cat(batches), router, experts)
    torch.testing.assert_close(out, wanted.split([len(batch) for batch in batches])[rank])
    torch.testing.assert_close(gradients, torch.autograd.grad(wanted.square().sum(), leaves), rtol=1e-4, atol=1e-4)
    exchange.close()
    print(f"rank {rank}: the output and {len(gradients)} gradients match those of the whole layer")


if __name__ == "__main__":
    dist.init_process_group("shoal")
    on_gpu = sys.argv[1:] == ["cuda"]
    if on_gpu:
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    compare(torch.device("cuda" if on_gpu else "cpu"))
    dist.destroy_process_group()
