"""Runs a function in one forked process per rank. The parent has loaded the libraries, but has not used them."""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback

FORK = multiprocessing.get_context("fork")
WAIT_LIMIT = float(os.environ.get("SHOAL_TEST_PATIENCE", "120"))


class World:
    """What the ranks share, outside the library under test."""

    def __init__(self, size):
        self.size = size
        self.barrier = FORK.Barrier(size, timeout=WAIT_LIMIT)
        self.signal = FORK.Event()
        self._mail = FORK.Array("B", 128, lock=False)

    def broadcast(self, data):
        """Returns the 128 bytes of the one rank that passes some."""
        if data is not None:
            self._mail[:] = bytes(byte % 256 for byte in data)
        self.barrier.wait()
        received = bytes(self._mail)
        self.barrier.wait()
        return received


def _serve(function, rank, world, pipe):
    faulthandler.dump_traceback_later(WAIT_LIMIT, exit=True)
    try:
        pipe.send(function(rank, world))
    except BaseException:  # noqa: BLE001
        print(f"rank {rank} of {world.size}: {traceback.format_exc()}", file=sys.stderr)
        world.barrier.abort()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def launch(size, function, victim=None):
    """Returns what each rank's function(rank, world) returned. Only the victim may die."""
    started, world = time.monotonic(), World(size)
    pipes = [FORK.Pipe(duplex=False) for _ in range(size)]
    processes = [FORK.Process(target=_serve, args=(function, rank, world, pipes[rank][1])) for rank in range(size)]
    sys.stdout.flush()
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    codes = {rank: process.exitcode for rank, process in enumerate(processes) if rank != victim}
    assert not any(codes.values()), f"{function.__name__}: the ranks ended with {codes}"
    print(f"{function.__name__}, in {size} processes: {time.monotonic() - started:.1f} s", flush=True)
    return [None if rank == victim else pipes[rank][0].recv() for rank in range(size)]


def uses_shoal():
    with open("/proc/self/maps") as maps:
        return "libshoal-core.so" in maps.read()
