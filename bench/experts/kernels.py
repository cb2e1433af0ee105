"""The rivals' work on rows, as one kernel each, which touches only the rows that exist."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _gather(rows, places, source, order, end, top_k: tl.constexpr, hidden: tl.constexpr, span: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    entry, exists = tl.load(order + row), row < tl.load(end)
    tl.store(places + entry, tl.where(exists, row, -1))
    if exists:
        columns = tl.arange(0, span)
        token = tl.load(source + entry // top_k * hidden + columns, mask=columns < hidden)
        tl.store(rows + row * hidden + columns, token, mask=columns < hidden)


@triton.jit
def _add(out, rows, places, weights, top_k: tl.constexpr, hidden: tl.constexpr, span: tl.constexpr):
    token, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * span + tl.arange(0, span)
    total = tl.zeros([span], tl.float32)
    for choice in tl.static_range(top_k):
        row = tl.load(places + token * top_k + choice)
        term = tl.load(rows + row * hidden + columns, mask=(row >= 0) & (columns < hidden), other=0)
        total += term.to(tl.float32) * tl.load(weights + token * top_k + choice)
    tl.store(out + token * hidden + columns, total, mask=columns < hidden)


def gather_rows(source: Tensor, order: Tensor, top_k: int, ends: Tensor) -> tuple[Tensor, Tensor]:
    hidden = source.shape[1]
    rows, places = source.new_empty(len(order), hidden), torch.empty_like(order)
    if len(order):
        _gather[(len(order),)](rows, places, source, order, ends[-1:], top_k, hidden, triton.next_power_of_2(hidden))
    return rows, places


def add_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), hidden, span = weights.shape, rows.shape[1], 1024
    out = rows.new_empty(tokens, hidden)
    _add[(triton.cdiv(hidden, span), tokens)](out, rows, places, weights, top_k, hidden, span)
    return out
