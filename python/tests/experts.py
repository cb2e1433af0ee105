"""Dispatch and combine. The Go tests check their arithmetic bit for bit."""

import argparse
import runpy
import sys
from functools import partial
from pathlib import Path

import shoal.torch
import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, failing, only_on, same, spare_group
from torch.utils.checkpoint import checkpoint

CHECKOUT = Path(__file__).parents[2]
LOCAL, TOP_K, HIDDEN, MAX_TOKENS = 3, 2, 128, 9


def make(dtype=torch.float32, **more):
    shapes = {"experts": LOCAL * SIZE, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MAX_TOKENS}
    return shoal.torch.Experts(**shapes, dtype=dtype, device=DEVICE, **more)


def draw(rank, seed=0):
    """Rank 1 has no tokens, and some entries are dropped. Small integers keep every sum exact."""
    random, tokens = torch.Generator().manual_seed(100 * seed + rank), 0 if rank == 1 else MAX_TOKENS - rank
    x = torch.randint(-4, 5, (tokens, HIDDEN), generator=random).float()
    ids = torch.randint(-1, LOCAL * SIZE, (tokens, TOP_K), generator=random)
    return x.to(DEVICE), ids.to(DEVICE), torch.randint(1, 4, ids.shape, generator=random).float().to(DEVICE)


def wanted_rows(seed=0):
    x, ids, _ = (torch.cat(parts) for parts in zip(*(draw(rank, seed) for rank in range(SIZE)), strict=True))
    return [x[(ids == RANK * LOCAL + expert).nonzero()[:, 0]] for expert in range(LOCAL)]


def layer(experts, x, ids, weights):
    """Expert e multiplies by e + 1."""
    dispatched = experts.dispatch(x, ids)
    places = torch.arange(experts.max_rows, device=DEVICE)
    factors = (places[:, None] >= dispatched.counts.cumsum(0)).sum(1, keepdim=True) + RANK * LOCAL + 1
    return experts.combine(dispatched.rows * factors, weights, dispatched.routing)


def plain_layer(x, ids, weights):
    return x * ((ids + 1) * (1 if weights is None else weights)).sum(1, keepdim=True)


def test_rows_are_grouped_by_expert():
    for dtype in torch.bfloat16, torch.float16:
        x, ids, _ = draw(RANK)
        dispatched, wanted = make(dtype).dispatch(x.to(dtype).T.contiguous().T, ids.int()), wanted_rows()
        assert dispatched.counts.tolist() == [len(rows) for rows in wanted] and dispatched.scales is None
        same(dispatched.rows[: sum(map(len, wanted))], torch.cat(wanted).to(dtype))


def test_fp8():
    x, ids, _ = draw(RANK)
    experts, wanted = make(), torch.cat(wanted_rows())
    for dtype in torch.float8_e4m3fn, torch.float8_e4m3fnuz:
        dispatched = experts.dispatch(x, ids, out_dtype=dtype)
        scales = wanted.cpu().abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        same(dispatched.scales[: len(wanted)].cpu(), scales)
        same(dispatched.rows[: len(wanted)].cpu().float(), (wanted.cpu() * (1 / scales)).to(dtype).float())
    with failing("invalid", "no gradient"):
        experts.dispatch(x.requires_grad_(), ids, out_dtype=torch.float8_e4m3fn)


def check_gradients(run, with_weights=True):
    x, ids, weights = draw(RANK)
    leaves = [x.requires_grad_(), weights.requires_grad_()][: 1 + with_weights]
    weights = weights if with_weights else None
    got, want = (f(f(x, ids, weights) % 3, ids.flip(1), weights) for f in (run, plain_layer))
    same(got, want)
    same(*(torch.autograd.grad(out, leaves, x.detach()) for out in (got, want)))


def test_gradients_through_two_layers():
    experts = make()
    for with_weights in True, False:
        check_gradients(lambda *batch: layer(experts, *batch), with_weights)


def test_compiled():
    experts = make()
    check_gradients(torch.compile(lambda *batch: layer(experts, *batch), backend="aot_eager", fullgraph=True))


def test_compiled_calls_stay_if_one_rank_has_no_use_for_them():
    """Inductor treats the empty result of a rank without tokens in the same way, but takes too long for a test."""
    experts, batch = make(), draw(RANK)

    def run(x, ids, weights):
        out = layer(experts, x, ids, weights)
        return out if len(x) else x + 1

    same(torch.compile(run, backend="aot_eager", fullgraph=True)(*batch), plain_layer(*batch))


def test_compiled_with_a_checkpoint():
    run = partial(checkpoint, partial(layer, make()), use_reentrant=False)
    check_gradients(torch.compile(lambda *batch: run(*batch), backend="aot_eager", fullgraph=True))


def test_spare_rows_are_zero_for_tokens_without_a_gradient():
    experts, (x, ids, _) = make(), draw(RANK)
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaNs
    plain, scaled = (experts.dispatch(x, ids, out_dtype=dtype) for dtype in (None, torch.float8_e4m3fn))
    torch.use_deterministic_algorithms(False)
    used = int(plain.counts.sum())
    assert used < experts.max_rows
    for tensor in plain.rows, scaled.rows.view(torch.uint8), scaled.scales:
        assert not tensor[used:].any()


def test_a_graph_replays_with_new_routing():
    only_on("cuda")
    experts, batch, graph = make(), draw(RANK), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(experts, *batch)
    for seed in range(1, 4):
        for kept, new in zip(batch, draw(RANK, seed), strict=True):
            kept.copy_(new)
        graph.replay()
        same(out, plain_layer(*batch))


def test_registered_outputs():
    experts, (x, ids, weights) = make(), draw(RANK)
    outputs = torch.empty(experts.max_rows, HIDDEN, device=DEVICE)
    experts.register(outputs)
    dispatched = experts.dispatch(x, ids)
    got = experts.combine(outputs.copy_(dispatched.rows), weights, dispatched.routing)
    same(got, x * (weights * (ids >= 0)).sum(1, keepdim=True))


def test_bad_arguments():
    experts = make()
    x, ids, _ = draw(0)
    with failing("invalid", r"expert IDs has the shape \[9, 1\]; give it the shape \[9, 2\]"):
        experts.dispatch(x, ids[:, :1])
    with failing("invalid", "tokens has 1152 x float16; pass 1152 x float32"):
        experts.dispatch(x.half(), ids, out_dtype=torch.float32)
    with failing("invalid", "take no Double"):
        make(torch.float64)
    experts.close()
    with failing("invalid", "closed"):
        experts.dispatch(x, ids)
    with spare_group() as group:
        experts = make(group=group)
        with failing("invalid", "rank 0 .* token 0 names expert 99"):
            while True:  # on a GPU, a later call reports it
                experts.dispatch(x, torch.full_like(ids, 99) if RANK == 0 else ids)
        group.abort()


def test_the_example():
    runpy.run_path(str(CHECKOUT / "examples/experts/layer.py"))["compare"](DEVICE)


def test_the_benchmarks_rivals_agree():
    only_on("cpu")
    sys.path.append(str(CHECKOUT / "bench/experts"))
    flags = argparse.Namespace(cpu=True, hidden=128, experts=4 * SIZE, top_k=3, turns=1)
    times = runpy.run_path(str(CHECKOUT / "bench/experts/compare.py"))["compare"](200, flags, dist.group.WORLD, DEVICE)
    assert times.keys() >= {"shoal", "all-gather", "all-to-all", "copy floor"}
