"""Times tensor-parallel prefill on CPUs across a shaped link, with compressed all-reduces and with exact ones."""

import argparse
import json
import secrets
from contextlib import closing
from dataclasses import asdict

from link import INTERFACE, Link
from referee import Contender, Row, counts, differences, race, require_agreement, table
from shapes import SHAPES, Work
from team import Team

FORMATS = ("off", "fp8", "int8")
# Two roundings to FP8 move a sum by about 3%.
TOLERANCE = 0.1
# Compression saves about half or more of an all-reduce's bytes. Counts of the same traffic differ by far less than this.
LEAST_SAVING = 0.1


def require_compression(sent: dict[str, int]) -> None:
    for name in FORMATS[1:]:
        if sent[name] >= (1 - LEAST_SAVING) * sent["off"]:
            raise SystemExit(
                f"{name} sent {sent[name]} bytes and off {sent['off']}, so there is no compression to time; "
                "unset SHOAL_LOW_PRECISION and SHOAL_LOW_PRECISION_MIN_BYTES, or use a longer --prompt"
            )


def compare(link: Link, team: Team, flags: argparse.Namespace) -> tuple[list[Row], dict[str, int]]:
    """Returns the times, and the bytes that a host sends in one prefill."""
    contenders = [Contender(name, team, ("compress", name)) for name in FORMATS]
    checked, sent = differences(contenders, "prefill_logits"), {}
    for contender in contenders:
        before = link.sent()
        contender.ask("time_prefill")
        sent[contender.name] = link.sent() - before
    require_compression(sent)
    rows = []
    for rate in flags.rates:
        link.shape(rate)
        rows += race(contenders, flags.rounds, f"prefill at {rate} Mbit/s", checked, "time_prefill")
    return rows, sent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=counts, default="250,1000,10000", help="in Mbit/s each way (%(default)s)")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b", help="(%(default)s)")
    parser.add_argument("--layers", type=int, default=2, help="how many of them to run (%(default)s)")
    parser.add_argument("--datatype", choices=("float32", "bfloat16"), default="float32", help="(%(default)s)")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the prompt (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each format and rate (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one object, with every sample")
    flags = parser.parse_args()
    if min(flags.layers, flags.prompt, flags.rounds, *flags.rates) < 1:
        parser.error("--rates, --layers, --prompt and --rounds must be at least 1")
    return flags


def main() -> None:
    flags = parse()
    work = Work(SHAPES[flags.shape].cut(flags.layers), "cpu", flags.datatype, flags.prompt)
    env = {"SHOAL_SOCKET_IFNAME": f"={INTERFACE}", "SHOAL_SECRET": secrets.token_hex()}
    with closing(Link()) as link:
        launchers = [[*enter, "env", f"SHOAL_HOSTID=host{host}"] for host, enter in enumerate(link.launchers)]
        with closing(Team("shoal", "shoal", work, launchers, env)) as team:
            team.answers()
            rows, sent = compare(link, team, flags)
    if flags.json:
        print(json.dumps(asdict(work) | {"sent_bytes": sent, "rows": [asdict(row) for row in rows]}))
    else:
        print(f"{flags.layers} layers of {flags.shape} in {flags.datatype}, {flags.prompt} tokens, a core on each host")
        print("MB from each host:", ", ".join(f"{name} {count / 1e6:.2f}" for name, count in sent.items()))
        print(table(rows))
    require_agreement(rows, TOLERANCE)


if __name__ == "__main__":
    main()
