"""Names in errors, counters and traces."""

import json
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import shoal
import torch
import torch.distributed as dist
from ranks import RANK, SIZE, failing, spare_group, values

NAME = 'the "eval"\ngroup'


def test_errors_name_the_global_rank_and_the_group():
    absent, waiter = SIZE - 1, SIZE - 2
    world = dist.new_group()
    group = dist.new_group([waiter, absent], group_desc="eval", timeout=timedelta(seconds=60))
    cause = rf'^shoal: [a-z ]+: rank {absent} \(group "eval", member 1, .*\) has not made the call'
    if waiter == RANK:
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.3))
        with failing("timeout", rf'{cause}.* Rank {waiter} \(group "eval", member 0\) gave up .* the program set'):
            dist.all_reduce(torch.ones(3), group=group)
        world.abort()
    elif absent != RANK:
        with failing("aborted", rf"{cause}.* After that, rank {waiter} .* aborted this communicator"):
            dist.all_reduce(torch.ones(3), group=world)
    dist.barrier()
    dist.destroy_process_group(world)
    if waiter <= RANK:
        dist.destroy_process_group(group)


def test_stats_count_by_group_and_collective():
    with spare_group(group_desc=NAME) as group:
        for _ in range(100):
            dist.all_reduce(torch.ones(3), group=group)
        dist.broadcast(torch.ones(1 << 20), 0, group=group)
        [own] = [entry for entry in shoal.stats() if entry["group"] == NAME]
        assert (own["job_rank"], own["size"]) == (RANK, SIZE), own
        counts = {name: (calls["calls"], calls["bytes"]) for name, calls in own["calls"].items()}
        assert counts == {"allreduce": (100, 1200), "broadcast": (1, 4 << 20)}, own
        assert own["calls"]["broadcast"]["time_s"] > 0, own


def test_a_long_trace_lies_on_the_profilers_clock():
    with (
        mock.patch.dict(os.environ, SHOAL_TRACE_CALLS="1000"),
        spare_group(group_desc="traced") as group,  # the profiler would not escape NAME
        tempfile.TemporaryDirectory() as folder,
    ):
        theirs, ours, both = (Path(folder, name) for name in ("theirs", "ours", "both"))
        for _ in range(200):
            dist.all_reduce(values(RANK, 3), group=group)
        with torch.profiler.profile() as profile, torch.profiler.record_function("step"):
            time.sleep(0.01)
            dist.barrier(group)
            time.sleep(0.01)
        profile.export_chrome_trace(str(theirs))
        shoal.write_trace(ours)
        shoal.write_trace(both, beside=theirs)
        assert len({json.loads(file.read_text())["baseTimeNanoseconds"] for file in (theirs, ours)}) == 1
        events = json.loads(both.read_text())["traceEvents"]
        calls = [event for event in events if event.get("args", {}).get("group") == "traced"]
        [step] = [event for event in events if event.get("name") == "step"]
        assert [call["name"] for call in calls] == 200 * ["allreduce"] + ["barrier"], calls
        assert calls[-2]["ts"] < step["ts"] < calls[-1]["ts"] < step["ts"] + step["dur"], (step, calls[-2:])


def test_a_trace_of_the_last_release_merges():
    old = {
        "traceEvents": [{"name": "barrier", "ph": "X", "pid": 1, "tid": 1 << 20, "ts": 1.5, "dur": 2, "args": {}}],
        "otherData": {"format": "shoal-trace", "version": 1, "origin_ns": "7000"},
    }
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours, both = (Path(folder, name) for name in ("theirs", "ours", "both"))
        theirs.write_text(json.dumps({"traceEvents": [{"pid": 1, "ts": 3}], "baseTimeNanoseconds": 5000}))
        ours.write_text(json.dumps(old))
        shoal.merge_traces(both, theirs, ours)
        first, second = json.loads(both.read_text())["traceEvents"]
        assert (first["ts"], second["ts"]) == (3, 3.5) and first["pid"] != second["pid"]
        theirs.write_text("[")
        with failing("invalid", "is no trace"):
            shoal.merge_traces(both, theirs)
