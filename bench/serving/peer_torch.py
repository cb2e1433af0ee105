"""PyTorch's one-shot and two-shot kernels, on inputs that already lie in symmetric memory."""

from collections.abc import Iterator

import torch
import torch.distributed._symmetric_memory as symmetric
from contender import Contender, Place

TWO_SHOT_BLOCKS, ELEMENTS_PER_BLOCK = 24, 8192


def contenders(place: Place) -> Iterator[Contender]:
    memory = symmetric.empty(place.memory_bytes, dtype=torch.uint8, device="cuda:0")
    symmetric.rendezvous(memory, place.group)
    ops, name = torch.ops.symm_mem, place.group.group_name

    def is_resident(rows: int, hidden: int) -> bool:
        """A two-shot block fills a multiprocessor, and waits for the same block of every rank."""
        blocks = min(TWO_SHOT_BLOCKS * place.ranks, rows * hidden // ELEMENTS_PER_BLOCK)
        return bool(blocks <= torch.cuda.get_device_properties().multi_processor_count)

    yield Contender("torch-one-shot", lambda o: ops.one_shot_all_reduce_out(o.x, "sum", name, o.summed), None, memory)
    yield Contender(
        "torch-two-shot", lambda o: ops.two_shot_all_reduce_(o.x, "sum", name), None, memory, is_resident, in_place=True
    )
