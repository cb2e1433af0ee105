"""Compiles a C++ front end against the PyTorch in use, once, and loads it.

A module is a folder of frontend/, with the translation layer of frontend/torch compiled in.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import socket
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

from shoal import Error, library_dir

_FLAGS = "-O2", "-g0", "-fvisibility=hidden"

_loaded: dict[str, ModuleType] = {}
_loading = threading.RLock()


@dataclass(frozen=True)
class Extension:
    name: str
    """The module's, as in its PYBIND11_MODULE."""

    folder: str
    """Where its own sources are, below frontend/."""

    compile_flags: Iterable[str] = ()
    """They are read only if the module must be compiled."""

    link_flags: Sequence[str] = ()

    built_against: Sequence[str] = ()
    """The versions of whatever it uses besides Python and PyTorch."""

    uses_layer: bool = True

    def load(self, store: Callable[[], "torch.distributed.Store | None"] = lambda: None) -> ModuleType:
        """Returns the module, from the package if it was built ahead, and otherwise from the user's cache.

        While it is being compiled, ranks that are joining on the store are asked to wait.
        """
        with _loading:
            if self.name not in _loaded:
                name = self._file_name()
                ahead = os.path.exists(_package_cache() / name)
                folder = _package_cache() if ahead else _user_cache(name)
                with _announcing(None if (folder / name).exists() else store()):
                    _loaded[self.name] = self._provide(folder)
            return _loaded[self.name]

    def build_ahead(self) -> Path:
        """Puts the module in the package, where every user finds it, or failing that in this user's cache."""
        folder = _package_cache() if _is_writable(_package_cache()) else _user_cache(self._file_name())
        with _loading:
            _loaded[self.name] = self._provide(folder)
        return folder / self._file_name()

    def _files(self, pattern: str) -> list[Path]:
        folders = ("torch", self.folder) if self.uses_layer else (self.folder,)
        return [file for folder in folders for file in sorted((_sources() / folder).glob(pattern))]

    def _file_name(self) -> str:
        """Names all that the module depends on, but no path, so that an installation can move."""
        library = Path(torch.__file__).parent / "lib/libc10.so"  # whose size tells builds of one commit apart
        facts = torch.__version__, torch.version.git_version, library.exists() and library.stat().st_size
        digest = hashlib.sha256(repr((facts, _FLAGS, list(self.built_against))).encode())
        for file in _sources() / "core/core.h", *self._files("*.h"), *self._files("*.cc"):
            digest.update(file.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"

    def _import(self, file: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(self.name, file)
        assert spec and spec.loader
        try:
            module = importlib.util.module_from_spec(spec)
        except ImportError as error:
            raise Error(f"{error}; delete {file} to have it compiled again", "system") from None
        spec.loader.exec_module(module)
        return module

    def _provide(self, folder: Path) -> ModuleType:
        """A module appears whole or not at all, and each builder has its own folder, so one may die at any moment."""
        file = folder / self._file_name()
        if not file.exists():
            with _turn(file.with_suffix(".lock")) as alone:
                if not file.exists():
                    # Some shared file systems lock only within a host, so other hosts may be building.
                    prefix = f"{file.stem}.build-{socket.gethostname()}@"
                    for abandoned in folder.glob(f"{prefix}*") if alone else ():
                        shutil.rmtree(abandoned, ignore_errors=True)
                    # NFS keeps a loaded module that was not published, and so its folder.
                    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as scratch:
                        module = self._compile(Path(scratch))
                        _publish(Path(str(module.__file__)), file)
                    return module
        return self._import(file)

    def _compile(self, scratch: Path) -> ModuleType:
        from torch.utils import cpp_extension  # which is slow to import

        _check_tools(cpp_extension.get_cxx_compiler())
        flags = [*_FLAGS, *self.compile_flags]
        print(f"shoal: compiling {self.name} for PyTorch {torch.__version__}, once", file=sys.stderr, flush=True)
        # Nearly all the time goes to PyTorch's headers, so they are read once.
        whole = scratch / f"{self.name}.cc"
        whole.write_text("".join(f'#include "{file}"\n' for file in self._files("*.cc")))
        try:
            with _ninja_on_path():
                module: ModuleType = cpp_extension.load(
                    self.name,
                    [str(whole)],
                    extra_cflags=flags,
                    extra_ldflags=[*self.link_flags, *_quoted_link(self.name)],
                    build_directory=str(scratch),
                    with_cuda=False,
                )
        except (RuntimeError, ImportError) as error:
            raise Error(f"cannot build {self.name} for PyTorch {torch.__version__}: {error}", "system") from None
        return module


def _sources() -> Path:
    return library_dir().parent / "frontend" if _is_installed() else library_dir().parents[1] / "frontend"


def _is_installed() -> bool:
    return library_dir().parent == Path(__file__).resolve().parent


def _package_cache() -> Path:
    return library_dir() / "extensions"


def _user_cache(wanted: str) -> Path:
    """Hosts with different C libraries may share a home."""
    system = Path("extensions", str(os.confstr("CS_GNU_LIBC_VERSION")).replace(" ", "-"))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("SHOAL_CACHE_DIR") or Path(home, "shoal")).absolute() / system
    if _is_writable(folder) or os.path.exists(folder / wanted):  # Path.exists raises in a closed folder
        return folder
    spare = Path(tempfile.gettempdir(), f"shoal-{os.getuid()}")
    with contextlib.suppress(OSError):
        spare.mkdir(0o700, exist_ok=True)
        found = spare.lstat()  # code is loaded from here, so nobody else may write to it
        if found.st_uid == os.getuid() and not found.st_mode & 0o022 and _is_writable(spare / system):
            return spare / system
    raise Error(f"cannot write to {folder}; set SHOAL_CACHE_DIR to a folder for compiled code", "system")


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def _announcing(store: "torch.distributed.Store | None") -> Iterator[None]:
    """Keeps raising the count that frontend/torch/join_wait.cc watches."""
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    done = threading.Event()

    def announce() -> None:
        with contextlib.suppress(RuntimeError):  # the join will report a store that has failed
            while store and store.add("shoal/compiling", 1) and not done.wait(0.25):
                pass

    thread = threading.Thread(target=announce, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _turn(lock: Path) -> Iterator[bool]:
    """Waits for other builders, and says whether the file system could. The lock ends with its process."""
    try:
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise Error(f"{error}; set SHOAL_CACHE_DIR to a folder that can be written to", "system") from None
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        except OSError:
            alone = False
        else:
            alone = True
        yield alone
    finally:
        os.close(descriptor)


def _publish(built: Path, file: Path) -> None:
    """Without the flush, a crash of the host could leave an empty module."""
    with built.open("rb") as written:
        os.fsync(written.fileno())
    try:
        os.link(built, file)
    except FileExistsError:
        pass  # another host was first, and on NFS replacing its module would crash those that have loaded it
    except OSError:  # the file system has no hard links
        built.replace(file)


def _quoted_link(name: str) -> list[str]:
    """PyTorch does not quote its own folder for the shell. Where that matters, this replaces the rest of its command."""
    search = f"-L{Path(torch.__file__).parent / 'lib'}"
    if shlex.quote(search) == search:
        return []
    return [shlex.quote(search), "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python", "-shared", f"-o {name}.so", "#"]


def _check_tools(compiler: str) -> None:
    ahead = "or run `python -m shoal.torch` where the image is built"
    if not shutil.which((shlex.split(compiler) or [""])[0]):
        problem = f"the backend is compiled at its first use, and there is no C++ compiler {compiler!r}"
        raise Error(f"{problem}; install g++, name another in CXX, {ahead}", "system")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        problem = "the backend is compiled at its first use, and Python's headers are missing"
        raise Error(f"{problem}; install python3-dev or python3-devel, {ahead}", "system")


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """pip puts ninja among the environment's scripts, which are on PATH only if that was activated."""
    if shutil.which("ninja"):
        yield
        return
    package = importlib.util.find_spec("ninja") and importlib.import_module("ninja")
    folder = getattr(package, "BIN_DIR", "") or sysconfig.get_path("scripts")
    if not shutil.which("ninja", path=folder):
        raise Error("the backend is compiled at its first use, and there is no ninja; run pip install ninja", "system")
    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = before + os.pathsep + folder
    try:
        yield
    finally:
        os.environ["PATH"] = before
