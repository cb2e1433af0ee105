"""The model's Triton kernels: the baseline's add-and-norm, and the delay that can stand in for a matrix product."""
# mypy: disable-error-code="untyped-decorator"

import sys
from pathlib import Path

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

sys.path.append(str(Path(__file__).resolve().parent.parent / "serving"))
from add_norm import add_norm, may_launch_early
from contender import Operands

TILE = 4096


def add_and_norm(summed: Tensor, residual: Tensor, weight: Tensor, eps: float, ranks: int) -> tuple[Tensor, Tensor]:
    add_norm(Operands(summed, summed, residual, residual, summed, weight, eps), may_launch_early(len(summed), ranks))
    return summed, residual


@triton.jit(do_not_specialize=["inputs", "outputs", "nanoseconds"])
def _delay(
    x: tl.tensor, y: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, nanoseconds: tl.tensor, TILE: tl.constexpr
) -> None:
    end = globaltimer() + nanoseconds
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    # With a larger factor, the gate's products would amplify rounding until the contenders' logits part.
    values = tl.load(x + row * inputs + columns % inputs) * 0.0625
    tl.store(y + row * outputs + columns, values.to(y.dtype.element_ty), columns < outputs)
    while globaltimer() < end:
        pass


def delay(x: Tensor, matrix: Tensor, gbps: float) -> Tensor:
    """Takes as long as reading the matrix at that rate, but reads only x, which it repeats to fill the result."""
    outputs, inputs = matrix.shape
    y = x.new_empty(len(x), outputs)
    _delay[len(x), triton.cdiv(outputs, TILE)](x, y, inputs, outputs, int(matrix.nbytes / gbps), TILE, num_warps=16)
    return y
