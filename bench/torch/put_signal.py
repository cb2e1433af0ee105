"""Times a put with its signal, through the windows of Torchcomms or of torch.distributed. Start it with a launcher.

In a step every rank puts to the next, signals it, and waits for the signal of the one before. The same exchange is
timed as a batch of a send and a receive, and as a local copy of the tensor.
"""

import argparse
import importlib
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import shoal.torch  # noqa: F401
import torch
import torch.distributed as dist

Step = Callable[[], object]


def microseconds(step: Step, device: torch.device, calls: int) -> float:
    """Returns the slowest rank's time for a step, up to the end of the last kernel."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    step()
    finish()
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    finish()
    slowest = torch.tensor((time.perf_counter() - began) / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def captured(step: Step, calls: int) -> Step:
    """Returns the replay of a graph of so many steps, which leaves out the host's costs."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            step()
    replay: Step = graph.replay
    return replay


def compare(comm: Any, device: torch.device, size: int, rounds: int, calls: int) -> dict[str, float]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    source = torch.full((size,), rank + 1, dtype=torch.uint8, device=device)
    target, received, copied = (torch.zeros_like(source) for _ in range(3))
    window = comm.new_window(target)

    def put() -> None:
        window.put(source, after, 0, False)
        window.signal(after, False)
        window.wait_signal(before, False)

    def send() -> None:
        if isinstance(comm, dist.ProcessGroup):
            ops = [dist.P2POp(dist.isend, source, after), dist.P2POp(dist.irecv, received, before)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            return
        batch = comm.batch_op_create()
        batch.send(source, after)
        batch.recv(received, before)
        batch.issue(False)

    steps: dict[str, Step] = {"put_us": put, "send_us": send, "copy_us": lambda: copied.copy_(source)}
    graphs = {f"{step.__name__}_graph_us": captured(step, calls) for step in (put, send) if device.type == "cuda"}
    turns = [
        {name: microseconds(step, device, calls) for name, step in steps.items()}
        | {name: microseconds(replay, device, 1) / calls for name, replay in graphs.items()}
        for _ in range(rounds)
    ]
    window.tensor_deregister()
    if (target != before + 1).any() or (received != before + 1).any():
        raise SystemExit("the wrong bytes arrived")
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--front", choices=("torchcomms", "c10d"), default="torchcomms")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bytes", type=int, nargs="+", default=[8, 1 << 10, 64 << 10, 1 << 20, 16 << 20])
    parser.add_argument("--rounds", type=int, default=7, help="turns for each way (%(default)s)")
    parser.add_argument("--calls", type=int, default=100, help="steps in a turn (%(default)s)")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if min(flags.rounds, flags.calls, *flags.bytes) < 1:
        parser.error("give at least one round, one call and one byte")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")

    device = torch.device("cpu")
    if flags.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("shoal")
    comm = dist.group.WORLD
    if flags.front == "torchcomms":
        import torchcomms

        importlib.import_module("shoal.torchcomms")  # a checkout has no entry point
        comm = torchcomms.new_comm("shoal", device, name="benchmark")
    results = {size: compare(comm, device, size, flags.rounds, flags.calls) for size in flags.bytes}
    if dist.get_rank() == 0 and flags.json:
        print(json.dumps({"ranks": dist.get_world_size(), "front": flags.front, "results": results}))
    elif dist.get_rank() == 0:
        print(*(f"{column:>13}" for column in ("bytes", *results[flags.bytes[0]])))
        for size, result in results.items():
            print(f"{size:13}", *(f"{value:13.2f}" for value in result.values()))
    if flags.front == "torchcomms":
        comm.finalize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
