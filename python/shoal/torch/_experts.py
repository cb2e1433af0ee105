"""Dispatch and combine for a mixture of experts, with autograd."""

# mypy: disable-error-code="untyped-decorator, no-any-return"

import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import shoal.torch
from shoal import Error
from shoal.torch._epilogue import _backend

_SCALED_LENGTH = 128

# An operator takes no object, so it finds the native one by a number. A backward pass may outlive its Experts.
_natives: dict[int, Any] = {}
_numbers = itertools.count()


class Routing(NamedTuple):
    """What a combine needs to find the way back. Only Shoal reads it."""

    table: Tensor
    tokens: int


class Dispatched(NamedTuple):
    rows: Tensor
    """(max_rows, hidden): a copy of a token for each of this rank's experts that it names, in the order of the experts,
    then of the tokens' ranks, then of the tokens. The rows after those are zero, except that they are not written
    while gradients are disabled."""

    counts: Tensor
    """How many of the rows each of this rank's experts has, as int32."""

    routing: Routing

    scales: Tensor | None
    """For 8-bit floats, a float32 for every 128 elements of a row, by which their values are multiplied."""


class Experts:
    """Sends tokens to the ranks that hold their experts, and brings the experts' outputs back.

    Every rank of the group makes it with the same arguments, outside any capture. One serves all layers of its shapes.
    Rank r holds the r-th equal share of the experts. A rank gives a call at most `max_tokens` tokens, and its experts
    get at most `max_rows` rows, by default the worst case. Calls on a GPU go on the current stream, and never wait.
    """

    def __init__(
        self,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype,
        device: torch.device | str,
        max_rows: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        like = torch.empty(0, dtype=dtype, device=device)
        backend = _backend(group, like)
        native = shoal.torch._EXTENSION.load().Experts(backend, like, experts, top_k, hidden, max_tokens, max_rows or 0)
        self.dtype, self._group = dtype, group
        self.max_rows: int = native.max_rows
        self.local_experts: int = experts // backend.size()
        self._native, self._number = native, next(_numbers)
        self._lengths = [self.max_rows, self.local_experts, native.routing_length]
        _natives[self._number] = native

    def dispatch(self, x: Tensor, expert_ids: Tensor, *, out_dtype: torch.dtype | None = None) -> Dispatched:
        """Sends x, of the shape (tokens, hidden), to the experts that expert_ids names: (tokens, top_k), -1 for none.

        With `out_dtype` as torch.float8_e4m3fn or float8_e4m3fnuz, the tokens travel and arrive block-scaled.
        """
        # Even if x needs no gradient, a NaN in a spare row would reach those of the experts' parameters.
        dtype, zeroed = out_dtype or self.dtype, torch.is_grad_enabled()
        records = zeroed and x.requires_grad
        if records and dtype != self.dtype:
            raise Error(f"rows of {dtype} have no gradient; pass x.detach(), or leave out out_dtype")
        if records or torch.compiler.is_compiling():
            rows, scales, counts, table = _dispatch(x, expert_ids, dtype, zeroed, self._number, self._lengths)
        else:
            rows, scales, counts, table = self._native.dispatch(x, expert_ids, dtype, zeroed)
        return Dispatched(rows, counts, Routing(table, x.shape[0]), None if dtype == self.dtype else scales)

    def combine(self, outputs: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
        """Returns each token's sum of its experts' outputs times its weights, which have the shape of expert_ids.

        The outputs are in the places of the dispatch's rows, and may end with the last of those. None stands for ones.
        """
        weights = None if weights is None else weights.float()
        wanted = outputs.requires_grad or (weights is not None and weights.requires_grad)
        if (wanted and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return _combine(outputs, weights, routing.table, routing.tokens, self._number)
        return self._native.combine(outputs, weights, routing.table, routing.tokens)

    def register(self, outputs: Tensor) -> None:
        """Lets peers read a tensor on the GPU in place, so that a combine of outputs that lie in it copies nothing.

        It needs no call by the other ranks. The group keeps the tensor until it is destroyed.
        """
        if not outputs.is_cpu:
            _backend(self._group, outputs).register_tensor(outputs)

    def close(self) -> None:
        """Frees the memory, which is otherwise held until the group is destroyed. Every rank calls it."""
        self._native.close()


@torch.library.custom_op("shoal::dispatch", mutates_args=())
def _dispatch(
    x: Tensor, ids: Tensor, dtype: torch.dtype, zeroed: bool, number: int, lengths: list[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _natives[number].dispatch(x, ids, dtype, zeroed)


@_dispatch.register_fake
def _(x: Tensor, ids: Tensor, dtype: torch.dtype, zeroed: bool, number: int, lengths: list[int]) -> tuple[Tensor, ...]:
    # The lengths are arguments so that they are part of the key of PyTorch's cache of compiled graphs.
    rows, experts, routing = lengths
    return (
        x.new_empty(rows, x.shape[1], dtype=dtype),
        x.new_empty(rows, 0 if dtype == x.dtype else x.shape[1] // _SCALED_LENGTH, dtype=torch.float32),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(routing, dtype=torch.int32),
    )


@torch.library.custom_op("shoal::combine", mutates_args=())
def _combine(outputs: Tensor, weights: Tensor | None, routing: Tensor, tokens: int, number: int) -> Tensor:
    return _natives[number].combine(outputs, weights, routing, tokens)


@_combine.register_fake
def _(outputs: Tensor, weights: Tensor | None, routing: Tensor, tokens: int, number: int) -> Tensor:
    return outputs.new_empty(tokens, outputs.shape[1])


@torch.library.custom_op("shoal::combine_gradient", mutates_args=())
def _combine_gradient(
    gradient: Tensor, outputs: Tensor, weights: Tensor | None, routing: Tensor, number: int
) -> tuple[Tensor, Tensor]:
    return _natives[number].combine_gradient(gradient, outputs, weights, routing)


@_combine_gradient.register_fake
def _(gradient: Tensor, outputs: Tensor, weights: Tensor | None, routing: Tensor, number: int) -> tuple[Tensor, Tensor]:
    shape = (0,) if weights is None else weights.shape
    return outputs.new_empty(outputs.shape), outputs.new_empty(shape, dtype=torch.float32)


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.tokens, ctx.number = inputs[0].shape[0], inputs[4]
    ctx.save_for_backward(output[3])


def _dispatch_backward(ctx: Any, of_rows: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _combine(of_rows, None, *ctx.saved_tensors, ctx.tokens, ctx.number), None, None, None, None, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.number = inputs[4]
    ctx.save_for_backward(*inputs[:3])


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    outputs, weights, routing = ctx.saved_tensors
    of_outputs, of_weights = _combine_gradient(gradient, outputs, weights, routing, ctx.number)
    return of_outputs, None if weights is None else of_weights, None, None, None


_dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_keep_combine)

# The compiler drops a call whose result is empty or unused, but the other ranks need it. An ordered effect would keep
# it too, but fails in a checkpointed region.
for _operator in torch.ops.shoal.dispatch, torch.ops.shoal.combine, torch.ops.shoal.combine_gradient:
    torch.fx.node.has_side_effect(_operator.default)
