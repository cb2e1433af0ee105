"""The entry points of the plugins for vLLM and SGLang. Without SHOAL_SERVING=1 they import nothing and do nothing."""

import logging
import os
from importlib import metadata

SWITCH = "SHOAL_SERVING"

# The plugins reach into classes that change with every release, so they know each by its first two numbers.
KNOWN_VERSIONS = {"vllm": ("0.36",), "sglang": ("1.0",)}


def vllm_platform() -> str | None:
    """Returns the name of a platform class, or None for vLLM's own."""
    if not _is_wanted("vllm"):
        return None
    from shoal.serving.vllm import builtin_platform

    if builtin_platform() is None:
        logger("vllm").warning("shoal: vLLM found neither CUDA nor ROCm, so it keeps its own collectives")
        return None
    return "shoal.serving.vllm.platform.ShoalPlatform"


def sglang_hooks() -> None:
    if _is_wanted("sglang"):
        from shoal.serving.sglang import register

        register()


def logger(engine: str) -> logging.Logger:
    """Returns a logger below the engine's, which then formats and filters it."""
    return logging.getLogger(f"{engine}.shoal")


def _is_wanted(engine: str) -> bool:
    switch = os.environ.get(SWITCH, "")
    if switch != "1":
        if switch not in ("", "0"):
            logger(engine).warning("shoal: %s is %r, so the plugin stays off; use 1 or 0", SWITCH, switch)
        return False
    version, known = _version(engine), KNOWN_VERSIONS[engine]
    if ".".join(version.split(".")[:2]) not in known:
        logger(engine).warning(
            "shoal: the plugin knows %s %s, and this is %s, which therefore keeps its own collectives; "
            "install a known version or a later Shoal, or unset %s",
            *(engine, " and ".join(known), version, SWITCH),
        )
        return False
    return True


def _version(engine: str) -> str:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:  # as in a checkout that was never installed
        return "a copy without a version"
