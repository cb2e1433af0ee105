"""Where a rank's threads run. A backend's own threads keep the cores that they were started on."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import shoal.torch  # noqa: F401
import torch.distributed as dist

# With the launcher's, in case it has bound this rank.
ALL = sorted(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))


@dataclass(frozen=True)
class Binding:
    caller: list[int]
    helpers: list[int]
    policy: int = os.SCHED_OTHER
    """That of Gloo's socket thread. Normally it preempts a thread that holds a lock, and then spins for the lock."""


def bindings(backend: str) -> dict[str, Binding]:
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    width = max(len(ALL) // ranks, 1)
    share = ALL[rank * width % len(ALL) :][:width]
    found = {"free": Binding(ALL, ALL), "core": Binding(share[:1], share[:1]), "caller": Binding(share[:1], ALL)}
    if width > 1:
        found["share"] = Binding(share, share)
    if backend == "gloo":
        policies = {"batch": os.SCHED_BATCH, "idle": os.SCHED_IDLE}
        found |= {f"{how}+{name}": replace(found[how], policy=policies[name]) for how in found for name in policies}
    return found


def socket_threads() -> set[int]:
    found = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if (task / "comm").read_text().startswith("gloo_tcp"):
                found.add(int(task.name))
    return found


@dataclass(frozen=True)
class Contender:
    group: dist.ProcessGroup
    binding: Binding

    @staticmethod
    def make(backend: str, binding: Binding) -> "Contender":
        os.sched_setaffinity(0, binding.helpers)
        before, group = socket_threads(), dist.new_group(backend=backend)
        for thread in socket_threads() - before:
            os.sched_setscheduler(thread, binding.policy, os.sched_param(0))
        return Contender(group, binding)

    def enter(self) -> dist.ProcessGroup:
        os.sched_setaffinity(0, self.binding.caller)
        return self.group
