"""The plugin for vLLM. Its platform names a communicator and a pass manager, which bring in the rest."""


def builtin_platform() -> str | None:
    """Returns the name of the class that vLLM would use, if it is one that Shoal serves."""
    from vllm.platforms import builtin_platform_plugins

    return next(filter(None, (builtin_platform_plugins[kind]() for kind in ("cuda", "rocm", "cpu"))), None)
