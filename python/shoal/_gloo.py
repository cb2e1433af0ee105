"""Makes PyTorch's backend `gloo` mean Shoal, for `shoal run --gloo`.

Groups keep the name, because programs and PyTorch itself test for it. `replace` runs in the middle of `import torch`,
so the backend is imported only when a group is made.
"""

import datetime
import os
import sys
import types
from typing import Any


def replace(dist: Any) -> None:
    if not dist.is_available():
        return
    if sys.modules["torch"].__version__ >= (2, 14):
        # Backends of one type share a group's slot, so with the default type this would displace another plugin.
        kind = dist.ProcessGroup.BackendType.GLOO
        dist.Backend.register_backend("gloo", _create, extended_api=True, devices=["cpu", "cuda"], _backend_type=kind)
    else:
        dist.distributed_c10d.ProcessGroupGloo = _stand_in(dist.ProcessGroupGloo)


def _create(given: Any, options: object) -> Any:
    import shoal.torch

    interfaces = os.environ.get("GLOO_SOCKET_IFNAME")  # whole names, which Shoal's syntax marks with a leading =
    settings = [f"SHOAL_SOCKET_IFNAME=={interfaces}"] if interfaces else []
    # PyTorch gives Gloo no options. In a mixed group they are the other backend's.
    return shoal.torch._create(given, options if isinstance(options, shoal.torch.Options) else None, *settings)


def _stand_in(gloo: type) -> type:
    """Older versions ignore a registration under this name. They call Gloo's class, and check the result's type."""
    made: set[type] = set()

    class Redirecting(type):
        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            if len(args) != 3 or not isinstance(keywords.get("timeout"), datetime.timedelta):
                return gloo(*args, **keywords)  # a program's own call, with Gloo's options
            store, rank, size = args
            given = types.SimpleNamespace(
                store=store,
                group_rank=rank,
                group_size=size,
                timeout=keywords["timeout"],
                group_id="",
                global_ranks_in_group=[],
            )
            backend = _create(given, None)
            made.add(type(backend))
            return backend

        def __instancecheck__(cls, value: object) -> bool:
            return type(value) in made or isinstance(value, gloo)

        def __getattr__(cls, name: str) -> Any:
            return getattr(gloo, name)

    return Redirecting(gloo.__name__, (), {"__module__": gloo.__module__})
