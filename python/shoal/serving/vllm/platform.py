"""vLLM's own platform, with Shoal's communicator and compiler pass. It loads before most of vLLM can be imported."""
# mypy: allow-subclassing-any

import pkgutil
from typing import Any

from shoal.serving.vllm import builtin_platform

Builtin: Any = pkgutil.resolve_name(str(builtin_platform()))


class ShoalPlatform(Builtin):
    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "shoal.serving.vllm.communicator.ShoalCommunicator"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "shoal.serving.vllm.fusion.ShoalPassManager"

    @classmethod
    def apply_config_platform_defaults(cls, config: Any) -> None:
        super().apply_config_platform_defaults(config)
        # vLLM's default asks for FlashInfer or AITER, and gives up under batch invariance.
        if config.optimization_level >= 2 and config.parallel_config.tensor_parallel_size > 1:
            config._set_config_default(config.compilation_config.pass_config, "fuse_allreduce_rms", True)
        # This is part of the key of vLLM's caches, whose graphs differ with the plugin.
        if isinstance(config.additional_config, dict):
            config.additional_config = config.additional_config | {"shoal": True}
