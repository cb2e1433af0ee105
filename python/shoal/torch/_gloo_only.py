"""Opens monitored_barrier to Shoal. Before version 2.14 PyTorch keeps it to Gloo."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def open_monitored_barrier(is_shoal: Callable[[dist.ProcessGroup | None], bool]) -> None:
    """It refuses a group by its name, although it needs nothing of Gloo."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: dist.ProcessGroup | None = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        if not is_shoal(group):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        limit = dist.default_pg_timeout if timeout is None else timeout
        return (group or dist.group.WORLD).monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = monitored_barrier
