"""Shoal: collective communication for GPUs and host memory.

Import `shoal.torch` for the PyTorch backend. No import starts a thread or loads Shoal's core, so a process may
fork until it makes its first group.
"""

from pathlib import Path

from shoal._monitoring import merge_traces, stats, write_trace

__all__ = ["Error", "library_dir", "merge_traces", "stats", "write_trace"]
__version__: str = Path(__file__).with_name("VERSION").read_text().strip()


class Error(RuntimeError):
    """A failure that Shoal has diagnosed. The message names the rank at fault, or says what to change."""

    kind: str
    """One of invalid, closed, mismatch, rank_lost, timeout, aborted, device, system, forked and reentered."""

    def __init__(self, message: str, kind: str = "invalid") -> None:
        super().__init__(message if message.startswith("shoal: ") else "shoal: " + message)
        self.kind = kind


def library_dir() -> Path:
    """Returns the folder that holds libnccl.so.2 and Shoal's other libraries."""
    package = Path(__file__).resolve().parent
    for folder in package / "lib", package.parent.parent / "build/lib":  # installed, or in a checkout
        if folder.is_dir():
            return folder
    raise Error(f"{package} has no libraries; install it with pip, or run make in its checkout", "system")
