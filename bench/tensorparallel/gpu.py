"""Times a tensor-parallel transformer on NCCL and on Shoal's fused all-reduce, with ranks that share one GPU."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from referee import Contender, Row, counts, differences, race, require_agreement, table
from shapes import SHAPES, Work
from team import Team

# The libraries round their sums differently, and every layer rounds to bfloat16 again.
TOLERANCE = 0.05


def environment(ranks: int) -> dict[str, str]:
    """Returns what bench/gpu gives both libraries. Variables that are set already stay."""
    settings = {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MAX_CTAS": str(min(64, 128 // ranks)),
        "SHOAL_MAX_BLOCKS": "0",
    }
    return settings | dict(os.environ)


def compare(contenders: list[Contender], flags: argparse.Namespace) -> Iterator[list[Row]]:
    # Prefill comes first: once NCCL has been captured, its eager calls do extra work.
    checked = differences(contenders, "prefill_logits")
    yield race(contenders, flags.rounds, f"prefill of {flags.prompt} tokens", checked, "time_prefill")
    yield race(contenders[:2], flags.rounds, "its all-reduces alone", {}, "time_all_reduces")
    yield from decode(contenders, flags, "decode step")
    if not flags.cpu:
        for contender in contenders:
            contender.team.ask("delay", flags.delay_gbps)
        yield from decode(contenders, flags, "with delays for products")


def decode(contenders: list[Contender], flags: argparse.Namespace, title: str) -> Iterator[list[Row]]:
    for batch in flags.batches:
        checked = differences(contenders, "decode_logits", batch)
        yield race(contenders, flags.rounds, f"{title}, batch of {batch}", checked, "time_decode", batch)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--nccl", type=Path, help="NCCL's libnccl.so.2, from 2.30 on")
    peer.add_argument("--cpu", action="store_true", help="rehearse with no GPU: shoal.torch against one whole model")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b", help="(%(default)s)")
    parser.add_argument("--layers", type=int, help="keep so many of the shape's layers")
    parser.add_argument("--delay-gbps", type=float, default=3000, help="how fast a delay reads weights (%(default)s)")
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=4, help="(%(default)s)")
    parser.add_argument("--prompt", type=int, default=1024, help="tokens in the sequences' prompt (%(default)s)")
    parser.add_argument("--batches", type=counts, default="1,32", help="sequences decoded together (%(default)s)")
    parser.add_argument("--steps", type=int, default=16, help="decode steps in a turn (%(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each library (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one object, with every sample")
    flags = parser.parse_args()
    if min(flags.prompt, flags.steps, flags.rounds, *flags.batches) < 1:
        parser.error("--prompt, --batches, --steps and --rounds must be at least 1")
    if not flags.delay_gbps > 0 or flags.layers not in (None, *range(1, SHAPES[flags.shape].layers + 1)):
        parser.error(f"--delay-gbps must be positive, and --layers from 1 to {SHAPES[flags.shape].layers}")
    if SHAPES[flags.shape].kv_heads % flags.ranks:
        parser.error(f"{flags.shape} has {SHAPES[flags.shape].kv_heads} key heads: give fewer --ranks")
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"{flags.nccl} is not a file: give --nccl the path of a libnccl.so.2")
    return flags


def main() -> None:
    flags = parse()
    device = "cpu" if flags.cpu else "cuda"
    shape = SHAPES[flags.shape].cut(flags.layers) if flags.layers else SHAPES[flags.shape]
    work = Work(shape, device, "bfloat16", flags.prompt, max(flags.batches), flags.steps)
    settings = environment(flags.ranks)
    if flags.cpu:
        libraries = [("whole", "gloo", 1, {"GLOO_SOCKET_IFNAME": "lo"})]
    else:
        libraries = [("nccl", "nccl", flags.ranks, settings | {"LD_PRELOAD": str(flags.nccl.resolve())})]
    libraries.append(("shoal", "shoal", flags.ranks, settings))
    with ExitStack() as stack:
        teams = [
            stack.enter_context(closing(Team(name, backend, work, [()] * ranks, env)))
            for name, backend, ranks, env in libraries
        ]
        for team in teams:
            team.answers()
        peer, ours = (team.ask("describe")[0] for team in teams)
        if peer["shoal"]:
            raise SystemExit("--nccl names Shoal's library; give it NCCL's")
        if not flags.json:
            where = f"{flags.ranks} ranks on one {ours['device']}, PyTorch {ours['torch']}"
            print(f"{flags.shape} in bfloat16, {where}", flush=True)
        unfused = [Contender(team.name, team, ("fuse", False)) for team in teams]
        rows: list[Row] = []
        for part in compare([*unfused, Contender("fused", teams[1], ("fuse", True))], flags):
            rows += part
            if not flags.json:
                print(table(part), flush=True)
    if flags.json:
        setting = {"torch": ours["torch"], "hardware": ours["device"], "nccl": peer["nccl"], "ranks": flags.ranks}
        print(json.dumps(setting | asdict(work) | {"rows": [asdict(row) for row in rows]}))
    require_agreement(rows, TOLERANCE)


if __name__ == "__main__":
    main()
