"""Runs at the start of every Python under `shoal run --gloo` or `--rcclx`, which put this folder on PYTHONPATH.

It only watches imports: Shoal is loaded once the program has imported a library that SHOAL_REPLACE concerns. Any
Python 3 may run it, so it keeps to old syntax, and imports nothing that is not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each name in SHOAL_REPLACE: the module that offers that backend, and the one whose replace(module) follows it.
REPLACEMENTS = {
    "gloo": ("torch.distributed", "shoal._gloo"),
    "rcclx": ("torchcomms", "shoal._torchcomms"),
}

FOLDER = os.path.dirname(os.path.abspath(__file__))


class Watcher:
    """A finder that has each replacement follow the import of its module."""

    def __init__(self, pending: "dict[str, str]") -> None:
        self.pending = pending

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "shoal":  # the package that the command belongs to, whether or not this Python has it installed
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(FOLDER))])
        if name not in self.pending:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def imported(self, module: "ModuleType") -> None:
        replacement = self.pending.pop(module.__name__, None)
        if replacement:
            __import__(replacement, fromlist=["replace"]).replace(module)


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", watcher: Watcher) -> None:
        self.loader = loader
        self.watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.watcher.imported(module)


def watch() -> None:
    names = os.environ.get("SHOAL_REPLACE", "").split(",")
    watcher = Watcher(dict(REPLACEMENTS[name] for name in names if name in REPLACEMENTS))
    sys.meta_path.insert(0, watcher)
    for name in watcher.pending.keys() & sys.modules.keys():  # a .pth file has imported it
        watcher.imported(sys.modules[name])


def give_way() -> None:
    """Runs the sitecustomize that this one would hide, and leaves that under the name."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        sys.path.insert(0, FOLDER)  # some programs make their children's PYTHONPATH from this


watch()
give_way()
