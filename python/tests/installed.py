"""The package that pip put in a folder is whole, and is found through its entry points."""

import sys
from importlib.metadata import entry_points, version
from pathlib import Path

import shoal
import torch
import torch.distributed as dist

package = Path(sys.argv[1], "shoal").resolve()
assert shoal.library_dir() == package / "lib"
assert (package / "py.typed").exists()
assert not (package / "VERSION").is_symlink()
assert shoal.__version__ == version("shoal")
for built in (Path(__file__).parents[2] / "build/lib").glob("*.so*"):
    assert (package / "lib" / built.name).exists() != built.name.startswith("libshoal-mpi"), built

(entry,) = entry_points(group="torchcomms.backends", name="shoal")
assert (package.parent / entry.module.replace(".", "/")).with_suffix(".py").exists()

if torch.__version__ < "2.14":  # later ones do it themselves
    (entry,) = entry_points(group="torch.distributed.backends", name="shoal")
    entry.load()()
dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.tensor([3.0])
dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
assert tensor == 6
