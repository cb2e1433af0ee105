"""PyTorch's element types and reductions, in the core's terms."""

from typing import NamedTuple

import torch

from shoal import Error, _abi

_TYPES = {
    torch.bool: _abi.UINT8,
    torch.int8: _abi.INT8,
    torch.uint8: _abi.UINT8,
    torch.int32: _abi.INT32,
    torch.uint32: _abi.UINT32,
    torch.int64: _abi.INT64,
    torch.uint64: _abi.UINT64,
    torch.float16: _abi.FLOAT16,
    torch.float32: _abi.FLOAT32,
    torch.float64: _abi.FLOAT64,
    torch.bfloat16: _abi.BFLOAT16,
    torch.float8_e4m3fn: _abi.FLOAT8_E4M3,
    torch.float8_e5m2: _abi.FLOAT8_E5M2,
}
_COMPLEX_TYPES = {torch.complex32: _abi.FLOAT16, torch.complex64: _abi.FLOAT32, torch.complex128: _abi.FLOAT64}
TAG = _abi.UINT64
# A true plus a true must stay a valid bool.
_ON_BOOLS = {_abi.SUM: _abi.MAX, _abi.PROD: _abi.MIN}


class Reduction(NamedTuple):
    op: int
    factor: float | torch.Tensor | None = None


# By the names that torch.distributed and Torchcomms share.
REDUCTIONS = {
    "SUM": Reduction(_abi.SUM),
    "PRODUCT": Reduction(_abi.PROD),
    "MAX": Reduction(_abi.MAX),
    "MIN": Reduction(_abi.MIN),
    "AVG": Reduction(_abi.AVG),
    "BAND": Reduction(_abi.AND),
    "BOR": Reduction(_abi.OR),
    "BXOR": Reduction(_abi.XOR),
}


def to_move(dtype: torch.dtype) -> tuple[int, int]:
    """Returns the core's type, and how many of those make one element. Any type can travel as bytes."""
    if dtype in _TYPES:
        return _TYPES[dtype], 1
    if dtype in _COMPLEX_TYPES:
        return _COMPLEX_TYPES[dtype], 2
    return _abi.UINT8, dtype.itemsize


def to_transfer(dtype: torch.dtype) -> tuple[int, int]:
    """As to_move, for a send or a receive. It never returns TAG, so that no tag can be taken for data."""
    return (_abi.UINT32, 2) if dtype is torch.uint64 else to_move(dtype)


def to_reduce(dtype: torch.dtype, op: int) -> tuple[int, int, int]:
    """Returns the same as to_move, and the operation."""
    if dtype is torch.bool:
        if op == _abi.AVG:
            raise Error("bools have no average; convert the tensor to a float type")
        return _abi.UINT8, 1, _ON_BOOLS.get(op, op)
    if dtype in _TYPES:
        return _TYPES[dtype], 1, op
    if dtype not in _COMPLEX_TYPES:
        raise Error(f"{dtype} can be moved but not reduced; convert the tensor to a wider type")
    if op not in (_abi.SUM, _abi.AVG):
        raise Error("complex tensors can only be summed or averaged; reduce torch.view_as_real of the tensor")
    return _COMPLEX_TYPES[dtype], 2, op
