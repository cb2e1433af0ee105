"""Calls that are held back to start together, and what becomes of them if their block fails."""

from collections.abc import Callable, Generator
from datetime import timedelta
from types import FrameType

from torch import Tensor
from torch.futures import Future

from shoal import Error
from shoal.torch._batch import Batch
from shoal.torch._work import Work


class Coalesced:
    def __init__(self, batch: Batch, managed: bool) -> None:
        """`managed` says that a `with` block will either start the batch or raise."""
        self.batch, self.managed = batch, managed
        self.started: Work | None = None
        self.closed = False  # to further calls


class HeldWork(Work):
    """A call of a coalesced batch. It stands for the batch's work, once there is one."""

    def __init__(self, coalesced: Coalesced) -> None:
        super().__init__([])
        self._coalesced = coalesced

    def wait(self, timeout: timedelta | None = None) -> bool:
        held = self._coalesced
        # PyTorch waits for a blocking call at once, but in a block it is meant to end with the block.
        if held.managed and not held.closed:
            return True
        return self._started().wait(timeout)

    def is_completed(self) -> bool:
        return self._started().is_completed()

    def get_future(self) -> Future[list[Tensor]]:
        return self._started().get_future()

    def result(self) -> list[Tensor]:
        return self._started().result()

    def exception(self) -> BaseException | None:
        return self._started().exception()

    def _started(self) -> Work:
        if self._coalesced.started is None:
            raise Error("this call has not been made, as its coalescing has failed or not ended; wait after its end")
        return self._coalesced.started


def after_the_block(caller: FrameType, action: Callable[[], None]) -> bool:
    """Gives _coalescing_manager the `finally` that it lacks, and says whether that is the caller.

    After an exception PyTorch would keep every later all-reduce to itself, where no backend can see it.
    """
    if caller.f_code.co_name != "_coalescing_manager" or caller.f_back is None:
        return False
    context = caller.f_back.f_locals.get("self")  # contextlib's, in __enter__
    if context is None or not hasattr(context, "gen"):
        return False
    context.gen = _finally(context.gen, action)
    next(context.gen)
    return True


def _finally(manager: Generator[object, None, None], action: Callable[[], None]) -> Generator[None, None, None]:
    try:
        yield
    except BaseException as error:  # noqa: BLE001 (the manager raises it again)
        manager.throw(error)
    else:
        next(manager, None)
    finally:
        action()
