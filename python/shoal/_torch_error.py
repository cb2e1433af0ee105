"""What the extension modules raise."""

import torch.distributed as dist

from shoal import Error


class BackendError(Error, dist.DistBackendError):  # type: ignore[misc]
    """A shoal.Error that programs written for NCCL catch too."""
