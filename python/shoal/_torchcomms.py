"""Gives Torchcomms the backend of frontend/torchcomms.

Under `shoal run --rcclx` this module is imported in the middle of `import torch`, so PyTorch is left alone until a
communicator is made.
"""

import contextlib
import functools
import json
import os
import shlex
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from shoal import Error, __version__

if TYPE_CHECKING:
    from shoal._extension import Extension

_SOURCE = "SHOAL_TORCHCOMMS_SOURCE"
_IN_SOURCE = "comms/torchcomms"


def register(torchcomms: Any, name: str) -> None:
    """The first backend to be registered under a name keeps it."""

    class Factory:
        def __new__(cls) -> Any:
            return extension(torchcomms).load(_launchers_store).Backend(name, __version__)

    torchcomms.register_backend(name, Factory)


def _launchers_store() -> Any:
    """Torchcomms gives a backend its store only once the backend exists, but torchrun's is there for all to use."""
    from torch.distributed import TCPStore

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def replace(torchcomms: Any) -> None:
    """Makes the backend `rcclx` mean Shoal."""
    register(torchcomms, "rcclx")


def extension(torchcomms: Any) -> "Extension":
    from shoal._extension import Extension

    package = Path(torchcomms.__file__).resolve().parent
    library = package / "libtorchcomms.so"
    if not library.exists():
        raise Error(f"{package} has no {library.name}; install Torchcomms 0.3 or later", "system")
    return Extension(
        "shoal_torchcomms",
        "torchcomms",
        compile_flags=_compile_flags(package),
        # Torchcomms has loaded the library already, so the module needs no path to it.
        link_flags=[shlex.quote(f"-L{package}"), "-ltorchcomms"],
        built_against=[_version("torchcomms"), str(library.stat().st_size)],
    )


def _compile_flags(package: Path) -> Iterator[str]:
    """A generator, because a module that is compiled already needs no headers."""
    yield "-std=c++20"
    yield shlex.quote(f"-I{find_source(package)}")


def find_source(package: Path) -> Path:
    """Returns the clone that the installed package was built from. Torchcomms installs none of its headers."""
    named = os.environ.get(_SOURCE)
    candidates = [Path(named).absolute()] if named else [package.parents[1], *_installed_from()]
    source = next((path for path in candidates if (path / _IN_SOURCE / "TorchCommBackend.hpp").exists()), None)
    advice = f"clone meta-pytorch/torchcomms, check out version {_version('torchcomms')}, and name it in {_SOURCE}"
    if source is None:
        problem = f"{named} is no clone of Torchcomms" if named else "Torchcomms' package does not have them"
        raise Error(f"the backend is compiled against Torchcomms' headers, and {problem}; {advice}", "system")
    # Other headers than the library's would compile, and then crash. Its Python files stand for the revision.
    for file in sorted([*package.rglob("*.py"), *package.glob("*.pyi")]):
        original = source / _IN_SOURCE / file.relative_to(package)
        if not original.exists() or original.read_bytes() != file.read_bytes():
            problem = f"{source} is not the installed Torchcomms' revision, as {file.relative_to(package)} differs"
            raise Error(f"{problem}; {advice}", "system")
    return source


def _installed_from() -> Iterator[Path]:
    """pip notes the folder that it was pointed at."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        origin = urlparse(
            json.loads(metadata.distribution("torchcomms").read_text("direct_url.json") or "{}").get("url", "")
        )
        if origin.scheme == "file":
            yield Path(unquote(origin.path))


@functools.cache
def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"
