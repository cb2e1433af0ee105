"""Has PyTorch's flight recorder follow a group, and writes a dump for its analyzer when one fails."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

_BARRIER = "all_reduce_barrier"
_ANALYZERS_NAMES = {"barrier": _BARRIER, "monitored_barrier": _BARRIER}

# None once the dump is written.
_read_log: Callable[[], list[dict[str, Any]]] | None = list


def follow(module: ModuleType, backend: Any, group: dist.ProcessGroup | None) -> None:
    """PyTorch's recorder takes a traceback for each call, which costs more than a small call. So it must be asked for."""
    global _read_log
    size = _setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE") or ""
    if not size.isdecimal() or int(size) == 0:
        return
    module.keep_flight_log(int(size))
    _read_log = _read_log and module.flight_log
    hook = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
    if hook and group is not None and torch.__version__ < (2, 16):  # which attaches it to every group
        attached = []
        backend.record_flight(lambda: attached.append(hook.attach(group)), lambda: attached and attached.pop().remove())


def dump() -> None:
    """Writes the file that the nccl backend would, at a process's first failure."""
    global _read_log
    if not _read_log or not dist.is_initialized() or _setting("TORCH_NCCL_DUMP_ON_TIMEOUT") == "0":
        return
    read, _read_log = _read_log, None  # reading may find more failures
    if not (calls := read()):
        _read_log = read
        return
    groups: dict[str, dict[str, str]] = {}
    for call in calls:
        name, description = call["process_group"]
        if name not in groups:
            groups[name] = {"name": name, "desc": description, "ranks": str(call["ranks"] or [*range(call["size"])])}
    entries = [_entry(number, call, list(groups)) for number, call in enumerate(calls)]
    usual = Path(_setting("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch/comm_lib_trace_rank_")
    file = Path(f"{_setting('TORCH_FR_DUMP_TEMP_FILE', 'TORCH_NCCL_DEBUG_INFO_TEMP_FILE') or usual}{dist.get_rank()}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps({"version": "2.10", "pg_config": groups, "pg_status": {}, "entries": entries}))


def _entry(number: int, call: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    """The analyzer takes only the libraries that it knows, so calls bear NCCL's name."""
    name = call.pop("title").removeprefix("shoal:")
    del call["ranks"], call["size"]
    return call | {
        "record_id": number,
        "pg_id": groups.index(call["process_group"][0]),
        "op_id": call["collective_seq_id"],
        "p2p_seq_id": 0,
        "profiling_name": f"nccl:{_ANALYZERS_NAMES.get(name, name)}",
        "is_p2p": False,
        "state": "completed" if call["retired"] else "scheduled",
        "frames": [],
    }


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
