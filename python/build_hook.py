"""Runs make, and puts what it built into the wheel."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class MakeHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for tool, advice in ("go", "Go, from https://go.dev/dl"), ("make", "make and a C compiler"):
            if not shutil.which(tool):
                raise SystemExit(f"building Shoal needs {tool}, which is not on PATH: install {advice}")
        subprocess.run(["make"], cwd=self.root, check=True)
        if version == "editable":
            return  # the package then uses the checkout's build folder

        build = Path(self.root, "build")
        # make wheel sets the variables.
        extensions = build.glob("lib/extensions/*.so") if os.environ.get("SHOAL_CARRY_EXTENSIONS") else ()
        for file in [build / "bin/shoal", *build.glob("lib/*.so*"), *extensions]:
            if not file.name.startswith("libshoal-mpi"):  # it fits only the MPI that it was built for
                build_data["force_include"][str(file)] = f"shoal/{file.relative_to(build)}"
        kernels = Path(self.root, os.environ.get("SHOAL_KERNEL_DIR", "build/lib/shoal-kernels"))
        for file in kernels.glob("*/*"):
            build_data["force_include"][str(file)] = f"shoal/lib/shoal-kernels/{file.relative_to(kernels)}"
        # For any other PyTorch, the modules are compiled where they are used.
        frontend = Path(self.root, "frontend")
        for file in [frontend / "core/core.h", *frontend.glob("torch*/**/*.h"), *frontend.glob("torch*/**/*.cc")]:
            if "testdata" not in file.relative_to(frontend).parts:
                build_data["force_include"][str(file)] = f"shoal/frontend/{file.relative_to(frontend)}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
