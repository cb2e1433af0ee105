"""Put, signal and wait, through torch.distributed and through Torchcomms, whichever have windows here."""

import functools
import importlib.util
import unittest
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import DEVICE, NEXT, PREVIOUS, RANK, SIZE, blank, failing, only_on, same, spare_group, values

MOMENT = timedelta(seconds=0.2)


def on_each_front(test):
    """The test gets a group or a communicator of its own."""

    @functools.wraps(test)
    def run():
        fronts = [spare_group] if hasattr(dist.ProcessGroup, "new_window") else []
        if importlib.util.find_spec("torchcomms"):
            fronts.append(importlib.import_module("torchcomms_backend").communicator)
        if not fronts:
            raise unittest.SkipTest("needs PyTorch 2.14 or Torchcomms")
        for front in fronts:
            with front() as group:
                test(group)

    return run


def pass_on(window, later=False):
    window.signal(NEXT, later).wait()
    window.wait_signal(PREVIOUS, later).wait()


@on_each_front
def test_puts_land_before_their_signal(group):
    for dtype, count, later in (torch.float32, 1, False), (torch.int8, 70_001, True), (torch.complex64, 1 << 19, True):
        tensor, expected = blank(3, count, dtype=dtype), blank(3, count, dtype=dtype)
        window = group.new_window(tensor)
        for row in 2, 0:
            window.put(values(RANK + row, count, dtype=dtype), NEXT, row * count, later)
            expected[row] = values(PREVIOUS + row, count, dtype=dtype)
        pass_on(window, later)
        same(tensor, expected)
        window.tensor_deregister()


@on_each_front
def test_every_rank_puts_to_all_and_parts_differ(group):
    tensor = blank(SIZE + RANK, 3, 2)
    window = group.new_window()
    window.tensor_register(tensor)
    for peer in range(SIZE):
        window.put(values(RANK, 2, 3).T, peer, (RANK + peer) * 6, False)
        window.signal(peer, False)
    for peer in range(SIZE):
        window.wait_signal(peer, False)
    same(tensor, torch.cat([blank(RANK, 3, 2), torch.stack([values(rank, 2, 3).T for rank in range(SIZE)])]))
    window.tensor_deregister()


@on_each_front
def test_a_wait_takes_only_a_signal_of_its_own_window(group):
    first, second = group.new_window(blank(4)), group.new_window(blank(4))
    pass_on(first)
    second.put(values(RANK, 4), NEXT, 0, False)  # which is no signal
    first.signal(NEXT, False)
    first.wait_signal(PREVIOUS, False)
    first.signal(NEXT, False)
    work = second.wait_signal(PREVIOUS, True)
    dist.all_reduce(torch.zeros(1))
    assert not work.is_completed()
    dist.all_reduce(torch.zeros(1))
    second.signal(NEXT, False)
    work.wait()
    same(second.map_remote_tensor(RANK), values(PREVIOUS, 4))


@on_each_front
def test_deregistering_waits_for_all_puts(group):
    tensor = blank(1 << 20)
    window = group.new_window(tensor)
    window.put(values(RANK, 1 << 20), NEXT, 0, True)
    window.tensor_deregister()
    same(tensor, values(PREVIOUS, 1 << 20))
    window.tensor_register(tensor[:8])
    pass_on(window)
    window.tensor_deregister()


@on_each_front
def test_a_part_is_mapped_if_its_access_is_unified(group):
    tensor = values(RANK, 5, 7, dtype=torch.bfloat16)
    window = group.new_window(tensor)
    assert window.map_remote_tensor(RANK).data_ptr() == tensor.data_ptr()
    for rank in range(SIZE):
        unified = window.get_attr(rank).access_type.name.endswith("UNIFIED")
        assert unified == (rank == RANK or DEVICE.type == "cuda")
        if unified:
            same(window.map_remote_tensor(rank), values(rank, 5, 7, dtype=torch.bfloat16))
        else:
            with failing("invalid", "use put"):
                window.map_remote_tensor(rank)
    window.tensor_deregister()


@on_each_front
def test_a_window_keeps_its_tensor_if_it_owns_it(group):
    for owning in True, False:
        tensor, window = blank(100), group.new_window()
        window.tensor_register(tensor, owning)
        pass_on(window)
        storage = weakref.ref(tensor.untyped_storage())
        del tensor
        assert (storage() is not None) == owning
        window.tensor_deregister()
        assert storage() is None


@on_each_front
def test_a_graph_replays_them(group):
    only_on("cuda")
    tensor, source, graph = blank(256), blank(256), torch.cuda.CUDAGraph()
    window = group.new_window(tensor)
    with torch.cuda.graph(graph):
        window.put(source, NEXT, 0, False)
        pass_on(window, later=True)
        result = tensor + 1
        window.signal(PREVIOUS, False)  # the tensor may be written again
        window.wait_signal(NEXT, False)
    for turn in range(3):
        source.copy_(values(RANK + turn, 256))
        graph.replay()
        same(result, values(PREVIOUS + turn, 256) + 1)
    window.tensor_deregister()


@on_each_front
def test_bad_input_writes_nothing(group):
    memory, window = blank(30), group.new_window()
    with failing("invalid", "tensor_register first"):
        window.signal(NEXT, False)
    with failing("invalid", "contiguous"):
        window.tensor_register(memory[::2])
    window.tensor_register(memory[10:20])
    with failing("invalid", "has a tensor already"):
        window.tensor_register(memory)
    for count, offset in (11, 0), (1, 10), (1, 1 << 62):
        with failing("invalid", f"does not fit the window of rank {NEXT}"):
            window.put(values(RANK, count), NEXT, offset, False)
    for peer in -1, SIZE:
        for call in window.signal, window.wait_signal, lambda peer, later: window.put(blank(1), peer, 0, later):
            with failing("invalid", "ranks run from 0"):
                call(peer, False)
    pass_on(window)
    window.tensor_deregister()
    with failing("invalid", "tensor_register first"):
        window.tensor_deregister()
    same(memory, blank(30))


@on_each_front
def test_a_wait_for_a_silent_peer_names_it(group):
    only_on("cpu")
    window = group.new_window(blank(1))
    dist.barrier()
    if RANK == 0:
        with failing("timeout", r"ranks? 1\b"):
            if isinstance(group, dist.ProcessGroup):
                window.wait_signal(1, True).wait(MOMENT)
            else:
                window.wait_signal(1, False, timeout=MOMENT)
    dist.barrier()
