"""An installed package compiles its backend once, whatever happens to a builder. Usage: compiling.py FOLDER

Only the first build is real. For the others a script stands in for the compiler, and hands out that module.
"""

import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import shoal.torch
import torch
import torch.distributed as dist
import torch.utils.cpp_extension
from shoal.torch import __main__ as command

FOLDER = Path(sys.argv[1])
CACHE, COMPILER, LOG, STALL = FOLDER / "cache", FOLDER / "c++", FOLDER / "log", FOLDER / "stall"


def start(target, **environment):
    def run():
        os.setpgid(0, 0)
        os.environ.update({name: str(value) for name, value in environment.items()})
        target()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def succeed(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


def use():
    dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.tensor([3.0])
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
    assert tensor == 6
    dist.destroy_process_group()


def meet():
    """Both ranks start the clock together, so that only the compiling can outlast the timeout."""
    rank, store = int(os.environ["RANK"]), dist.FileStore(os.environ["STORE"])
    store.set(f"here {rank}", "")
    store.wait(["here 0", "here 1"])
    dist.init_process_group("shoal", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=3))
    assert (shoal._extension._user_cache(name) / name).exists()
    dist.barrier()
    dist.destroy_process_group()


def miss_the_compiler():
    try:
        use()
    except shoal.Error as error:
        assert "no C++ compiler 'absent++'" in str(error) and "python -m shoal.torch" in str(error), error
    else:
        raise AssertionError("no error")


def build_ahead():
    sys.argv[1:] = []
    shoal._allocator.extension = lambda: None
    command.main()


succeed(start(use))
name = shoal.torch._EXTENSION._file_name()
real = shoal._extension._user_cache(name) / name
COMPILER.write_text(f"""#!/bin/sh
for output; do :; done
case "$*" in
  *" -c "*) echo compiled >>{LOG}; [ -e {STALL} ] && sleep 100; sleep ${{PAUSE:-0}}; touch "$output" ;;
  *-shared*) cp {real} "$output" ;;
  *) exec c++ "$@" ;;
esac
""")
COMPILER.chmod(0o755)

succeed(start(miss_the_compiler, SHOAL_CACHE_DIR=CACHE, CXX="absent++"))

STALL.touch()
doomed = start(use, SHOAL_CACHE_DIR=CACHE, CXX=COMPILER)
while not LOG.exists():
    assert doomed.is_alive()
    time.sleep(0.05)
time.sleep(0.2)
STALL.unlink()
elsewhere = next(CACHE.rglob("*.build-*")).with_name(f"{real.stem}.build-another host@1")
elsewhere.mkdir()
ranks = [start(use, SHOAL_CACHE_DIR=CACHE, CXX=COMPILER) for _ in range(3)]
os.kill(doomed.pid, signal.SIGKILL)  # which leaves its ninja running
succeed(*ranks)
os.killpg(doomed.pid, signal.SIGTERM)
assert LOG.read_text().count("compiled") == 2
assert list(CACHE.rglob("*.build-*")) == [elsewhere]

ranks = []
for late in 0, 1:  # the first rank waits in the core, and the other on the store
    job = {"STORE": FOLDER / f"store {late}", "CXX": COMPILER, "PAUSE": 5}
    ranks += [start(meet, RANK=late, SHOAL_CACHE_DIR=FOLDER / f"host {late}", **job), start(meet, RANK=1 - late, **job)]
succeed(*ranks)

succeed(start(build_ahead, CXX=COMPILER))
succeed(start(use, SHOAL_CACHE_DIR=FOLDER / "empty", CXX="absent++"))
