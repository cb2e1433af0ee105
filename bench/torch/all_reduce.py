"""Times dist.all_reduce of float32 CPU tensors over Shoal and over Gloo, in turns. Start it with a launcher."""

import argparse
import json
import os
import statistics
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from binding import Contender, bindings

LINE_FLOATS = 16
BATCH_BYTES = 16 << 20
MOST_CALLS = 100
UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def sizes(text: str) -> list[int]:
    return [int(word[:-1]) * UNITS[word[-1]] if word[-1:] in UNITS else int(word) for word in text.upper().split(",")]


def microseconds(group: dist.ProcessGroup, tensor: torch.Tensor, touch: bool) -> float:
    """Returns the slowest rank's time for a call. Touching keeps a peer's cache from already holding the input."""
    lines, calls = tensor.numpy()[::LINE_FLOATS], max(2, min(MOST_CALLS, BATCH_BYTES // max(tensor.nbytes, 1)))
    tensor.zero_()
    dist.all_reduce(tensor, group=group)
    spent = 0.0
    for call in range(calls):
        if touch:
            lines.fill(call)
        began = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        spent += time.perf_counter() - began
    slowest = torch.tensor(spent / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return float(slowest)


def check(group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
    pattern, size = np.resize(np.arange(251, dtype=np.float32), tensor.numel()), dist.get_world_size()
    tensor.numpy()[:] = pattern * (dist.get_rank() + 1)
    dist.all_reduce(tensor, group=group)
    if not np.array_equal(tensor.numpy(), pattern * (size * (size + 1) // 2)):
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum of {tensor.nbytes} bytes")


def compare(contenders: dict[str, dict[str, Contender]], size: int, rounds: int, touch: bool) -> dict[str, Any]:
    """Each backend is judged by the binding that suits it best at this size."""
    tensor = torch.empty(size // 4)
    times: dict[tuple[str, str], list[float]] = {(name, how): [] for name in contenders for how in contenders[name]}
    for name, how in times:
        check(contenders[name][how].enter(), tensor)
    for turn in range(rounds):
        for name, how in sorted(times, reverse=turn % 2 == 1):
            times[name, how].append(microseconds(contenders[name][how].enter(), tensor, touch))
    result: dict[str, Any] = {"bytes": tensor.nbytes}
    best = {}
    for name, by_binding in contenders.items():
        result[f"{name}_us"], how = min((statistics.median(times[name, how]), how) for how in by_binding)
        result[f"{name}_binding"], best[name] = how, times[name, how]
    result["ratio"] = statistics.median(gloo / ours for gloo, ours in zip(best["gloo"], best["shoal"], strict=True))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=sizes, default="1K,16K,256K,4M,64M", help="in bytes (%(default)s)")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each backend and size (%(default)s)")
    parser.add_argument("--no-touch", action="store_true", help="do not write to the tensor between calls")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if flags.rounds < 1 or min(flags.sizes) < 0:
        parser.error("give at least one round, and sizes from 0 up")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")

    dist.init_process_group("shoal")
    contenders = {
        name: {how: Contender.make(name, binding) for how, binding in bindings(name).items()}
        for name in ("shoal", "gloo")
    }
    results = [compare(contenders, size, flags.rounds, not flags.no_touch) for size in flags.sizes]
    if dist.get_rank() == 0 and flags.json:
        print(json.dumps({"ranks": dist.get_world_size(), "torch": torch.__version__, "results": results}))
    elif dist.get_rank() == 0:
        print(f"{'bytes':>10} {'Shoal us':>10} {'Gloo us':>10} {'ratio':>7}  best bindings")
        for result in results:
            print("{bytes:>10} {shoal_us:>10.1f} {gloo_us:>10.1f} {ratio:>7.2f}".format(**result), end="  ")
            print("{shoal_binding}, {gloo_binding}".format(**result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
