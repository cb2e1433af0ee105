"""Has PyTorch's flight recorder follow a group, and writes its dump when that fails."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_c10d = torch._C._distributed_c10d
_has_dumped = False


def follow(backend: Any, group: dist.ProcessGroup | None) -> None:
    """From version 2.16 PyTorch attaches the recorder itself, and before 2.14 it keeps it to its own backends."""
    if _is_wanted() and group is not None and torch.__version__ < (2, 16):
        hooks = []
        backend.record_flight(
            lambda: hooks.append(_c10d.FlightRecorderHook.attach(group)), lambda: hooks and hooks.pop().remove()
        )


def dump() -> None:
    """Writes the file that the nccl backend would, at a process's first failure."""
    global _has_dumped
    if _has_dumped or not _is_wanted() or not dist.is_initialized() or _setting("TORCH_NCCL_DUMP_ON_TIMEOUT") == "0":
        return
    _has_dumped = True
    usual = Path(_setting("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch/comm_lib_trace_rank_")
    file = Path(f"{_setting('TORCH_FR_DUMP_TEMP_FILE', 'TORCH_NCCL_DEBUG_INFO_TEMP_FILE') or usual}{dist.get_rank()}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(_c10d._dump_fr_trace(True, True, False))


def _is_wanted() -> bool:
    """The recorder takes a traceback for each call, which costs more than a small call. So it must be asked for."""
    size = _setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE") or ""
    return size.isdecimal() and int(size) > 0 and hasattr(_c10d, "FlightRecorderHook")


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
