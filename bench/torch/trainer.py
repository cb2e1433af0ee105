"""One rank of training.py: a transformer that computes in bfloat16, with parameters and gradients in float32."""

import argparse
import gc
import time
from pathlib import Path

import torch
import torch._dynamo  # which each rank would import at its first step
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 128)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Trainer:
    def __init__(self, backend: str, store: Path, rank: int, flags: argparse.Namespace) -> None:
        self.flags, self.rank, self.on_gpu = flags, rank, flags.device == "cuda"
        self.module = torch.get_device_module(flags.device)
        self.module.set_device(0 if flags.share else rank)
        if backend == "shoal":
            import shoal.torch  # noqa: F401
        dist.init_process_group(backend, init_method=store.as_uri(), rank=rank, world_size=flags.ranks)
        # All contenders pay for their first calls side by side, with kernels too small to keep another's from the GPU.
        self.prepare("fsdp2", 1, 16)
        self.step()
        self.drop()
        gc.freeze()  # or each collection would visit all of PyTorch, in the midst of somebody's turn

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name() if self.on_gpu else 'CPU'}, torch {torch.__version__}"

    def prepare(self, workload: str, layers: int, width: int) -> None:
        torch.manual_seed(0)
        with torch.device(self.flags.device):
            self.model = nn.Sequential(*(Layer(width) for _ in range(layers)))
            torch.manual_seed(1 + self.rank)
            self.batch, self.target = torch.randn(2, 1, self.flags.tokens, width)
        self.replicated = workload.startswith("ddp")
        if self.replicated:
            self.model = nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True)
            if dist.get_backend() == "fake":  # whose futures hold nothing
                self.model.register_comm_hook(None, noop_hook)
        else:
            mesh = DeviceMesh.from_group(dist.group.WORLD, self.flags.device)
            policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
            for module in *self.model, self.model:
                fully_shard(module, mesh=mesh, mp_policy=policy)
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def step(self) -> None:
        self.optimiser.zero_grad()
        with torch.autocast(self.flags.device, torch.bfloat16, enabled=self.replicated):
            output = self.model(self.batch)
        functional.mse_loss(output.float(), self.target).backward()
        self.optimiser.step()

    def build(self, workload: str) -> float:
        """Returns the norm of this rank's gradients after two steps, by when DDP has chosen its buckets."""
        if self.on_gpu:
            torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{workload.endswith('expandable')}")
        self.prepare(workload, self.flags.layers, self.flags.width)
        for _ in range(2):
            self.step()
        gradients = (p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in self.model.parameters())
        norm = float(nn.utils.get_total_norm(gradients))
        self.make_room()
        return norm

    def time(self, steps: int) -> tuple[float, float]:
        """Returns the milliseconds of a step, and how many of them the host took to queue it."""
        self.step()  # which fills the allocator's cache, and brings the ranks together
        self.module.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            self.step()
        queued = time.perf_counter()
        self.module.synchronize()
        ended = time.perf_counter()
        self.make_room()
        return (ended - began) / steps * 1e3, (queued - began) / steps * 1e3

    def trace(self, prefix: Path) -> None:
        kind = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kind.CUDA if self.on_gpu else kind.CPU]) as profile:
            self.time(1)
        profile.export_chrome_trace(f"{prefix}.{self.rank}.json")

    def make_room(self) -> None:
        """One GPU of 80 GB holds two contenders' replicas, but not their caches too."""
        self.module.synchronize()
        if self.replicated:
            torch.cuda.empty_cache()

    def drop(self) -> None:
        del self.model, self.optimiser, self.batch, self.target
        gc.collect()
        torch.cuda.empty_cache()

    def close(self) -> None:
        dist.destroy_process_group()
