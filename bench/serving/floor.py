"""What a call takes with no exchange at all, which bounds any library's lead: a local copy, and a local norm."""
# mypy: disable-error-code="untyped-decorator"

from collections.abc import Iterator
from dataclasses import replace

import triton
import triton.language as tl
from add_norm import add_norm, may_launch_early
from contender import Contender, Operands, Place
from report import FLOOR
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

TILE = 4096


@triton.jit(do_not_specialize=["count"])
def _copy(x: tl.tensor, y: tl.tensor, count: tl.tensor, TILE: tl.constexpr, EARLY: tl.constexpr) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = at < count * 512  # a known multiple lets the compiler use wide accesses
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    tl.store(y + at, tl.load(x + at, inside), inside)


def contenders(place: Place) -> Iterator[Contender]:
    def copy(o: Operands) -> None:
        early, count = may_launch_early(len(o.x), place.ranks), o.x.numel()
        _copy[(triton.cdiv(count, TILE),)](o.x, o.summed, count // 512, TILE, early, num_warps=8, launch_pdl=early)

    def norm(o: Operands) -> None:
        add_norm(replace(o, summed=o.x), may_launch_early(len(o.x), place.ranks))

    yield Contender(FLOOR, copy, norm)
