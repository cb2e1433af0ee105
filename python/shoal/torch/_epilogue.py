"""The all-reduce that is fused with a residual and RMSNorm."""
# mypy: disable-error-code="untyped-decorator"

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shoal.torch
from shoal import Error


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group: dist.ProcessGroup | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
    scale_out: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sums x over the group, adds the residual, and applies RMSNorm to the last dimension: on GPUs, in one kernel.

    Returns (normed, new_residual). The residual must hold the same values on every rank. The terms are added in rank
    order in float32, the residual last, and rounded once. A `weight_offset` of 1 multiplies by 1 + weight, as in Gemma.

    With `out_dtype` as torch.float8_e4m3fn or float8_e4m3fnuz, normed is divided by a float32 scale. Either `scale`
    gives that, or the call writes `scale_out`, whose last dimension says how many groups of a row have one each.

    `out` and `residual_out` take the results in place of new tensors, and each may be x or the residual. A call on a
    GPU goes on the current stream. It has no gradient.
    """
    if out is not None and out_dtype not in (None, out.dtype):
        raise Error(f"out holds {out.dtype}, but out_dtype is {out_dtype}; leave out one of the two")
    dtype, offset = out_dtype or x.dtype, _offsets(weight_offset)
    records = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, residual, weight))
    writes = out is not None or residual_out is not None or scale_out is not None
    if records and writes:
        raise Error("all_reduce_rms_norm has no gradient, but an input requires one; call it under torch.no_grad()")
    if records or (torch.compiler.is_compiling() and not writes):
        results: tuple[Tensor, Tensor] = _returning(x, residual, weight, eps, offset, scale, dtype, _name_of(group))
        return results

    out = x.new_empty(x.shape, dtype=dtype) if out is None else out
    residual_out = x.new_empty(x.shape) if residual_out is None else residual_out
    if torch.compiler.is_compiling():
        _writing(x, residual, weight, eps, float(offset), scale, out, residual_out, scale_out, _name_of(group))
    else:
        _backend(group, x).all_reduce_rms_norm(x, residual, weight, eps, offset, scale, out, residual_out, scale_out)
    return out, residual_out


def _offsets(weight_offset: float) -> bool:
    """Returns a constant, even where torch.compile has made the argument symbolic."""
    if weight_offset == 1:
        return True
    if weight_offset != 0:
        raise Error(f"weight_offset is {weight_offset}; pass 0 or 1, or add it to the weight")
    return False


def _name_of(group: dist.ProcessGroup | None) -> str:
    return "" if group is None else group.group_name


def _named(name: Any) -> dist.ProcessGroup | None:
    return dist.distributed_c10d._resolve_process_group(name) if name else None


def _backend(group: dist.ProcessGroup | None, x: Tensor) -> Any:
    backend = shoal.torch._backend_of(group, x.device)
    if backend is None:
        raise Error(f'Shoal does not serve the group on {x.device}; pass one from new_group(backend="shoal")')
    return backend


@torch.library.custom_op("shoal::all_reduce_rms_norm_out", mutates_args=("out", "residual_out", "scale_out"))
def _writing(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    scale: Tensor | None,
    out: Tensor,
    residual_out: Tensor,
    scale_out: Tensor | None,
    group_name: str,
) -> None:
    backend, offset = _backend(_named(group_name), x), _offsets(weight_offset)
    backend.all_reduce_rms_norm(x, residual, weight, eps, offset, scale, out, residual_out, scale_out)


@torch.library.custom_op("shoal::all_reduce_rms_norm", mutates_args=())
def _returning(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: bool,
    scale: Tensor | None,
    dtype: torch.dtype,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    out, sums = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape)
    _backend(_named(group_name), x).all_reduce_rms_norm(x, residual, weight, eps, offset, scale, out, sums, None)
    return out, sums


@_returning.register_fake
def _(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, _ = others
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape)
