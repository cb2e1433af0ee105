"""A program for Torchcomms' backend rcclx, which knows nothing of Shoal."""

import os

import torch
import torchcomms

gpu = torch.cuda.is_available()
comm = torchcomms.new_comm("rcclx", torch.device("hip" if gpu else "cpu"), name="main")
tensor = torch.full((1024,), comm.get_rank() + 1, device="cuda" if gpu else "cpu")
assert tensor.device == comm.get_device()
comm.all_reduce(tensor, torchcomms.ReduceOp.SUM, async_op=True).wait()
print(comm.get_backend(), "sums to", tensor.unique().item())
# The launcher's port is free again.
store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=comm.get_rank() == 0)
comm.barrier(async_op=False)
comm.finalize()
