"""Runs the distributed_test.py of the installed PyTorch on the backend `shoal`. It needs `pip install expecttest`.

The tests are those that PyTorch runs on Gloo, or with `cuda` on NCCL. All ranks share GPU 0, so start that under
`shoal run --mps`. Each test gets new processes, which are forked because importing PyTorch takes longer than most tests.
"""

import argparse
import collections
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

PASSED, FAILED, SKIPPED, NEEDS_GPUS = "passed", "FAILED", "skipped", "need a second GPU"
# Gloo's barrier goes through rank 0, and its error says so. Shoal's names the rank that did not come.
WORDING, GLOOS_WORDS = "expect Gloo's wording", 'waiting for send/recv from rank 0" does not match "shoal: Rank'


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=1, help="how many tests run at once")
    parser.add_argument("--run", type=re.compile, default="", help="a pattern for the tests' names")
    parser.add_argument("--patience", type=int, default=120, help="seconds for each test")
    parser.add_argument("--peer", action="store_true", help="leave the tests on Gloo or NCCL, for comparison")
    return parser.parse_args()


def load_suite(flags):
    """Imports the suite without starting the GPU's driver, which a forked rank could not use afterwards."""
    on_gpu = flags.device == "cuda"
    os.environ.update(BACKEND="nccl" if on_gpu else "gloo", WORLD_SIZE=str(flags.ranks), OMP_NUM_THREADS="1")
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", MASTER_ADDR="127.0.0.1")
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in "shoal.torch", "torch._dynamo":
        importlib.import_module(name)
    helpers = importlib.import_module("torch.testing._internal.common_distributed")
    helpers.skip_if_lt_x_gpu = lambda *_, **__: unittest.skip(NEEDS_GPUS if on_gpu else SKIPPED)
    helpers.skip_if_no_gpu = unittest.skipUnless(on_gpu, SKIPPED)
    helpers.skip_if_small_worldsize = unittest.skipIf(
        flags.ranks < 4, SKIPPED
    )  # PyTorch asks for 8, to save its CI time
    helpers.nccl_skip_if_lt_x_gpu = helpers.require_n_gpus_for_nccl_backend = lambda *_: lambda test: test
    helpers.init_multigpu_helper = lambda ranks, _: {rank: [0] for rank in range(ranks)}
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.PROFILING_SUPPORTED_BACKENDS.append("shoal")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("shoal")
    return suite, helpers


def on_shoal(make_group, peer):
    """Many tests name the backend of a group themselves."""

    @functools.wraps(make_group)
    def make(*values, **keywords):
        call = inspect.signature(make_group).bind(*values, **keywords)
        if call.arguments.get("backend") == peer:
            call.arguments["backend"] = "shoal"
        return make_group(*call.args, **call.kwargs)

    return make


def run_rank(rank, name, folder):
    """As the suite's own TestDistBackend._run, which wants a GPU for each rank."""
    with open(folder / "log", "a") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    faulthandler.dump_traceback_later(FLAGS.patience, exit=True)
    os.environ["TEMP_DIR"] = str(folder)
    dist, case = SUITE.dist, Case(name)
    case.rank, case.file_name = rank, str(folder / "store")
    set_device = SUITE.torch.cuda.set_device
    SUITE.torch.cuda.set_device = lambda _: set_device(0)
    if not FLAGS.peer:
        dist.init_process_group = on_shoal(dist.init_process_group, SUITE.BACKEND)
        dist.new_group = on_shoal(dist.new_group, SUITE.BACKEND)
        if name == "test_get_backend":
            SUITE.BACKEND = "shoal"
    timeout = timedelta(seconds=SUITE.CUSTOM_PG_TIMEOUT.get(name, SUITE.default_pg_timeout))
    dist.init_process_group(SUITE.BACKEND, case.init_method, timeout, FLAGS.ranks, rank)
    case._barrier()
    HELPERS.common_utils.set_rng_seed()
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        sys.exit(HELPERS.TEST_SKIPS["generic"].exit_code)
    case._barrier()
    dist.destroy_process_group()


class Run:
    """One test's ranks."""

    def __init__(self, name, folder):
        self.name, self.folder, self.began = name, folder, time.monotonic()
        for inner in "barrier", "test_dir":
            (folder / inner).mkdir(parents=True)
        fork = multiprocessing.get_context("fork")
        self.ranks = [fork.Process(target=run_rank, args=(rank, name, folder)) for rank in range(FLAGS.ranks)]
        for rank in self.ranks:
            rank.start()

    def outcome(self):
        """Returns None while the test goes on. The first rank that does not pass decides."""
        codes = [rank.exitcode for rank in self.ranks]
        code = next(filter(None, codes), None)
        if code is None:
            return None if None in codes else PASSED
        for rank in self.ranks:
            rank.kill()
            rank.join()
        if code in {skip.exit_code for skip in HELPERS.TEST_SKIPS.values()}:
            return SKIPPED
        log = (self.folder / "log").read_text(errors="replace")
        if "invalid device ordinal" in log:
            return NEEDS_GPUS
        if GLOOS_WORDS in log:
            return WORDING
        print(log[-3000:])
        return FAILED


def main(scratch):
    counts, waiting, running = collections.Counter(), [], []
    for name in filter(FLAGS.run.search, unittest.defaultTestLoader.getTestCaseNames(Case)):
        reason = getattr(getattr(Case, name), "__unittest_skip_why__", None)
        if reason is None:
            waiting.append(name)
        else:
            counts[NEEDS_GPUS if reason == NEEDS_GPUS else SKIPPED] += 1
    while waiting or running:
        while waiting and len(running) < FLAGS.jobs:
            running.append(Run(name := waiting.pop(0), scratch / name))
        wait([rank.sentinel for run in running for rank in run.ranks if rank.is_alive()], timeout=0.2)
        for run in list(running):
            if outcome := run.outcome():
                running.remove(run)
                counts[outcome] += 1
                print(f"{run.name}: {outcome} ({time.monotonic() - run.began:.1f} s)", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts[FAILED] > 0 or counts[PASSED] == 0


if __name__ == "__main__":
    FLAGS = parse()
    SUITE, HELPERS = load_suite(FLAGS)
    Case = type("Case", (SUITE.TestDistBackend, SUITE.DistributedTest._DistTestBase), {})
    Case.test_nccl_high_priority_stream = None  # which calls NCCL's own class
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
