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

_open_teams: list["Team"] = []


@dataclass
class _Lane:
    """A communicator on a GPU. Its kernels run in order, so the latest call's stream stands for them all."""

    comm: _core.Communicator
    side: torch.cuda.Stream  # for asynchronous calls
    latest: torch.cuda.Stream


class Team:
    """The host's communicator is made at once. A GPU's waits for the first tensor, which tells the device."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: int, options: Options) -> None:
        self.store, self.rank, self.size, self.timeout, self.options = store, rank, size, timeout, options
        self._host = self._join("host", rank, size, _core.NO_DEVICE)
        self._host_timeout = timeout
        self.collectives = 0  # calls that start together count as one
        self._gpu: torch.device | None = None
        # The whole group's is under None, and a pair's under the peer.
        self._lanes: dict[int | None, _Lane] = {}
        self._pairs_apart = True
        self._joining = threading.Lock()
        # Their tensors must stay alive even if the program drops the work.
        self._started: collections.deque[HostWork] = collections.deque()
        self._completer = Completer()
        _open_teams.append(self)

    def batch(self) -> Batch:
        return Batch(self.rank, self.size)

    def connect(self, device: torch.device) -> None:
        """Makes the GPU's communicator now. Every rank must, and it then serves sends and receives too."""
        self._lane(device, None)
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
        for lane in list(self._lanes.values()):
            for stream in lane.latest, torch.cuda.current_stream(self._gpu):
                lane.comm.wait_for_stream(stream.cuda_stream, timeout or self.timeout)
        batch = self.batch()
        batch.barrier(CPU)
        return self.launch(batch, asynchronous, timeout)

    def abort(self) -> None:
        for comm in self._communicators():
            with contextlib.suppress(Error):
                comm.abort()
        self.close()

    def close(self) -> None:
        """Lets calls end, except receives. Raises a GPU's failure that no later call had the chance to report."""
        if self not in _open_teams:
            return
        _open_teams.remove(self)
        try:
            for work in list(self._started):
                if not work.only_receives:
                    with contextlib.suppress(Error):
                        work.wait()
            for lane in self._lanes.values():
                if not lane.comm.has_reported_failure:
                    lane.comm.wait_for_stream(lane.latest.cuda_stream, self.timeout)
        finally:
            for comm in self._communicators():
                with contextlib.suppress(Error):
                    comm.close()
            self._completer.stop()
            self._reap()

    def _communicators(self) -> list[_core.Communicator]:
        return [*(lane.comm for lane in self._lanes.values()), self._host]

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
            lane = self._lane(batch.device, peer)
            calls = [(*call[:3], int(peer > self.rank), *call[4:]) for call in batch.calls]
        else:
            lane, calls = self._lane(batch.device, None), batch.calls
        stream = torch.cuda.current_stream(batch.device)
        if asynchronous:
            for tensor in batch.tensors:
                tensor.record_stream(lane.side)
            lane.side.wait_stream(stream)
            stream = lane.side
        lane.comm.run(calls, batch.compression, 0, stream.cuda_stream)
        lane.latest = stream
        if batch.copies:
            with torch.cuda.stream(stream):
                batch.deliver()
        return StreamWork(batch.results, lane.comm, stream, stream.record_event())

    def _lane(self, device: torch.device, peer: int | None) -> _Lane:
        if peer not in self._lanes or device != self._gpu:
            with self._joining:
                if self._gpu not in (None, device):
                    raise Error(f"this group's rank {self.rank} uses {self._gpu}; make another group for {device}")
                if peer not in self._lanes:
                    self._lanes[peer], self._gpu = self._new_lane(device, peer), device
        return self._lanes[peer]

    def _new_lane(self, device: torch.device, peer: int | None) -> _Lane:
        self._host.check()
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise Error("a group's first GPU call cannot be captured; make the call once before the capture")
            stream = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
            if peer is None:
                return _Lane(self._join("gpu", self.rank, self.size, device.index), stream, stream)
            name = f"gpu {min(self.rank, peer)} {max(self.rank, peer)}"
            return _Lane(self._join(name, int(self.rank > peer), 2, device.index), stream, stream)


@atexit.register
def _close_all() -> None:
    """After an uncaught exception the other ranks may be anywhere, so nothing waits for them."""
    with contextlib.ExitStack() as closing:
        for team in _open_teams:
            closing.callback(team.abort if hasattr(sys, "last_value") else team.close)


os.register_at_fork(after_in_child=_open_teams.clear)
