"""Runs the test functions of some modules on every rank. Usage: torchrun ... ranks.py cpu|cuda MODULE...

Importing PyTorch takes seconds, so they share one launch, and the first failure ends it.
"""

import contextlib
import faulthandler
import importlib
import os
import re
import signal
import sys
import time
import unittest
from datetime import timedelta

import shoal
import shoal.torch
import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
DEVICE = torch.device("cpu")
if sys.argv[1] == "cuda":
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
WAIT_LIMIT = timedelta(seconds=int(os.environ.get("SHOAL_TEST_PATIENCE", "120")))


def values(rank, *shape, dtype=torch.float32):
    """Small integers that depend on the rank and the position, so that any order of reduction is exact."""
    positions = torch.arange(torch.Size(shape).numel(), device=DEVICE)
    return ((positions * (rank + 2) + positions // 7 + rank) % 5 + 1).view(shape).to(dtype)


def total(*shape, dtype=torch.float32):
    return sum(values(rank, *shape) for rank in range(SIZE)).to(dtype)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 99, device=DEVICE).to(dtype)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def backend_of(group):
    return group._get_backend(DEVICE)


def since(*version):
    if torch.__version__ < version:
        raise unittest.SkipTest(f"needs PyTorch {version}")


def only_on(kind):
    if DEVICE.type != kind:
        raise unittest.SkipTest(f"needs {kind} tensors")


@contextlib.contextmanager
def failing(kind, pattern):
    try:
        yield
    except shoal.Error as error:
        assert error.kind == kind and re.search(pattern, str(error)), f"{error.kind}: {error}"
    else:
        raise AssertionError(f"no error like {pattern!r}")


@contextlib.contextmanager
def spare_group(timeout=WAIT_LIMIT, **options):
    group = dist.new_group(timeout=timeout, **options)
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


def signal_during_wait(handler):
    """Runs a signal handler once, inside the next wait, which shows as signals that find the thread in one place."""
    places = []

    def watch(number, frame):
        places.append((frame.f_code, frame.f_lasti))
        if places[-3:] == places[-1:] * 3:
            handler(number, frame)
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.05)

    signal.signal(signal.SIGALRM, watch)
    signal.setitimer(signal.ITIMER_REAL, 0.05)


def main():
    dist.init_process_group("shoal", timeout=WAIT_LIMIT)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)  # late, as many programs do
    for module in map(importlib.import_module, sys.argv[2:]):
        for name, test in list(vars(module).items()):
            if not name.startswith("test_"):
                continue
            faulthandler.dump_traceback_later(WAIT_LIMIT.total_seconds() * 1.5, exit=True)
            began = time.monotonic()
            try:
                test()
                dist.barrier()
                outcome = f"ok {module.__name__}.{name} {time.monotonic() - began:.2f} s"
            except unittest.SkipTest as reason:
                outcome = f"skipped {module.__name__}.{name}: {reason}"
            if RANK == 0:
                print(outcome, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
