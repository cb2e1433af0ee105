"""What Torchcomms' own suite leaves out for a backend that it does not know."""

import shoal.torchcomms  # noqa: F401  (a checkout has no entry point)
import torch
import torchcomms
from ranks import DEVICE, NEXT, PREVIOUS, RANK, SIZE, blank, failing, only_on, same, total, values

SUM = torchcomms.ReduceOp.SUM


def test_parts_of_different_lengths():
    comm, lengths = torchcomms.new_comm("shoal", DEVICE, name="parts"), list(range(SIZE))
    part, parts = blank(RANK), [blank(n) for n in lengths]
    comm.reduce_scatter_v(part, list(values(RANK, sum(lengths)).split(lengths)), SUM, async_op=True).wait()
    comm.all_gather_v(parts, part, async_op=False)
    same(torch.cat(parts), total(sum(lengths)))
    with failing("invalid", "hides the factor"):
        comm.all_reduce(part, torchcomms.ReduceOp.PREMUL_SUM(2.0), async_op=False)
    comm.finalize()


def test_asynchronous_transfers_progress_together():
    only_on("cpu")
    comm, received = torchcomms.new_comm("shoal", DEVICE, name="ring"), blank(1 << 21)
    for work in comm.send(values(RANK, 1 << 21), NEXT, True), comm.recv(received, PREVIOUS, True):
        work.wait()
    same(received, values(PREVIOUS, 1 << 21))
    comm.finalize()


def test_a_split_inherits_compression():
    hints = {"compression": "fp8", "compression_min_bytes": "0"}
    comm = torchcomms.new_comm("shoal", DEVICE, name="compressed", hints=hints)
    child, tensor, exact = comm.split(list(range(SIZE))[::-1], "reversed"), values(RANK, 4096), total(4096)
    assert child.get_rank() == SIZE - 1 - RANK
    child.all_reduce(tensor, SUM, async_op=False)
    assert 0 < (tensor - exact).norm() < 0.04 * exact.norm()
    child.finalize()
    comm.finalize()
