"""Makes PyTorch's backend `gloo` mean Shoal, for `shoal run --gloo`.

Groups keep the name, because programs test for it. They must not keep Gloo's BackendType, since DDP casts a backend of
that type to Gloo's class. `replace` runs in the middle of `import torch`, so Shoal's backend is imported only when a
group is made.
"""

import functools
import os
import sys
from typing import Any


def replace(dist: Any) -> None:
    if dist.is_available():
        dist.Backend.register_backend("gloo", _create, extended_api=True, devices=["cpu", "cuda"])
        if sys.modules["torch"].__version__ < (2, 14):
            _prefer_registration(dist)


def _create(given: Any, options: object) -> Any:
    import shoal.torch

    interfaces = os.environ.get("GLOO_SOCKET_IFNAME")  # whole names, which Shoal's syntax marks with a leading =
    settings = [f"SHOAL_SOCKET_IFNAME=={interfaces}"] if interfaces else []
    # PyTorch gives Gloo no options. In a mixed group they are the other backend's.
    backend = shoal.torch._create(given, options if isinstance(options, shoal.torch.Options) else None, *settings)
    backend.replaces_gloo = True
    return backend


def _prefer_registration(dist: Any) -> None:
    """Older versions make the real Gloo for the name in small letters, but look up registrations in any case."""
    c10d = dist.distributed_c10d
    plain_config, plain_init = c10d.BackendConfig, c10d.init_process_group

    class BackendConfig(plain_config):  # type: ignore[misc,valid-type]
        def __init__(self, backend: str) -> None:
            super().__init__(backend)
            names = self.device_backend_map
            names.update({device: "GLOO" for device in names if names[device] == "gloo"})

        def __repr__(self) -> str:
            return str(super().__repr__()).lower()

    @functools.wraps(plain_init)
    def init_process_group(backend: str | None = None, *args: Any, **keywords: Any) -> Any:
        # A group that leaves the choice to PyTorch would get Gloo's BackendType.
        if backend is None and "gloo" in plain_config(dist.Backend.UNDEFINED).get_device_backend_map().values():
            backend = "gloo"
        return plain_init(backend, *args, **keywords)

    c10d.BackendConfig = BackendConfig
    c10d.init_process_group = dist.init_process_group = init_process_group
