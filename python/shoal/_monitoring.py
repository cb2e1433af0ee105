"""The counters and recent calls of this process's communicators, whichever front end has made them."""

import ctypes
import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import shoal

_ERROR_BYTES = 2048  # of a shoal_error
_FORKED = 9

_PathLike = str | os.PathLike[str]


def stats() -> list[dict[str, Any]]:
    """Returns the counters of each open communicator, oldest first. It involves no other rank, and never waits for one."""
    return list(_read("shoal_write_stats") or [])


def write_trace(path: _PathLike, *, beside: _PathLike | None = None) -> None:
    """Writes the recent calls of all open communicators for Perfetto, with those of a trace of PyTorch's profiler."""
    trace = _read("shoal_write_trace")
    if not trace or not trace["traceEvents"]:
        raise shoal.Error("the process has no open communicator; write the trace before destroying the groups")
    _write(path, _merge([_load(beside), trace]) if beside else trace)


def merge_traces(path: _PathLike, *sources: _PathLike) -> None:
    """Writes traces of Shoal and of PyTorch's profiler, from any ranks, as one."""
    if not sources:
        raise shoal.Error("there are no traces to merge; name them after the file to write")
    _write(path, _merge([_load(source) for source in sources]))


def _read(function: str) -> Any:
    """Returns None unless the core is loaded: loading it here would keep the process from forking."""
    try:
        core = ctypes.CDLL("libshoal-core.so", os.RTLD_NOLOAD)
    except OSError:
        return None
    with tempfile.TemporaryFile() as file:
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        if status := core[function](file.fileno(), error):
            raise shoal.Error(error.value.decode(), "forked" if status == _FORKED else "system")
        file.seek(0)
        return json.load(file)


def _load(path: _PathLike) -> dict[str, Any]:
    data = Path(path).read_bytes()
    try:
        trace = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except (ValueError, OSError, EOFError):
        trace = None
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise shoal.Error(f"{path} is no trace; pass a file from write_trace, shoal status or export_chrome_trace")
    return trace


def _write(path: _PathLike, trace: dict[str, Any]) -> None:
    Path(path).write_text(json.dumps(trace))


def _origin(trace: dict[str, Any]) -> int:
    return int(trace.get("otherData", {}).get("origin_ns", trace.get("baseTimeNanoseconds", 0)))


def _merge(traces: list[dict[str, Any]]) -> dict[str, Any]:
    """Moves all times to the first trace's origin, and gives processes whose numbers are taken new ones."""
    events: list[dict[str, Any]] = []
    taken: set[Any] = set()
    spare = 1 << 24  # above every pid of Linux
    for trace in traces:
        shift = (_origin(trace) - _origin(traces[0])) / 1000
        own = dict.fromkeys(event.get("pid") for event in trace["traceEvents"])
        renumbered = {}
        for pid in own:
            while pid in taken and (spare in taken or spare in own):
                spare += 1
            renumbered[pid] = spare if pid in taken else pid
            taken.add(renumbered[pid])
        for event in trace["traceEvents"]:
            if "pid" in event:
                event["pid"] = renumbered[event["pid"]]
            if "ts" in event:
                event["ts"] = float(event["ts"]) + shift
        events += trace["traceEvents"]
    return traces[0] | {"traceEvents": events}
