"""A rank, which runs the methods of Rank that the referee names. Team starts it."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Client
from types import ModuleType

import shoal.torch  # noqa: F401
import torch
import torch.distributed as dist
from contender import OPERANDS, Contender, Operands, Place
from report import EARLY_NORM, FLOOR, FUSED, NORM, PLAIN

CALLS = 20  # in a graph


class Rank:
    def __init__(self, meeting: str, device: str) -> None:
        self.rank, self.device, self.on_gpu = int(os.environ["RANK"]), device, device == "cuda"
        torch.set_num_threads(1)
        size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", store=dist.FileStore(meeting, size), rank=self.rank, world_size=size)
        if self.on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        self.kept: list[object] = []  # to the end, since freeing can wait for the peers

    def hardware(self) -> str:
        return f"{torch.cuda.get_device_name() if self.on_gpu else 'CPU'}, PyTorch {torch.__version__}"

    def regroup(self, ranks: int, capacity: int) -> None:
        """Makes a group of the first ranks, which alone get the calls below."""
        gloo, ours = (dist.new_group(list(range(ranks)), backend=backend) for backend in ("gloo", "shoal"))
        self.place = Place(self.rank, ranks, gloo, ours, self.device, capacity)
        self.ordinary = torch.empty(self.place.memory_bytes, dtype=torch.uint8, device=self.device)
        self.contenders: dict[str, Contender] = {}

    def load(self, library: str) -> list[str]:
        module = sys.modules[library] = ModuleType(library)
        module.__file__ = library
        SourceFileLoader(library, library).exec_module(module)
        made = {contender.name: contender for contender in module.contenders(self.place)}
        self.contenders |= made
        self.kept.append(made)
        return list(made)

    def reshape(self, rows: int, hidden: int) -> None:
        """Draws small whole numbers, whose sums are exact in any order."""
        torch.manual_seed(rows * hidden)
        drawn = torch.randint(-8, 9, (self.place.ranks + 1, rows, hidden), device=self.device, dtype=torch.bfloat16)
        self.x, self.residual, self.summed = drawn[self.rank], drawn[-1], drawn[:-1].sum(0)
        self.weight = (torch.rand(hidden, device=self.device) + 0.5).bfloat16()
        self.total = drawn.sum(0).float()
        self.normed = self.total * (self.total.square().mean(1, True) + Operands.eps).rsqrt() * self.weight.float()
        self.batches: dict[str, dict[str, Callable[[], object]]] = {}

    def prepare(self, name: str) -> list[str]:
        """Captures a contender's forms, and returns those whose replay gives a wrong result."""
        contender = self.contenders[name]
        self.batches[name] = {}
        if not contender.takes(*self.x.shape):
            return []
        memory = self.ordinary if contender.memory is None else contender.memory
        x, summed, residual, residual_out, normed = (
            part[: self.x.numel()].view_as(self.x) for part in memory.view(torch.bfloat16).chunk(OPERANDS)
        )
        o, wrong = Operands(x, x if contender.in_place else summed, residual, residual_out, normed, self.weight), []
        for form, call in self._forms(contender).items():
            self.batches[name][form] = batch = self._captured(call, o)
            for output in summed, residual_out, normed:
                output.fill_(torch.nan)
            x.copy_(self.x), residual.copy_(self.residual)
            call(o) if contender.in_place else batch()
            if name != FLOOR and not self._is_right(form, o):
                wrong.append(form)
        return wrong

    def time(self, name: str) -> dict[str, float]:
        """Returns the microseconds of one call of each form."""
        return {form: self._microseconds(batch) / CALLS for form, batch in self.batches[name].items()}

    def settle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _forms(self, contender: Contender) -> dict[str, Callable[[Operands], object]]:
        forms = {PLAIN: contender.all_reduce}
        if contender.fused:
            forms[FUSED] = contender.fused
        if contender.name == FLOOR:
            return forms

        def then_norm(o: Operands, early: bool = False) -> None:
            contender.all_reduce(o)
            add_norm(o, early)

        if not self.on_gpu:
            add_norm = add_norm_on_cpu
            return forms | {NORM: then_norm}
        from add_norm import add_norm, may_launch_early

        forms[NORM] = then_norm
        if may_launch_early(len(self.x), self.place.ranks):
            forms[EARLY_NORM] = lambda o: then_norm(o, early=True)
        return forms

    def _captured(self, call: Callable[[Operands], object], o: Operands) -> Callable[[], object]:
        def batch() -> None:
            for _ in range(CALLS):
                call(o)

        if not self.on_gpu:
            return batch
        call(o)  # loads the kernels, and lets the library connect
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            batch()
        finally:
            graph.capture_end()
        self.kept.append(graph)
        replay: Callable[[], object] = graph.replay
        return replay

    def _is_right(self, form: str, o: Operands) -> bool:
        if form == PLAIN:
            return bool(torch.equal(o.summed, self.summed))
        close = torch.allclose(o.normed.float(), self.normed, rtol=2**-7, atol=0)
        return bool(close and torch.equal(o.residual_out.float(), self.total))

    def _microseconds(self, batch: Callable[[], object]) -> float:
        if not self.on_gpu:
            began = time.perf_counter()
            batch()
            return (time.perf_counter() - began) * 1e6
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        batch(), batch()  # these bring the ranks into step, and cover the time that the host takes to queue the rest
        start.record(), batch(), end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3


def add_norm_on_cpu(o: Operands, early: bool) -> None:
    torch.add(o.summed, o.residual, out=o.residual_out)
    o.normed.copy_(torch.rms_norm(o.residual_out.float(), o.weight.shape, o.weight.float(), o.eps))


def answer(rank: Rank, method: str, arguments: tuple[object, ...]) -> object:
    try:
        return getattr(rank, method)(*arguments)
    except Exception as error:  # noqa: BLE001 (a peer may raise anything)
        if rank.rank == 0:
            traceback.print_exc()
        rank.settle()  # which ends the rank if the device is past use
        return RuntimeError(f"{type(error).__name__}: {error}")


def main() -> None:
    folder, device = sys.argv[1:]
    rank, referee = Rank(f"{folder}/store", device), Client(f"{folder}/referee")
    referee.send(rank.rank)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = referee.recv()
            referee.send(answer(rank, method, arguments))
    os._exit(0)  # NCCL would wait for ever to destroy a communicator that graphs still use


if __name__ == "__main__":
    main()
