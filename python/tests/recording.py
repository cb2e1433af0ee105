"""PyTorch's flight recorder, when it is asked for."""

import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import RANK, failing, since, spare_group, values


def calls_in(dump, group):
    entries = pickle.loads(dump).get("entries", [])
    return [entry["input_sizes"] for entry in entries if entry["process_group"][0] == group.group_name]


def test_calls_are_recorded_and_dumped_at_a_failure():
    since(2, 14)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TORCH_FR_BUFFER_SIZE": "100", "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/rank"}
        with mock.patch.dict(os.environ, settings), spare_group() as group:
            dist.all_reduce(values(RANK, 3, 5), group=group)
            assert calls_in(torch._C._distributed_c10d._dump_fr_trace(), group) == [[[3, 5]]]
            dist.barrier()
            with failing("mismatch", "float32"):
                dist.all_reduce(values(RANK, 4 + RANK), group=group)
                dist.barrier(group)
            assert calls_in(Path(folder, f"rank{RANK}").read_bytes(), group)[:2] == [[[3, 5]], [[4 + RANK]]]
