"""SHOAL_REGISTER_TENSORS gives ordinary tensors the direct path, and gives their memory back.

It needs a GPU for each rank, or MPS. The setting lasts for the process, so this module comes last.
"""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, blank, only_on, same, total, values

BUCKET = 256 << 20
LENGTH = 6 << 20
# What a peer does after it has queued a call that waits for rank 0.
PEERS = "waits", "copies to the host", "fills its launch queue", "loads a kernel", "unpins memory", "frees memory"


def use_expandable_segments(expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device=DEVICE)


@contextlib.contextmanager
def registering(expandable, at_least):
    """Gives a group, which must have made so many direct calls by the end."""
    only_on("cuda")
    os.environ["SHOAL_REGISTER_TENSORS"] = "1"
    torch.cuda.empty_cache()
    use_expandable_segments(expandable)
    group = dist.new_group()
    yield group
    torch.cuda.synchronize()
    dist.barrier()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with mock.patch.dict(os.environ, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="REG", NCCL_DEBUG_FILE=str(log)):
            dist.destroy_process_group(group)
        direct = sum(map(int, re.findall(r"after (\d+) direct calls", log.read_text())))
    assert direct >= at_least, f"{direct} calls were direct with {expandable=}, of {at_least} that should be"
    use_expandable_segments(False)


def until_registered(call):
    """Peers map a segment in the background, after its first use."""
    for pause in 0.3, 0:
        call()
        torch.cuda.synchronize()
        time.sleep(pause)
        dist.barrier()


def registered_buckets(group):
    buckets = [allocate(BUCKET).zero_() for _ in range(3)]
    until_registered(lambda: [dist.all_reduce(bucket, group=group) for bucket in buckets])
    return buckets


def test_collectives_are_direct():
    for expandable in False, True:
        with registering(expandable, at_least=6) as group:
            for _ in range(2):  # the second time, the same addresses have other memory
                check_collectives(group)
                torch.cuda.empty_cache()


def check_collectives(group):
    summed, part, gathered = blank(SIZE * LENGTH), blank(LENGTH), blank(SIZE * LENGTH)
    mine = values(RANK, SIZE * LENGTH)

    def call():
        dist.all_reduce(summed.copy_(mine), group=group)
        dist.reduce_scatter_tensor(part.zero_(), mine, group=group)
        dist.all_gather_into_tensor(gathered.zero_(), part, group=group, async_op=True).wait()

    until_registered(call)
    same([summed, gathered], [total(SIZE * LENGTH)] * 2)


def test_a_full_gpu_gets_freed_memory_back_at_once():
    for expandable in False, True:
        with registering(expandable, at_least=3) as group:
            buckets = registered_buckets(group)
            if RANK == 0:
                use_expandable_segments(False)  # which is quicker for so much
                filler = allocate(torch.cuda.mem_get_info()[0] - BUCKET)
                buckets.clear()
                with torch.cuda.stream(torch.cuda.Stream()):  # which cannot take the buckets from the cache
                    allocate(3 * BUCKET)
                del filler
                torch.cuda.empty_cache()
            dist.barrier()
            buckets.clear()


def test_empty_cache_while_a_peer_waits():
    """Prints when the memory came back, which is what keeps the setting off by default."""
    at_once = {}
    for expandable, peers in (False, PEERS[:1] + PEERS[-1:]), (True, PEERS):
        with registering(expandable, at_least=3 * len(peers)) as group:
            for peer in peers:
                at_once[expandable, peer] = empty_cache_while(peer, expandable, group)
                if RANK == 0:
                    when = "at once" if at_once[expandable, peer] else "LATE"
                    print(f"{expandable=}, while a peer {peer}: the memory came back {when}", flush=True)
    assert RANK != 0 or at_once[True, "waits"]


def empty_cache_while(peer, expandable, group):
    small = values(RANK, 100).add_(0)
    dist.all_reduce(small.clone(), group=group)
    torch.cuda.empty_cache()
    use_expandable_segments(False)
    spare = allocate(32 << 20)
    use_expandable_segments(expandable)
    buckets = registered_buckets(group)
    pinned = torch.empty(32 << 20, dtype=torch.uint8, pin_memory=True)

    if RANK != 0:
        dist.all_reduce(small, group=group)
        if peer == "loads a kernel":
            small.digamma()
        if peer == "unpins memory":
            del pinned
            torch._C._host_emptyCache()
        for _ in range(5000 if peer == "fills its launch queue" else 0):
            small.add_(0)
        if peer == "frees memory":
            del spare
            torch.cuda.empty_cache()
        if peer == "copies to the host":
            small.cpu()
        torch.cuda.synchronize()
        same(small, total(100))
        dist.barrier()
        return None

    time.sleep(0.2)
    enough = torch.cuda.mem_get_info()[0] + 5 * BUCKET // 2
    buckets.clear()
    torch.cuda.empty_cache()
    at_once = torch.cuda.mem_get_info()[0] >= enough
    dist.all_reduce(small, group=group)
    same(small, total(100))
    deadline = time.monotonic() + 5
    while torch.cuda.mem_get_info()[0] < enough:
        assert time.monotonic() < deadline, f"the memory never came back with {expandable=}, while a peer {peer}"
        time.sleep(0.01)
    dist.barrier()
    return at_once
