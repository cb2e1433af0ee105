"""A group's communicators, and how a batch starts on them."""

import atexit
import collections
import contextlib
import os
import sys
import threading
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shoal import Error, _core
from shoal.torch import _rendezvous
from shoal.torch._batch import Batch
from shoal.torch._options import Options
from shoal.torch._work import Completer, HostWork, StreamWork, Work

CPU = torch.device("cpu")
_HIGH_PRIORITY = -1

_open: list["Communicators"] = []


@dataclass
class _GpuCommunicator:
    """A communicator on a GPU. Its kernels run in order, so the latest call's stream stands for them all."""

    comm: _core.Communicator
    side: torch.cuda.Stream  # for asynchronous calls
    latest: torch.cuda.Stream


class Communicators:
    """The host's communicator is made at once. A GPU's waits for the first tensor, which tells the device."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: int, options: Options) -> None:
        self.store, self.rank, self.size, self.timeout, self.options = store, rank, size, timeout, options
        self._host = self._join("host", rank, size, _core.NO_DEVICE)
        self._host_timeout = timeout
        self.collectives = 0  # calls that start together count as one
        self._device: torch.device | None = None
        # The whole group's is under None, and a pair's under the peer.
        self._gpu_comms: dict[int | None, _GpuCommunicator] = {}
        self._pairs_apart = True
        self._joining = threading.Lock()
        # Their tensors must stay alive even if the program drops the work.
        self._started: collections.deque[HostWork] = collections.deque()
        self._completer = Completer()
        _open.append(self)

    def batch(self) -> Batch:
        return Batch(self.rank, self.size)

    def connect(self, device: torch.device) -> None:
        """Makes the GPU's communicator now. Every rank must, and it then serves sends and receives too."""
        self._gpu_comm(device, None)
        self._pairs_apart = False

    def launch(self, batch: Batch, asynchronous: bool, timeout: int = 0, peer: int | None = None) -> Work:
        """Starts a batch. `peer` marks a lone send or receive, which the other ranks know nothing of."""
        if not batch.calls:
            return Work([])
        if batch.device == CPU:
            work = self._launch_on_host(batch, asynchronous, timeout or self.timeout)
        else:
            work = self._launch_on_gpu(batch, asynchronous, peer)
        self.collectives += not batch.only_transfers()
        return work

    def barrier(self, asynchronous: bool, timeout: int = 0) -> Work:
        """As with NCCL, a rank arrives only when its GPU has done what was queued."""
        for gpu in list(self._gpu_comms.values()):
            for stream in gpu.latest, torch.cuda.current_stream(self._device):
                gpu.comm.wait_for_stream(stream.cuda_stream, timeout or self.timeout)
        batch = self.batch()
        batch.barrier(CPU)
        return self.launch(batch, asynchronous, timeout)

    def abort(self) -> None:
        for comm in self._all():
            with contextlib.suppress(Error):
                comm.abort()
        self.close()

    def close(self) -> None:
        """Lets calls end, except receives. Raises a GPU's failure that no later call had the chance to report."""
        if self not in _open:
            return
        _open.remove(self)
        try:
            for work in list(self._started):
                if not work.only_receives:
                    with contextlib.suppress(Error):
                        work.wait()
            for gpu in self._gpu_comms.values():
                if not gpu.comm.has_reported_failure:
                    gpu.comm.wait_for_stream(gpu.latest.cuda_stream, self.timeout)
        finally:
            for comm in self._all():
                with contextlib.suppress(Error):
                    comm.close()
            self._completer.stop()
            self._reap()

    def _all(self) -> list[_core.Communicator]:
        return [*(gpu.comm for gpu in self._gpu_comms.values()), self._host]

    def _join(self, name: str, rank: int, size: int, device: int) -> _core.Communicator:
        settings = [f"SHOAL_TIMEOUT={max(self.timeout // 1_000_000, 1)}ms", *self.options._settings()]
        return _rendezvous.join(self.store, name, rank, size, device, settings, self.timeout)

    def _launch_on_host(self, batch: Batch, asynchronous: bool, timeout: int) -> Work:
        if timeout == self._host_timeout:
            timeout = 0  # the communicator's setting needs no timer for each call
        if not asynchronous:
            self._host.run(batch.calls, batch.compression, timeout)
            batch.deliver()
            self._reap()
            return Work(batch.results)
        self._reap()
        handle = self._host.start(batch.calls, batch.compression, timeout)
        # Collectives end in order, but a transfer may wait for long.
        work = HostWork(self._host, handle, batch, None if batch.only_transfers() else self._completer)
        self._started.append(work)
        return work

    def _reap(self) -> None:
        """Forgets work that has ended. The first that has not goes to the back, so it holds up no other."""
        while self._started:
            try:
                work = self._started.popleft()
            except IndexError:  # another thread took the last
                return
            if not work.is_completed():
                self._started.append(work)
                return

    def _launch_on_gpu(self, batch: Batch, asynchronous: bool, peer: int | None) -> Work:
        assert batch.device is not None
        if peer is not None and self._pairs_apart and peer != self.rank and 0 <= peer < self.size:
            gpu = self._gpu_comm(batch.device, peer)
            calls = [(*call[:3], int(peer > self.rank), *call[4:]) for call in batch.calls]
        else:
            gpu, calls = self._gpu_comm(batch.device, None), batch.calls
        stream = torch.cuda.current_stream(batch.device)
        if asynchronous:
            for tensor in batch.tensors:
                tensor.record_stream(gpu.side)
            gpu.side.wait_stream(stream)
            stream = gpu.side
        gpu.comm.run(calls, batch.compression, 0, stream.cuda_stream)
        gpu.latest = stream
        if batch.copies:
            with torch.cuda.stream(stream):
                batch.deliver()
        return StreamWork(batch.results, gpu.comm, stream, stream.record_event())

    def _gpu_comm(self, device: torch.device, peer: int | None) -> _GpuCommunicator:
        if peer not in self._gpu_comms or device != self._device:
            with self._joining:
                if self._device not in (None, device):
                    raise Error(f"this group's rank {self.rank} uses {self._device}; make another group for {device}")
                if peer not in self._gpu_comms:
                    self._gpu_comms[peer], self._device = self._new_gpu_comm(device, peer), device
        return self._gpu_comms[peer]

    def _new_gpu_comm(self, device: torch.device, peer: int | None) -> _GpuCommunicator:
        self._host.check()
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise Error("a group's first GPU call cannot be captured; make the call once before the capture")
            stream = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
            if peer is None:
                return _GpuCommunicator(self._join("gpu", self.rank, self.size, device.index), stream, stream)
            name = f"gpu {min(self.rank, peer)} {max(self.rank, peer)}"
            return _GpuCommunicator(self._join(name, int(self.rank > peer), 2, device.index), stream, stream)


@atexit.register
def _close_all() -> None:
    """After an uncaught exception the other ranks may be anywhere, so nothing waits for them."""
    with contextlib.ExitStack() as closing:
        for comms in _open:
            closing.callback(comms.abort if hasattr(sys, "last_value") else comms.close)


os.register_at_fork(after_in_child=_open.clear)
