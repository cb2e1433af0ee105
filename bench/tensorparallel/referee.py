"""Checks and times contenders in turns. The first is the baseline."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from team import Team


@dataclass
class Contender:
    name: str
    team: Team
    setting: tuple[str, object] | None = None  # a method of the ranks and its argument, where contenders share a team

    def ask(self, method: str, *arguments: object) -> list[Any]:
        if self.setting:
            self.team.ask(*self.setting)
        return self.team.ask(method, *arguments)


@dataclass
class Row:
    work: str
    contender: str
    milliseconds: float
    ratio: float  # the baseline's time over this one's
    difference: float | None  # of the logits from the baseline's, relative, in the L2 norm
    samples: list[float]


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def differences(contenders: list[Contender], method: str, *arguments: object) -> dict[str, float]:
    """Returns how far each contender's worst sequence is from the baseline's. Its ranks must agree exactly."""
    found, baseline = {}, None
    for contender in contenders:
        logits, *others = contender.ask(method, *arguments)
        if not all(np.array_equal(logits, other) for other in others):
            raise SystemExit(f"{contender.name}: the ranks' {method} differ, or hold a NaN")
        baseline = logits if baseline is None else baseline
        found[contender.name] = float(
            np.max(np.linalg.norm(logits - baseline, axis=1) / np.linalg.norm(baseline, axis=1))
        )
    return found


def race(contenders: list[Contender], rounds: int, work: str, checked: dict[str, float], *call: Any) -> list[Row]:
    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for turn in range(rounds):
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            samples[contender.name].append(max(contender.ask(*call)))
    rows = []
    for name, times in samples.items():
        ratio = statistics.median(
            theirs / ours for theirs, ours in zip(samples[contenders[0].name], times, strict=True)
        )
        rows.append(Row(work, name, statistics.median(times), ratio, checked.get(name), times))
    return rows


def require_agreement(rows: list[Row], tolerance: float) -> None:
    for row in rows:
        if row.difference is not None and not row.difference <= tolerance:
            raise SystemExit(f"{row.work}: {row.contender}'s logits are {row.difference:.1%} from the baseline's")


def table(rows: list[Row]) -> str:
    lines = [f"{'':<40} {'':<7} {'ms':>9} {'ratio':>6} {'time':>7} {'logits':>7}"]
    for row in rows:
        line = f"{row.work:<40} {row.contender:<7} {row.milliseconds:>9.3f}"
        if row.contender != rows[0].contender:
            line += f" {row.ratio:>6.2f} {1 / row.ratio - 1:>+7.1%}"
            line += "" if row.difference is None else f" {row.difference:>7.2%}"
        lines.append(line)
    return "\n".join(lines)
