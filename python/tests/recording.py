"""The flight recorder, when it is asked for."""

import contextlib
import io
import os
import pickle
import sys
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from ranks import NEXT, PREVIOUS, RANK, SIZE, blank, failing, since, spare_group, values


def test_pytorchs_recorder_sees_calls():
    since(2, 14)
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="100"):
        group = dist.new_group()
    dist.all_reduce(values(RANK, 3, 5), group=group)
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    assert [entry["input_sizes"] for entry in entries if entry["process_group"][0] == group.group_name] == [[[3, 5]]]
    dist.destroy_process_group(group)


def test_pytorchs_analyzer_finds_a_mismatch_in_the_dumps():
    from torch.distributed.flight_recorder.components.builder import build_db
    from torch.distributed.flight_recorder.components.config_manager import JobConfig
    from torch.distributed.flight_recorder.components.loader import read_dir

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        settings = {"TORCH_FR_BUFFER_SIZE": "100", "TORCH_FR_DUMP_TEMP_FILE": f"{folders[0]}/rank_"}
        with mock.patch.dict(os.environ, settings), spare_group() as group:
            dist.all_gather([blank(2) for _ in range(SIZE)], values(RANK, 2), group)
            dist.reduce_scatter(blank(2), [blank(2)] * SIZE, group=group)
            sending = dist.isend(values(RANK, 3), NEXT, group)
            dist.recv(blank(3), PREVIOUS, group)
            sending.wait()
            dist.barrier()
            with failing("mismatch", "float32"):
                dist.all_reduce(values(RANK, 77 + (RANK == 1)), group=group)
        if RANK == 0:
            with mock.patch.object(sys, "argv", ["torchfrtrace"]), contextlib.redirect_stdout(io.StringIO()):
                flags = JobConfig().parse_args([own, "--prefix", "rank_", "--allow-incomplete-ranks"])
                details, version = read_dir(flags)
                calls = [
                    call for call in build_db(details, flags, version).collectives if call.pg_desc == group.group_name
                ]
            found = [(call.collective_name, call.pass_check) for call in calls]
            assert found == [("nccl:all_gather", True), ("nccl:reduce_scatter", True), ("nccl:all_reduce", False)], (
                found
            )
        dist.barrier()
