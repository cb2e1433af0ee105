"""A rank, which runs the methods of Rank that its referee names. Team starts it."""

import ctypes
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from model import EPSILON, Model
from shapes import Work


class Rank:
    def join(self, backend: str, meeting: str, rank: int, ranks: int, work: Work) -> None:
        self.work, self.on_gpu = work, work.device == "cuda"
        torch.set_num_threads(1)
        if backend == "shoal":
            import shoal.torch  # noqa: F401
        dist.init_process_group(backend, store=dist.FileStore(meeting, ranks), rank=rank, world_size=ranks)
        with torch.device(work.device):
            self.model = Model(work.shape, work.sequences, work.prompt + work.steps, getattr(torch, work.datatype))
            self.text = torch.randint(work.shape.vocabulary, (work.sequences, work.prompt + work.steps))
            self.position = torch.tensor([work.prompt])
        torch.cuda.empty_cache()
        self.partial = self.model.embedding.new_zeros(work.prompt, work.shape.width)
        self.groups: dict[str, dist.ProcessGroup] = {}
        self.fused, self.delay_gbps = False, 0.0
        # A graph does not keep its tensors alive.
        self.steps: dict[tuple[object, ...], tuple[Callable[[], object], torch.Tensor, torch.Tensor]] = {}

    def compress(self, compression: Literal["off", "fp8", "int8"]) -> None:
        from shoal.torch import Options

        if compression not in self.groups:
            options = Options(compression=compression, compression_min_bytes=0)
            self.groups[compression] = dist.new_group(backend="shoal", pg_options=options)
        self.model.group = self.groups[compression]

    def fuse(self, fused: bool) -> None:
        """Without Shoal's fused call, a GPU follows each all-reduce with one kernel that adds and normalises."""
        model, self.fused = self.model, fused
        if fused:
            from shoal.torch import all_reduce_rms_norm

            model.sum_and_norm = lambda x, r: all_reduce_rms_norm(x, r, model.gain, EPSILON, out=x, residual_out=r)
        elif self.on_gpu:
            from gpu_kernels import add_and_norm

            model.sum_and_norm = lambda x, r: add_and_norm(model.summed(x), r, model.gain, EPSILON, model.ranks)
        else:
            model.sum_and_norm = model.sum_then_norm

    def delay(self, gbps: float) -> None:
        """From now on, a matrix product only takes the time of reading its weights at that rate."""
        from gpu_kernels import delay

        self.model.multiply, self.delay_gbps = partial(delay, gbps=gbps), gbps

    def describe(self) -> dict[str, object]:
        version, preloaded = ctypes.c_int(), ctypes.CDLL(None)
        if hasattr(preloaded, "ncclGetVersion"):
            preloaded.ncclGetVersion(ctypes.byref(version))
        return {
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if self.on_gpu else "CPU",
            "shoal": "libshoal-core.so" in Path("/proc/self/maps").read_text(),
            "nccl": version.value,
        }

    def _settle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _milliseconds(self, action: Callable[[], object], repeats: int) -> float:
        self.model.summed(self.partial.new_zeros(1))
        self._settle()
        began = time.perf_counter()
        for _ in range(repeats):
            action()
        self._settle()
        return (time.perf_counter() - began) / repeats * 1e3

    def _prefill(self) -> torch.Tensor:
        return self.model.prefill(self.text[0, : self.work.prompt])

    def prefill_logits(self) -> np.ndarray:
        logits = self._prefill()
        self.model.share_prompt()
        return logits.float().cpu().numpy()

    def time_prefill(self) -> float:
        return self._milliseconds(self._prefill, 1)

    def time_all_reduces(self) -> float:
        """Times one prefill's all-reduces with nothing between them."""
        calls = 2 * self.work.shape.layers
        return calls * self._milliseconds(lambda: self.model.summed(self.partial), calls)

    def decode_logits(self, batch: int) -> np.ndarray:
        """Prepares a batch's step, and runs it on given tokens, since a near tie would send contenders apart."""
        tokens = self.text[:batch, self.work.prompt].clone()
        logits = self.partial.new_empty(batch, self.work.shape.vocabulary)

        def step() -> None:
            logits.copy_(self.model.decode(tokens, self.position))
            tokens.copy_(logits.argmax(-1))
            self.position.add_(1)

        self.position.fill_(self.work.prompt)
        run = captured(step) if self.on_gpu else step
        self.steps[batch, self.fused, self.delay_gbps] = run, tokens, logits
        self.position.fill_(self.work.prompt)
        for given in self.text[:batch, self.work.prompt :].T:
            tokens.copy_(given)
            run()
        return logits.float().cpu().numpy()

    def time_decode(self, batch: int) -> float:
        self.position.fill_(self.work.prompt)
        return self._milliseconds(self.steps[batch, self.fused, self.delay_gbps][0], self.work.steps)


def captured(step: Callable[[], object]) -> Callable[[], object]:
    step()  # loads the kernels, and lets the library connect
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    replay: Callable[[], object] = graph.replay
    return replay


def main() -> None:
    faulthandler.register(signal.SIGUSR1)
    referee, rank = Connection(int(sys.argv[1])), Rank()
    while True:
        try:
            method, arguments = referee.recv()
        except EOFError:
            os._exit(0)  # NCCL would wait for ever to destroy a communicator that graphs still use
        referee.send(getattr(rank, method)(*arguments))


if __name__ == "__main__":
    main()
