"""One rank of Gloo, through PyTorch: it answers the referee as ../mpi/rank.c does.

Gloo's all-reduce is in place, so it is spared the second buffer that the others have.
"""

import os
import socket
import struct
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

PREPARE, TIME, CHECK = range(3)
LINE = 64
# The numbers of internal/reduce.
TYPES = {0: torch.int8, 1: torch.uint8, 2: torch.int32, 4: torch.int64, 7: torch.float32, 8: torch.float64}
REQUEST = struct.Struct("20q")
OUTCOME = struct.Struct("d4q")


class Request(NamedTuple):
    verb: int
    slot: int
    collective: int
    type: int
    elements: int
    input_bytes: int
    output_bytes: int
    op: int
    root: int
    buffers: int
    offset_bytes: int
    in_place: int
    warmups: int
    calls: int
    touch: int
    communicate: int
    salt: int
    input_tile: int
    output_tile: int
    output_parts: int


def repeat(group: dist.ProcessGroupGloo, data: torch.Tensor, request: Request, calls: int) -> None:
    lines, tensors = data.numpy().view(np.uint8)[::LINE], [data]
    for call in range(calls):
        if request.touch:
            lines.fill(call % 64)
        if request.communicate:
            group.allreduce(tensors).wait()
        if request.touch:
            np.add.reduce(lines, dtype=np.uint8)


def time_per_call(group: dist.ProcessGroupGloo, data: torch.Tensor, request: Request) -> float:
    data.fill_(1)
    repeat(group, data, request, request.warmups)
    group.barrier().wait()
    began = time.perf_counter()
    repeat(group, data, request, request.calls)
    return (time.perf_counter() - began) * 1e6 / request.calls


def count_wrong(group: dist.ProcessGroupGloo, data: torch.Tensor, given: bytes, expected: bytes) -> int:
    values = data.numpy()
    values[:] = np.resize(np.frombuffer(given, values.dtype), values.size)
    group.allreduce([data]).wait()
    return int(np.count_nonzero(values != np.resize(np.frombuffer(expected, values.dtype), values.size)))


def lower_socket_thread(policy: int) -> None:
    """At normal priority it preempts a thread that holds a lock, and then spins for that lock."""
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("gloo_tcp"):
            os.sched_setscheduler(int(task.name), policy, os.sched_param(0))


def main() -> None:
    rank, size, path = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["BENCH_REFEREE"]
    group = dist.ProcessGroupGloo(dist.FileStore(path + ".gloo", size), rank, size)
    if policy := os.environ.get("BENCH_GLOO_POLICY"):
        lower_socket_thread({"batch": os.SCHED_BATCH, "idle": os.SCHED_IDLE}[policy])
    referee = socket.socket(socket.AF_UNIX)
    referee.connect(path)
    referee.sendall(struct.pack("q", rank))
    requests = referee.makefile("rb")
    slots: dict[int, torch.Tensor] = {}
    while message := requests.read(REQUEST.size):
        request, microseconds, wrong = Request(*REQUEST.unpack(message)), 0.0, 0
        if request.verb == PREPARE:
            if request.collective != 0 or request.op != 0 or request.type not in TYPES:
                raise SystemExit("Gloo is compared in sums of signed integers, float32 and float64: change --peers")
            slots[request.slot] = torch.ones(request.elements, dtype=TYPES[request.type])
        elif request.verb == TIME:
            microseconds = time_per_call(group, slots[request.slot], request)
        else:
            given, expected = requests.read(request.input_tile), requests.read(request.output_tile)
            wrong = count_wrong(group, slots[request.slot], given, expected)
        referee.sendall(OUTCOME.pack(microseconds, wrong, 0, 0, 0))


main()
