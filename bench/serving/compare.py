"""Times Shoal's plain and fused all-reduce against the kernels that inference engines use, on one shared GPU."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from report import OURS, Point, progress, summary, table
from team import START_SECONDS, Broken, Refused, Team

HERE = Path(__file__).resolve().parent
SHOAL = HERE / "ours.py"
# Variables that are set already stay.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    # A block on each multiprocessor of the rank's share. By default Shoal leaves half of a shared GPU to other kernels.
    "SHOAL_MAX_BLOCKS": "64",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}


class Referee:
    """Leaves out a peer that fails or hangs on some number of ranks, and goes on with the others."""

    def __init__(self, flags: argparse.Namespace):
        self.flags, self.team = flags, self._start(flags)
        self.points: list[Point] = []
        self.left_out: dict[tuple[int, str], str] = {}  # why, by ranks and the contender or library
        self.used: set[str] = set()  # the contenders whose first calls, which may compile, are over
        self.hardware: str = self.team.ask(1, START_SECONDS, "hardware")[0]

    @staticmethod
    def _start(flags: argparse.Namespace) -> Team:
        preload = {"LD_PRELOAD": str(flags.nccl.resolve())} if flags.nccl else {}
        return Team(max(flags.ranks), "cpu" if flags.cpu else "cuda", ENVIRONMENT | dict(os.environ) | preload)

    def close(self) -> None:
        self.team.close()

    def compare(self, ranks: int) -> list[Point]:
        shapes = [(rows, hidden) for hidden in self.flags.hidden for rows in self.flags.rows]
        self.ranks, first = ranks, len(self.points)
        while len(self.points) - first < len(shapes):
            try:
                names = self._enter(max(rows * hidden for rows, hidden in shapes))
                for shape in shapes[len(self.points) - first :]:
                    self.points.append(self._race(names, Point(ranks, *shape)))
                    print(progress(self.points[-1]), file=sys.stderr)
            except Broken:
                if self._is_out(""):
                    raise SystemExit(f"the ranks failed: {self.left_out[ranks, '']}") from None
                self.team.close()
                self.team, self.used = self._start(self.flags), set()
        return self.points[first:]

    def _is_out(self, name: str) -> bool:
        return (self.ranks, name) in self.left_out

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Refused, Broken) as failure:
            self.left_out[self.ranks, name] = str(failure)
            print(f"{name or 'the benchmark'} is left out on {self.ranks} ranks: {failure}", file=sys.stderr)
            if isinstance(failure, Broken) or not name:
                raise Broken from failure

    def _ask(self, method: str, *arguments: object, patient: bool = False) -> list[Any]:
        return self.team.ask(self.ranks, self.flags.timeout * (10 if patient else 1), method, *arguments)

    def _enter(self, capacity: int) -> list[str]:
        names: list[str] = []
        with self._blaming(""):
            self.team.ask(max(self.flags.ranks), START_SECONDS, "regroup", self.ranks, capacity)
        for library in map(str, (SHOAL, *self.flags.peer)):
            with self._blaming(library):
                if not self._is_out(library):
                    seconds = START_SECONDS if library == str(SHOAL) else 10 * self.flags.timeout  # Shoal may compile
                    names += self.team.ask(self.ranks, seconds, "load", library)[0]
        return names

    def _race(self, names: list[str], point: Point) -> Point:
        with self._blaming(""):
            self._ask("reshape", point.rows, point.hidden, patient=True)
        for name in (name for name in names if not self._is_out(name)):
            with self._blaming(name):
                if wrong := set().union(*self._ask("prepare", name, patient=name not in self.used)):
                    raise Refused(f"wrong results for {point.rows} rows of {point.hidden}: {', '.join(sorted(wrong))}")
                self.used.add(name)
        for turn in range(self.flags.rounds):
            for name in names[:: -1 if turn % 2 else 1]:
                with self._blaming(name):
                    times = [{}] if self._is_out(name) else self._ask("time", name)
                    for form in times[0]:
                        point.samples.setdefault(name, {}).setdefault(form, []).append(max(t[form] for t in times))
        return point


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="NCCL's libnccl.so.2, from 2.30 on; without it NCCL is left out")
    parser.add_argument("--peer", type=Path, action="append", default=[], help="a Python file with further contenders")
    parser.add_argument("--cpu", action="store_true", help="rehearse with no GPU, against the --peer files alone")
    parser.add_argument("--ranks", type=counts, default="2,4,8", help="(%(default)s)")
    parser.add_argument("--rows", type=counts, default="1,4,16,64,256", help="(%(default)s)")
    parser.add_argument("--hidden", type=counts, default="4096,8192", help="multiples of 512 (%(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender and shape (%(default)s)")
    parser.add_argument("--timeout", type=float, default=10, help="seconds before a turn counts as hung (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one object, with every sample")
    flags = parser.parse_args()
    if min(flags.rounds, *flags.rows, *flags.hidden) < 1 or not flags.timeout > 0:
        parser.error("--rounds, --rows, --hidden and --timeout must be positive")
    if not set(flags.ranks) <= {2, 4, 8} or any(hidden % 512 for hidden in flags.hidden):
        parser.error("--ranks takes 2, 4 and 8, and --hidden multiples of 512")
    for file in filter(None, (flags.nccl, *flags.peer)):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    if not flags.cpu:
        built_in = *["peer_nccl.py"] * bool(flags.nccl), "peer_torch.py", "floor.py"
        flags.peer = [*(HERE / name for name in built_in), *flags.peer]
    return flags


def main() -> None:
    flags = parse()
    with closing(Referee(flags)) as referee:
        # Largest first, since PyTorch's symmetric memory needs all ranks of a group to have had the same groups.
        for ranks in sorted(set(flags.ranks), reverse=True):
            points = referee.compare(ranks)
            if not flags.json:
                print(table(points), end="\n\n", flush=True)
        left_out = [{"ranks": ranks, "name": name, "why": why} for (ranks, name), why in referee.left_out.items()]
        ratios = summary(referee.points)
        if flags.json:
            found = {"points": [asdict(point) for point in referee.points], "ratios": ratios, "left_out": left_out}
            print(json.dumps({"hardware": referee.hardware} | found))
        else:
            print(f"Microseconds and ratios for bfloat16, with ranks that share one {referee.hardware}")
            for ours, titles in ratios.items():
                for title, figures in titles.items():
                    print(f"{ours}, {title}:", ", ".join(f"{name} {value:.2f}" for name, value in figures.items()))
    if any(name in (*OURS, str(SHOAL)) for _, name in referee.left_out):
        raise SystemExit("Shoal failed; its error is above")


if __name__ == "__main__":
    main()
