"""What a call returns: something to wait for, on the host or on a stream."""

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal import Error, _core
from shoal.torch._batch import Batch

_MICROSECOND = timedelta(microseconds=1)
_LONGEST = 2**62


def nanoseconds(timeout: timedelta | None) -> int:
    """Returns 0 for each of PyTorch's ways to say that there is no timeout."""
    if timeout is None or timeout.days < 0:
        return 0
    return min(timeout // _MICROSECOND * 1000, _LONGEST)


class Work(dist.Work):  # type: ignore[misc]
    """Calls that have ended."""

    source: int | None = None

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future

    def result(self) -> list[Tensor]:
        return self._results

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def _source_rank(self) -> int:
        if self.source is None:
            raise Error("only a lone receive has a source rank; ask the work that irecv returned")
        return self.source

    source_rank = _source_rank

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


class Completer:
    """A thread that completes futures in the order of asking. It starts with the first."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="shoal futures", daemon=True)
        self._starting = threading.Lock()

    def add(self, task: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            task()  # a future's callback may wait for a call of its own
            return
        self._tasks.put(task)
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def stop(self) -> None:
        self._tasks.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # and with it the tensors


class HostWork(Work):
    """Calls on host memory. The core moves them on by itself; whoever first sees them end delivers them."""

    def __init__(self, comm: _core.Communicator, handle: int, batch: Batch, completer: Completer | None) -> None:
        """Without a completer, the future gets a thread of its own."""
        super().__init__(batch.results)
        self.only_receives = batch.only_receives()
        self._pending: tuple[int, Batch] | None = handle, batch
        self._comm, self._completer = comm, completer
        self._finishing = threading.Lock()
        self._error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = nanoseconds(timeout)
        if not self._finishing.acquire(blocking=False):
            self._take_turn(limit)
        try:
            self._finish(limit)
        finally:
            self._finishing.release()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._finishing.acquire(blocking=False):
            return False
        try:
            if self._pending and _core.is_done(self._pending[0]):
                self._finish(0)
            return self._pending is None
        finally:
            self._finishing.release()

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # PyTorch's C++ sees a future's error only if a callback raised it.
            ended: Future[HostWork] = Future()
            self._future = ended.then(_outcome)

            def complete() -> None:
                with self._finishing:
                    self._finish(0)
                ended.set_result(self)

            if self.is_completed():
                complete()
            elif self._completer:
                self._completer.add(complete)
            else:
                threading.Thread(target=complete, name="shoal future", daemon=True).start()
        return self._future

    def _take_turn(self, timeout: int) -> None:
        """Gets the lock from a thread that waits in the core. Giving up fails the group, as it does there."""
        try:
            acquired = self._finishing.acquire(timeout=timeout / 1e9 if timeout else -1)
        except BaseException:
            with contextlib.suppress(Error):
                self._comm.abort()
            raise
        if not acquired:
            self._comm.time_out()

    def _finish(self, timeout: int) -> None:
        if self._pending is None:
            return
        (handle, batch), self._pending = self._pending, None
        try:
            _core.finish(handle, timeout)
            batch.deliver()
        except Error as error:
            self._error = error
        except BaseException as interruption:
            self._error = Error(f"the wait for this call ended with {interruption!r}", "aborted")
            raise


def _outcome(ended: Future[HostWork]) -> list[Tensor]:
    work: HostWork = ended.value()
    work.wait()
    return work.result()


class StreamWork(Work):
    """Calls that are queued on a GPU's stream."""

    def __init__(
        self, results: list[Tensor], comm: _core.Communicator, stream: torch.cuda.Stream, end: torch.cuda.Event
    ) -> None:
        super().__init__(results)
        self._comm, self._stream, self._end = comm, stream, end

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream wait. As with NCCL, a timeout makes the host wait too."""
        current = torch.cuda.current_stream(self._stream.device)
        current.wait_event(self._end)
        if limit := nanoseconds(timeout):
            self._comm.wait_for_stream(current.cuda_stream, limit)
        elif error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def exception(self) -> BaseException | None:
        try:
            self._comm.check()
        except Error as error:
            return None if error.kind == "closed" else error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        # The future notes the stream that is current, and makes its users' streams follow that.
        future: Future[list[Tensor]] = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future
