"""Times DDP and FSDP2 training steps with NCCL, with Shoal in its place, and with the backend `shoal`.

This program is the referee, and needs no launcher. Each contender has ranks of its own, which sleep until their turn.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

import shoal

WORKLOADS = "ddp", "ddp-expandable", "fsdp2", "fsdp2-expandable"
CONTENDERS = "drop-in", "backend", "registered", "none"
GRACE_SECONDS = 3


def lead(referees: list[Connection], backend: str, store: Path, flags: argparse.Namespace) -> None:
    """Imports PyTorch once for a team, under the team's environment, and forks its ranks."""
    from trainer import Trainer

    def serve(rank: int) -> None:
        trainer = Trainer(backend, store, rank, flags)
        for method, *values in iter(referees[rank].recv, None):
            referees[rank].send(getattr(trainer, method)(*values))
        trainer.close()

    ranks = [multiprocessing.get_context("fork").Process(target=serve, args=(rank,)) for rank in range(flags.ranks)]
    for rank in ranks:
        rank.start()
    wait([rank.sentinel for rank in ranks])
    for rank in ranks:  # after a failure, the others may be waiting for the rank that has ended
        rank.join(GRACE_SECONDS)
        rank.kill()


class Team:
    """One contender's ranks."""

    def __init__(self, name: str, flags: argparse.Namespace, store: Path) -> None:
        self.name = name
        backend, environment = equipment(name, flags)
        self.ranks, theirs = zip(*(multiprocessing.Pipe() for _ in range(flags.ranks)), strict=True)
        self.leader = multiprocessing.get_context("spawn").Process(target=lead, args=(theirs, backend, store, flags))
        with mock.patch.dict(os.environ, environment):
            self.leader.start()
        for end in theirs:
            end.close()

    def ask(self, method: str, *values: object) -> list[Any]:
        """Calls a method of every rank's Trainer."""
        answers: dict[Any, Any] = {}
        try:
            for rank in self.ranks:
                rank.send((method, *values))
            while waiting := {*self.ranks} - answers.keys():
                answers |= {rank: rank.recv() for rank in waiting & {*wait(waiting)}}
        except (EOFError, OSError):
            raise SystemExit(f"a rank of {self.name} has failed; its error is above") from None
        return [answers[rank] for rank in self.ranks]

    def close(self) -> None:
        for rank in self.ranks:
            with rank, contextlib.suppress(OSError):
                rank.send(None)


def equipment(name: str, flags: argparse.Namespace) -> tuple[str, dict[str, str]]:
    """Returns a contender's backend and environment."""
    common = {"OMP_NUM_THREADS": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    real = {"LD_PRELOAD": str(flags.nccl)} if flags.nccl else {}
    if flags.share:  # as in bench/gpu, where these let NCCL share a GPU and fill it
        real |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0"}
        real |= {"NCCL_IB_DISABLE": "1", "NCCL_MAX_CTAS": str(min(64, 128 // flags.ranks))}
    name, *settings = name.split("+")
    backend, own = {
        "nccl": ("nccl", real),
        "gloo": ("gloo", {}),
        "drop-in": ("nccl", {"LD_PRELOAD": str(shoal.library_dir() / "libnccl.so.2")}),
        "backend": ("shoal", {}),
        "registered": ("shoal", {"SHOAL_REGISTER_TENSORS": "1"}),
        "none": ("fake", {}),
    }[name]
    return backend, common | own | dict(setting.partition("=")[::2] for setting in settings)


def compare(peer: Team, others: list[Team], workload: str, flags: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One contender at a time holds a model beside the peer's, since one GPU has no room for more."""
    expected = peer.ask("build", workload)
    for team in others:
        norms = team.ask("build", workload)
        pairs = zip(norms, expected, strict=True)
        if team.name != "none" and not all(math.isclose(*pair, rel_tol=0.01) for pair in pairs):
            raise SystemExit(f"{team.name}'s gradients have the norms {norms}, and {peer.name}'s {expected}")
        turns: dict[Team, list[tuple[float, float]]] = {peer: [], team: []}
        for turn in range(flags.rounds):
            for player in (team, peer) if turn % 2 else (peer, team):
                turns[player].append(max(player.ask("time", flags.steps)))
        ratios = [theirs[0] / ours[0] for theirs, ours in zip(turns[peer], turns[team], strict=True)]
        yield {
            "workload": workload,
            "contender": team.name,
            "peer_ms": statistics.median(whole for whole, _ in turns[peer]),
            "ms": statistics.median(whole for whole, _ in turns[team]),
            "host_ms": statistics.median(host for _, host in turns[team]),
            "lead": statistics.median(ratios),
            "least": min(ratios),
        }
        retire(team, workload, flags.traces)
    retire(peer, workload, flags.traces)


def retire(team: Team, workload: str, traces: Path | None) -> None:
    if traces:
        team.ask("trace", traces / f"{workload}.{team.name}")
    team.ask("drop")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="the libnccl.so.2 to compare with, in place of PyTorch's own")
    parser.add_argument("--share", action="store_true", help="all ranks use one GPU; run this under shoal run --mps")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda", help="on the CPU the peer is Gloo")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=CONTENDERS[:2],
        metavar="NAME[+VARIABLE=VALUE]",
        help="drop-in, backend, registered (the backend with SHOAL_REGISTER_TENSORS=1), or none, which moves no data",
    )
    numbers = {"ranks": 4, "layers": 12, "width": 2048, "tokens": 1024, "rounds": 7, "steps": 4}
    meanings = {"width": "a multiple of 128 ", "tokens": "of a rank in a step ", "steps": "in a turn "}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=meanings.get(name, "") + "(%(default)s)")
    parser.add_argument("--traces", type=Path, help="a folder for the profiler's trace of each rank's step")
    parser.add_argument("--json", action="store_true", help="print an object for each line")
    flags = parser.parse_args()
    if min(getattr(flags, name) for name in numbers) < 1 or flags.width % 128:
        parser.error("give numbers from 1 up, and a width that is a multiple of 128")
    if unknown := {name.split("+")[0] for name in flags.contenders} - {*CONTENDERS}:
        parser.error(f"there is no contender {unknown.pop()}; choose from {', '.join(CONTENDERS)}")
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"there is no file {flags.nccl}; give the path of libnccl.so.2")
    if flags.device == "cpu" and "drop-in" in flags.contenders:
        parser.error("PyTorch's nccl backend takes no CPU tensors; add --contenders backend")
    return flags


def main() -> None:
    flags = parse()
    if flags.traces:
        flags.traces.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ending:
        names = "nccl" if flags.device == "cuda" else "gloo", *flags.contenders
        peer, *others = teams = [Team(name, flags, Path(folder, str(i))) for i, name in enumerate(names)]
        for team in teams:
            ending.callback(team.leader.join)
        for team in teams:
            ending.callback(team.close)
        facts, *_ = [team.ask("describe")[0] for team in teams]  # so that all have started
        if not flags.json:
            print(f"{facts}, {flags.ranks} ranks, {12 * flags.layers * flags.width**2 / 1e6:.0f}M parameters")
            print(f"{'':17}", *(f"{column:>8}" for column in (f"{peer.name}_ms", "ms", "host_ms", "lead", "least")))
        for workload in flags.workloads:
            for row in compare(peer, others, workload, flags):
                figures = (f"{value:8.2f}" for value in row.values() if isinstance(value, float))
                line = " ".join([f"{workload:17}", *figures, row["contender"]])
                print(json.dumps(row) if flags.json else line, flush=True)


if __name__ == "__main__":
    main()
