"""Lets the core follow PyTorch's caching allocator, under SHOAL_REGISTER_TENSORS."""

import importlib.util
import os
import shlex
import warnings
from pathlib import Path

import torch

from shoal._extension import Extension


def extension() -> Extension | None:
    """Returns nothing if PyTorch was built without GPUs."""
    if torch.version.hip:
        macros, library = ["-DUSE_ROCM", "-D__HIP_PLATFORM_AMD__"], "c10_hip"
        toolkit = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")
        folders = [*_in_package("_rocm_sdk_core", "include"), toolkit, *_in_package("triton", "backends/amd/include")]
    elif torch.version.cuda:
        # NVIDIA's wheel of the runtime lacks the crt folder that its own headers include. Triton's set is whole.
        macros, library = [], "c10_cuda"
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
        folders = [*_in_package("triton", "backends/nvidia/include"), toolkit]
    else:
        return None
    includes = [shlex.quote(f"-isystem{folder}") for folder in folders if folder.is_dir()][:1]
    return Extension("shoal_allocator", "torch/allocator", [*macros, *includes], [f"-l{library}"], uses_layer=False)


def track() -> None:
    """The translation layer calls this before it makes a communicator on a GPU."""
    if not (tracker := extension()):
        return
    torch.cuda.init()
    if not tracker.load().track():
        warnings.warn(
            "SHOAL_REGISTER_TENSORS has no effect, because PyTorch's native allocator is not in use", stacklevel=1
        )


def _in_package(name: str, folder: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(root, folder) for root in (spec and spec.submodule_search_locations) or ()]
