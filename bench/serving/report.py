"""Turns the samples into a table and ratios."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

PLAIN, FUSED, NORM, EARLY_NORM = "plain", "fused", "then norm", "then early norm"
OURS, FLOOR = ("shoal", "shoal-registered"), "floor"
RATED = *OURS, FLOOR  # all others are peers
WITH_NORM = FUSED, NORM, EARLY_NORM
RATIOS = "plain: lead over the best peer", "fused: time over the plain call", "fused: lead over the best peer with norm"


@dataclass
class Point:
    ranks: int
    rows: int
    hidden: int
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # microseconds, by contender and form

    def best(self, names: Iterable[str], forms: Iterable[str]) -> float | None:
        found = (self.samples.get(name, {}).get(form) for name in names for form in forms)
        return min((statistics.median(samples) for samples in found if samples), default=None)

    def ratios(self, ours: str) -> list[float | None]:
        """Returns those that RATIOS names."""
        peers = [name for name in self.samples if name not in RATED]
        plain, fused = self.best([ours], [PLAIN]), self.best([ours], [FUSED])
        pairs = (self.best(peers, [PLAIN]), plain), (fused, plain), (self.best(peers, WITH_NORM), fused)
        return [above / below if above and below else None for above, below in pairs]


def _line(title: str, cells: Iterable[float | None], digits: int) -> str:
    return f"{title:<44}" + "".join(f"{cell:>9.{digits}f}" if cell else f"{'-':>9}" for cell in cells)


def progress(point: Point) -> str:
    """Returns one shape's microseconds, so that a run which is cut short has still said something."""
    peers = [name for name in point.samples if name not in RATED]
    sides = [(name, [name], [FUSED]) for name in RATED] + [("best peer", peers, list(WITH_NORM))]
    times = [(title, point.best(names, [PLAIN]), point.best(names, forms)) for title, names, forms in sides]
    found = ", ".join(f"{title} {plain:.1f} / {normed:.1f}" for title, plain, normed in times if plain and normed)
    return f"{point.ranks} ranks, {point.rows}x{point.hidden}, plain / with norm: {found}"


def table(points: list[Point]) -> str:
    """Returns the microseconds and ratios of one number of ranks, with a column for each shape."""
    names = list(dict.fromkeys(name for point in points for name in point.samples))
    lines = [f"{f'{points[0].ranks} ranks':<44}" + "".join(f"{f'{p.rows}x{p.hidden}':>9}" for p in points)]
    for title, forms in ("", [PLAIN]), (", then norm", [NORM, EARLY_NORM]), (", fused", [FUSED]):
        for name in names:
            if any(times := [point.best([name], forms) for point in points]):
                lines.append(_line(name + title, times, 1))
    for ours in (name for name in RATED if name in names):
        lines.append(f"Ratios of {ours}")
        columns = zip(*(point.ratios(ours) for point in points), strict=True)
        lines += [_line(f"  {title}", cells, 2) for title, cells in zip(RATIOS, columns, strict=True)]
    return "\n".join(lines)


def summary(points: list[Point]) -> dict[str, dict[str, dict[str, float]]]:
    """Returns each ratio's geometric mean, over all points and for each number of ranks, and its range."""
    found: dict[str, dict[str, dict[str, float]]] = {}
    for ours in RATED:
        for index, title in enumerate(RATIOS):
            known = [(point.ranks, ratio) for point in points if (ratio := point.ratios(ours)[index])]
            if not known:
                continue
            values = [ratio for _, ratio in known]
            figures = {"mean": statistics.geometric_mean(values), "least": min(values), "most": max(values)}
            for ranks in dict(known):
                figures[f"{ranks} ranks"] = statistics.geometric_mean(ratio for size, ratio in known if size == ranks)
            found.setdefault(ours, {})[title] = figures
    return found
