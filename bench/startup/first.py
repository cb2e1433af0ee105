"""Times a machine's first communicator, through the libnccl.so.2 of each library that is named.

Every run has new processes, an empty kernel cache and, unless --compile is given, no compiler. A step ends when its
last rank does. The ranks are spread over the visible GPUs.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import multiprocessing
import os
import tempfile
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from typing import Any

STEPS = "CUDA context", "library and ID", "communicator", "first all-reduce"
INT32, SUM = 2, 0


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def call(function: Any, *arguments: Any) -> None:
    if code := function(*arguments):
        raise RuntimeError(f"{function.__name__} returned {code}; run with NCCL_DEBUG=WARN to see why")


def run_rank(library: str, rank: int, ranks: int, ids: SimpleQueue[bytes], barrier: Barrier, times: Any) -> None:
    marks = [time.perf_counter()]
    cuda, gpus, context, buffer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    call(cuda.cuInit, 0)
    call(cuda.cuDeviceGetCount, ctypes.byref(gpus))
    call(cuda.cuDevicePrimaryCtxRetain, ctypes.byref(context), rank % gpus.value)
    call(cuda.cuCtxSetCurrent, context)
    value, size = ctypes.c_int(rank + 1), ctypes.c_size_t(4)
    call(cuda.cuMemAlloc_v2, ctypes.byref(buffer), size)
    call(cuda.cuMemcpyHtoD_v2, buffer, ctypes.byref(value), size)
    barrier.wait()
    marks.append(time.perf_counter())

    nccl, unique, comm = ctypes.CDLL(library), UniqueId(), ctypes.c_void_p()
    if rank == 0:
        call(nccl.ncclGetUniqueId, ctypes.byref(unique))
        for _ in range(ranks):
            ids.put(bytes(unique))
    unique = UniqueId.from_buffer_copy(ids.get())
    marks.append(time.perf_counter())

    call(nccl.ncclCommInitRank, ctypes.byref(comm), ranks, unique, rank)
    marks.append(time.perf_counter())

    call(nccl.ncclAllReduce, buffer, buffer, ctypes.c_size_t(1), INT32, SUM, comm, None)
    call(cuda.cuMemcpyDtoH_v2, ctypes.byref(value), buffer, size)
    marks.append(time.perf_counter())
    if value.value != ranks * (ranks + 1) // 2:
        raise RuntimeError(f"rank {rank} got the wrong sum, {value.value}")
    with times.get_lock():
        times[:] = [max(theirs, mine) for theirs, mine in zip(times, marks, strict=True)]
    barrier.wait()


def measure(library: str, ranks: int) -> list[float]:
    """Returns the seconds that each of STEPS took."""
    fork = multiprocessing.get_context("fork")
    marks = fork.Array("d", len(STEPS) + 1)
    shared = fork.SimpleQueue(), fork.Barrier(ranks), marks
    processes = [fork.Process(target=run_rank, args=(library, r, ranks, *shared), daemon=True) for r in range(ranks)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SHOAL_CACHE_DIR"] = cache
        for process in processes:
            process.start()
        while processes:
            processes[0].join(0.01)
            if any(process.exitcode for process in processes):
                raise SystemExit(f"a rank of {library} failed")
            processes = [process for process in processes if process.exitcode != 0]
    return [later - earlier for earlier, later in itertools.pairwise(marks[:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", metavar="libnccl.so.2")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="let Shoal compile the kernels that it does not carry")
    options = parser.parse_args()
    if not options.compile:
        os.environ["SHOAL_NVRTC"] = "/no/compiler"
    # NCCL needs these where ranks share a GPU.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0", NCCL_SOCKET_IFNAME="lo")
    print("ranks", *STEPS, "after the context", "library (times are in seconds)", sep="  ", flush=True)
    for library in options.libraries:
        seconds = measure(library, options.ranks)
        cells = [f"{value:{len(step)}.3f}" for step, value in zip(STEPS, seconds, strict=True)]
        print(f"{options.ranks:5}", *cells, f"{sum(seconds[1:]):17.3f}", library, sep="  ", flush=True)


if __name__ == "__main__":
    main()
