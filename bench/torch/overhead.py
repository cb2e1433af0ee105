"""Times a small dist.all_reduce, whose cost is mostly the host's. Start it with a launcher.

On the CPU, Shoal is compared with PyTorch's fake backend, which does nothing. On GPUs it is compared with nccl too.
"""

import argparse
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from binding import bindings


def microseconds(group: dist.ProcessGroup, tensor: torch.Tensor, asynchronous: bool, calls: int) -> float:
    """Returns the slowest rank's time for a call, up to the end of the last kernel."""
    finish = torch.cuda.synchronize if tensor.is_cuda else lambda: None
    tensor.zero_()
    dist.all_reduce(tensor, group=group)
    finish()
    dist.barrier()
    began = time.perf_counter()
    if asynchronous:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group, async_op=True).wait()
    else:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
    finish()
    slowest = torch.tensor((time.perf_counter() - began) / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def compare(
    groups: dict[str, dist.ProcessGroup], tensor: torch.Tensor, asynchronous: bool, rounds: int, calls: int
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in groups}
    for turn in range(rounds):
        for name in sorted(groups, reverse=turn % 2 == 1):
            times[name].append(microseconds(groups[name], tensor, asynchronous, calls))
    result = {f"{name}_us": statistics.median(times[name]) for name in times}
    for above, below in ("shoal", "fake"), ("nccl", "shoal"):
        if above in times:
            ratios = (one / other for one, other in zip(times[above], times[below], strict=True))
            result[f"{above}/{below}"] = statistics.median(ratios)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bytes", type=int, default=1024, help="of float32 (%(default)s)")
    parser.add_argument("--rounds", type=int, default=21, help="turns for each backend (%(default)s)")
    parser.add_argument("--calls", type=int, default=500, help="in a turn (%(default)s)")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if min(flags.rounds, flags.calls) < 1 or flags.bytes < 0:
        parser.error("give at least one round and one call, and a size from 0 up")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")

    names, facts = ["shoal", "fake"], {"torch": str(torch.__version__)}
    if flags.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        names.append("nccl")
        with open("/proc/self/maps") as maps:
            mapped = next((line.split()[-1] for line in maps if "libnccl" in line), "linked in")
        # PyTorch's own copy is mapped even when a preloaded one takes its calls.
        facts["nccl"] = os.environ["LD_PRELOAD"] if "libnccl" in os.environ.get("LD_PRELOAD", "") else mapped
    dist.init_process_group("shoal")
    groups, size = {name: dist.new_group(backend=name) for name in names}, dist.get_world_size()
    tensor = torch.empty(flags.bytes // 4, device=flags.device)
    for name, group in groups.items():
        dist.all_reduce(tensor.fill_(dist.get_rank() + 1), group=group)
        if name != "fake" and (tensor != size * (size + 1) // 2).any():
            raise SystemExit(f"{name} gave a wrong sum")
    os.sched_setaffinity(0, bindings("shoal")["core"].caller)  # and the backends' own threads stay free
    forms = {"blocking": False, "async_op, wait": True}
    results = {form: compare(groups, tensor, wanted, flags.rounds, flags.calls) for form, wanted in forms.items()}
    if dist.get_rank() == 0 and flags.json:
        print(json.dumps({"ranks": size, "bytes": tensor.nbytes, **facts, "results": results}))
    elif dist.get_rank() == 0:
        print(", ".join(f"{name} {fact}" for name, fact in facts.items()))
        print(" " * 14, *(f"{column:>11}" for column in results["blocking"]))
        for form, result in results.items():
            print(f"{form:14}", *(f"{value:11.2f}" for value in result.values()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
