"""A program for Torchcomms' backend rcclx, which knows nothing of Shoal."""

import torch
import torchcomms

gpu = torch.cuda.is_available()
comm = torchcomms.new_comm("rcclx", torch.device("hip" if gpu else "cpu"), name="main")
tensor = torch.full((1024,), comm.get_rank() + 1, device="cuda" if gpu else "cpu")
assert tensor.device == comm.get_device()
comm.all_reduce(tensor, torchcomms.ReduceOp.SUM, async_op=True).wait()
print(comm.get_backend(), "sums to", tensor.unique().item())
comm.finalize()
