"""Times a matrix product beside a zero-CTA all-gather, for libraries with NCCL's interface. See ../README.md."""

import argparse
import ctypes
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

UINT8, SYMMETRIC = 1, 1
BATCH = 16
# The GPU idles for this long before a start, so that the host has queued every batch by then.
HEAD_START_CYCLES = 8_000_000
Work = Callable[[], object]


class Bytes:
    """Device memory that PyTorch can view."""

    def __init__(self, address: int, length: int) -> None:
        self.__cuda_array_interface__ = {"shape": (length,), "typestr": "|u1", "data": (address, False), "version": 3}


class Library:
    """One library's communicator, with a window for the input and one for the output."""

    def __init__(self, path: str, most_bytes: int) -> None:
        # PyTorch has loaded an NCCL of its own, whose symbols must not replace this one's.
        self.library = ctypes.CDLL(path, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        unique = torch.zeros(128, dtype=torch.uint8)
        if dist.get_rank() == 0:
            self.call("ncclGetUniqueId", unique.data_ptr())
        dist.broadcast(unique, 0)
        self.comm = self.create(
            "ncclCommInitRankScalable", dist.get_world_size(), dist.get_rank(), 1, unique.data_ptr(), 0
        )
        self.input, self.output = self.window(most_bytes), self.window(most_bytes * dist.get_world_size())
        self.input.fill_(dist.get_rank() + 1)

    def call(self, name: str, *arguments: int) -> None:
        if getattr(self.library, name)(*map(ctypes.c_size_t, arguments)) != 0:
            raise RuntimeError(f"{name}: {self.library.ncclGetLastError(None).decode()}")

    def create(self, name: str, *arguments: int) -> int:
        result = ctypes.c_size_t()
        self.call(name, ctypes.addressof(result), *arguments)
        return result.value

    def window(self, length: int) -> torch.Tensor:
        address, handle = self.create("ncclMemAlloc", length), ctypes.c_size_t()
        self.call("ncclCommWindowRegister", self.comm, address, length, ctypes.addressof(handle), SYMMETRIC)
        return torch.as_tensor(Bytes(address, length), device="cuda")

    def gather(self, part: int) -> Work:
        buffers = self.input.data_ptr(), self.output.data_ptr()
        return lambda: self.call(
            "ncclAllGather", *buffers, part, UINT8, self.comm, torch.cuda.current_stream().cuda_stream
        )

    def check(self, part: int, run: Work) -> None:
        self.output.zero_()
        torch.cuda.synchronize()
        run()
        for rank in range(dist.get_world_size()):
            if not bool((self.output[rank * part : (rank + 1) * part] == rank + 1).all()):
                raise RuntimeError(f"the part of rank {rank} is wrong")


def batch(call: Work, replayed: bool) -> Work:
    def calls() -> None:
        for _ in range(BATCH):
            call()

    if not replayed:
        return calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        calls()
    replay: Work = graph.replay
    return replay


class Clock:
    """Runs batches side by side from a start that all streams of all ranks share."""

    def __init__(self, barrier: Work) -> None:
        self.barrier, self.streams = barrier, [torch.cuda.Stream() for _ in range(2)]

    def __call__(self, *batches: Work) -> list[float]:
        """Returns, for each batch, the microseconds a call until the slowest rank has ended it."""
        start, *ends = (torch.cuda.Event(enable_timing=True) for _ in range(1 + len(batches)))
        dist.barrier()
        with torch.cuda.stream(self.streams[0]):
            torch.cuda._sleep(HEAD_START_CYCLES)
            self.barrier()
            start.record()
        for run, stream, end in zip(batches, self.streams, ends, strict=False):
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                run()
                end.record()
        torch.cuda.synchronize()
        times = torch.tensor([1e3 * start.elapsed_time(end) / BATCH for end in ends])
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return [float(time) for time in times]

    def median(self, run: Work) -> float:
        return statistics.median(self(run)[0] for _ in range(3))


def fit(clock: Clock, library: Library, microseconds: float, replayed: bool) -> tuple[int, Work]:
    """Returns the length of a part, and the batch, for which an all-gather takes that long."""
    part = most = library.input.numel()
    for _ in range(3):
        took = clock.median(batch(library.gather(part), replayed))
        part = min(most, max(1, round(part * microseconds / took / 4096)) * 4096)
    return part, batch(library.gather(part), replayed)


def compare(clock: Clock, libraries: dict[str, Library], multiply: Work, replayed: bool, rounds: int) -> None:
    product = batch(multiply, replayed)
    clock(product)
    alone = clock.median(product)
    gathers = {name: fit(clock, library, alone, replayed) for name, library in libraries.items()}
    samples: dict[str, list[list[float]]] = {name: [] for name in libraries}
    for turn in range(rounds):
        for name in sorted(libraries, reverse=turn % 2 == 1):
            gather = gathers[name][1]
            times = clock(product) + clock(gather) + clock(product, gather)
            samples[name].append([*times, times[2] / times[0]])
    for name, (part, gather) in gathers.items():
        libraries[name].check(part, partial(clock, gather))
        medians = [statistics.median(column) for column in zip(*samples[name], strict=True)]
        slowdowns = [sample[-1] for sample in samples[name]]
        if dist.get_rank() == 0:
            print(
                f"{'replayed' if replayed else 'eager':8} {name:6} parts of {part / 2**20:5.1f} MiB.",
                "Alone: product {:.0f} µs, all-gather {:.0f}. Together: {:.0f} and {:.0f}. Slowdown {:.2f}x".format(
                    *medians
                ),
                f"({min(slowdowns):.2f} to {max(slowdowns):.2f}).",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", metavar="NAME=PATH", help="a libnccl.so.2, and what to call it")
    parser.add_argument("--side", type=int, nargs="+", default=[4096], help="rows and columns of the bfloat16 matrices")
    parser.add_argument("--most-mib", type=int, default=128, help="the longest part of an all-gather")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    named = (entry.split("=", 1) for entry in options.libraries)
    libraries = {name: Library(path, options.most_mib << 20) for name, path in named}
    clock = Clock(next(iter(libraries.values())).gather(16))
    for replayed in (False, True):
        for side in options.side:
            a, b, c = (torch.randn(side, side, dtype=torch.bfloat16, device="cuda") for _ in range(3))
            compare(clock, libraries, partial(torch.mm, a, b, out=c), replayed, options.rounds)
    sys.stdout.flush()
    dist.barrier()
    os._exit(0)  # NCCL's communicator would wait for its graphs


if __name__ == "__main__":
    main()
