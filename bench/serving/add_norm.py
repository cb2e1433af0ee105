"""The kernel that follows an all-reduce without an epilogue: it adds the residual and takes the RMSNorm in one pass."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from contender import Operands
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Blocks that are launched early hold their place while they wait, and too many would keep out another rank's.
MOST_EARLY_BLOCKS = 64


@triton.jit
def _kernel(
    summed: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    residual_out: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    inside, at = columns < HIDDEN, tl.program_id(0) * HIDDEN + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    total = tl.load(summed + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual_out + at, total.to(tl.bfloat16), inside)
    scale = tl.rsqrt(tl.sum(total * total) / HIDDEN + eps)
    tl.store(normed + at, (total * scale * gain).to(tl.bfloat16), inside)


def may_launch_early(rows: int, ranks: int) -> bool:
    return rows * ranks <= MOST_EARLY_BLOCKS and bool(torch.cuda.get_device_capability() >= (9, 0))


def add_norm(o: Operands, early: bool) -> None:
    """An early launch overlaps the end of the kernel before it (programmatic dependent launch)."""
    rows, hidden = o.x.shape
    width = triton.next_power_of_2(hidden)
    tensors = o.summed, o.residual, o.weight, o.residual_out, o.normed
    _kernel[(rows,)](*tensors, o.eps, hidden, width, early, num_warps=min(16, max(1, width // 256)), launch_pdl=early)
