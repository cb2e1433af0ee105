"""PyTorch's compiler, profiler, tracer and tensor subclasses all see the calls."""

import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, same, total, values
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils._python_dispatch import TorchDispatchMode


def test_compiled_ddp():
    layer = nn.Linear(8, 1, bias=False, device=DEVICE)
    model = torch.compile(nn.parallel.DistributedDataParallel(layer), backend="eager")
    for step in 1, 2, 3:
        model(values(RANK, 1, 8) * SIZE).sum().backward()
        torch.testing.assert_close(layer.weight.grad, total(1, 8) * step)


def test_pytorchs_own_hooks():
    for hook in default_hooks.allreduce_hook, default_hooks.fp16_compress_hook:
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1, bias=False, device=DEVICE))
        model.register_comm_hook(None, hook)
        model(values(RANK, 1, 8) * SIZE).sum().backward()
        same(model.module.weight.grad, total(1, 8))


def test_sparse_gradients():
    model = nn.parallel.DistributedDataParallel(nn.Embedding(SIZE + 1, 2, sparse=True, device=DEVICE))
    (model(torch.tensor([RANK], device=DEVICE)).sum() * SIZE).backward()
    same(model.module.weight.grad.to_dense().cpu(), torch.cat([torch.ones(SIZE, 2), torch.zeros(1, 2)]))


def test_the_profiler():
    tensor = values(RANK, 3, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
    events = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("shoal:")]
    assert events == [("shoal:all_reduce", [[3, 5]]), ("shoal:broadcast", [[3, 5]])], events
    assert sum(event.name == "record_param_comms" for event in profile.events()) == 2


def test_a_tracer():
    seen, tensor = [], values(RANK, 4)

    class Tracer(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    with Tracer():
        dist.all_reduce(tensor)
    assert seen == ["c10d.allreduce_.default"]
    same(tensor, total(4))


def test_the_result_of_a_functional_collective():
    result = functional.all_reduce(values(RANK, 4), "sum", dist.group.WORLD)
    dist.all_reduce(result)
    same(result + 0, total(4) * SIZE)


def test_an_estimate_makes_no_call():
    estimates = []
    for length in 1, 1 << 20:
        tensor = values(RANK, length)
        with dist._time_estimator(device=DEVICE) as estimator:
            dist.all_reduce(tensor)
        same(tensor, values(RANK, length))
        estimates.append(estimator.estimated_time)
    assert 0 < estimates[0] < estimates[1]
