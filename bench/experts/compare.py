"""Times dispatch plus combine beside two PyTorch versions, on NCCL or with --cpu on Gloo. Start it with torchrun."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import rivals
import shoal.torch
import torch
import torch.distributed as dist
from torch import Tensor

Batch = tuple[Tensor, Tensor, Tensor]
BATCHES = 4  # with different routings, which take turns


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128, 4096], help="for each rank")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--turns", type=int, default=7, help="timings of each contender, whose median counts")
    parser.add_argument("--alone", action="store_true", help="leave out the PyTorch versions")
    return parser.parse_args()


def draw(tokens: int, flags: argparse.Namespace, device: torch.device) -> Batch:
    weights, ids = torch.randn(tokens, flags.experts, device=device).topk(flags.top_k)
    return torch.randn(tokens, flags.hidden, dtype=torch.bfloat16, device=device), ids, weights.softmax(1)


def with_shoal(experts: shoal.torch.Experts, x: Tensor, ids: Tensor, weights: Tensor) -> rivals.Result:
    dispatched = experts.dispatch(x, ids)
    return dispatched.rows, dispatched.counts, experts.combine(dispatched.rows, weights, dispatched.routing)


def with_registered(experts: shoal.torch.Experts, outputs: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As if the experts had written their outputs to a registered tensor."""
    return experts.combine(outputs, weights, experts.dispatch(x, ids).routing)


def check(name: str, got: rivals.Result, want: rivals.Result) -> None:
    count = int(want[1].sum())
    if not (got[1].tolist() == want[1].tolist() and got[0][:count].equal(want[0][:count])):
        raise SystemExit(f"{name} and Shoal deliver different rows")
    torch.testing.assert_close(got[2], want[2], rtol=0.03, atol=0.03)


def repeated(run: Callable[..., object], batches: list[Batch], calls: int, graph: bool) -> Callable[[], object]:
    def run_all() -> None:
        for call in range(calls):
            run(*batches[call % BATCHES])

    run_all()
    if not graph:
        return run_all
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        run_all()
    return partial(torch.cuda.CUDAGraph.replay, captured)


def slowest_seconds(run: Callable[[], object], on_gpu: bool) -> float:
    """The ranks start together, and the last to end counts."""
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    seconds = torch.zeros(1)
    finish()
    dist.all_reduce(seconds)
    start = time.perf_counter()
    run()
    finish()
    dist.all_reduce(seconds.fill_(time.perf_counter() - start), dist.ReduceOp.MAX)
    return float(seconds)


def compare(
    tokens: int, flags: argparse.Namespace, group: dist.ProcessGroup | None, device: torch.device
) -> dict[str, float]:
    """Returns each contender's microseconds."""
    batches, on_gpu = [draw(tokens, flags, device) for _ in range(BATCHES)], not flags.cpu
    make = partial(
        shoal.torch.Experts,
        experts=flags.experts,
        top_k=flags.top_k,
        hidden=flags.hidden,
        max_tokens=tokens,
        dtype=torch.bfloat16,
        device=device,
    )
    experts = make()
    ours = partial(with_shoal, experts)
    # The least traffic reads the tokens and writes their rows, and then does the reverse.
    floor = torch.randn(2, tokens * (flags.top_k + 1), flags.hidden, dtype=torch.bfloat16, device=device)
    contenders: dict[str, tuple[Callable[..., object], bool]] = {
        "shoal": (ours, on_gpu),
        "dispatch alone": (lambda x, ids, _: experts.dispatch(x, ids), on_gpu),
        "as FP8": (lambda x, ids, _: experts.dispatch(x, ids, out_dtype=torch.float8_e4m3fn), on_gpu),
        "copy floor": (lambda *_: floor[0].copy_(floor[1]), on_gpu),
    }
    if on_gpu:
        outputs = ours(*batches[0])[0]
        experts.register(outputs)
        registered = partial(with_registered, experts, outputs)
        torch.testing.assert_close(registered(*batches[0]), ours(*batches[0])[2], rtol=0, atol=0)
        contenders |= {"shoal registered": (registered, True), "shoal eager": (ours, False)}
    if group:
        gathering, sorting = (
            rival(group, flags.experts, device) for rival in (rivals.gather_and_scatter, rivals.sort_and_exchange)
        )
        for name, rival in ("all-to-all", sorting), ("all-gather", gathering):
            check(name, rival(*batches[0]), ours(*batches[0]))
        contenders |= {"all-to-all": (sorting, False), "all-gather": (gathering, on_gpu)}
        if on_gpu:
            contenders["all-gather eager"] = gathering, False
    calls = max(1, min(64, (16384 if on_gpu else 256) // tokens))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # Eager calls come first: once NCCL has been captured, they do extra work.
    for graphs in False, True:
        runs = {
            name: repeated(run, batches, calls, graph) for name, (run, graph) in contenders.items() if graph == graphs
        }
        for _ in range(flags.turns):
            for name, run in runs.items():
                times[name].append(slowest_seconds(run, on_gpu) / calls * 1e6)
    experts.close()
    return {name: statistics.median(values) for name, values in times.items()}


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    flags = parse()
    warnings.simplefilter("ignore", FutureWarning)  # about names of collectives that PyTorch 2.11 still needs
    dist.init_process_group("shoal")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu") if flags.cpu else torch.device("cuda", rank % torch.cuda.device_count())
    if not flags.cpu:
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < ranks:  # NCCL's blocks must all be resident, as in bench/gpu
            for name, value in {"MULTI_RANK_GPU_ENABLE": 1, "NVLS_ENABLE": 0, "MAX_CTAS": 128 // ranks}.items():
                os.environ.setdefault(f"NCCL_{name}", str(value))
            os.environ.setdefault("SHOAL_MAX_BLOCKS", "0")  # or Shoal would take NCCL's count
    torch.manual_seed(rank)
    torch.set_grad_enabled(False)  # as in serving; with gradients, a dispatch also zeroes its spare rows
    say(f"{ranks} ranks on {'the CPU' if flags.cpu else torch.cuda.get_device_name()}, microseconds")
    leads: dict[str, list[float]] = {}
    for tokens in flags.tokens:
        # A new group for each size, whose eager calls have seen no capture.
        group = None if flags.alone else dist.new_group(backend="gloo" if flags.cpu else "nccl")
        times = compare(tokens, flags, group, device)
        say(f"{tokens} tokens: " + ", ".join(f"{name} {value:.1f}" for name, value in times.items()))
        rival = min((value for name, value in times.items() if name.startswith("all-")), default=None)
        for name in times:
            if rival and name.startswith("shoal"):
                leads.setdefault(name, []).append(lead := rival / times[name])
                say(
                    f"  {name}: {lead:.2f}x the better rival, {times['copy floor'] / times[name]:.0%} of the copy floor"
                )
    for name, values in leads.items():
        say(f"{name}: {statistics.geometric_mean(values):.2f}x in the geometric mean")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
