"""Where a rank's threads run. A backend's own threads keep the cores that they were started on."""

import os
from dataclasses import dataclass

import shoal.torch  # noqa: F401
import torch.distributed as dist

# With the launcher's, in case it has bound this rank.
ALL = sorted(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))


@dataclass(frozen=True)
class Binding:
    caller: list[int]
    helpers: list[int]


def bindings() -> dict[str, Binding]:
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    width = max(len(ALL) // ranks, 1)
    share = ALL[rank * width % len(ALL) :][:width]
    found = {"free": Binding(ALL, ALL), "core": Binding(share[:1], share[:1]), "caller": Binding(share[:1], ALL)}
    return found | ({"share": Binding(share, share)} if width > 1 else {})


@dataclass(frozen=True)
class Contender:
    group: dist.ProcessGroup
    binding: Binding

    @staticmethod
    def make(backend: str, binding: Binding) -> "Contender":
        os.sched_setaffinity(0, binding.helpers)
        return Contender(dist.new_group(backend=backend), binding)

    def enter(self) -> dist.ProcessGroup:
        os.sched_setaffinity(0, self.binding.caller)
        return self.group
