"""The calls that the plugins make, without the engines."""

import contextlib
import itertools
from unittest.mock import patch

import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, only_on, spare_group
from serving_reference import (
    EPS,
    EXPERTS,
    HIDDEN,
    TOP_K,
    apply_experts,
    close,
    drawn,
    normed,
    own,
    partial,
    routed,
    same,
    summed,
)
from shoal.serving.exchange import MAX_TOKENS, Layer
from shoal.serving.group import Group

LAYER = Layer(EXPERTS, TOP_K, HIDDEN, torch.bfloat16)


@contextlib.contextmanager
def serving_group(**options):
    with spare_group(backend="gloo") as theirs, contextlib.closing(Group(theirs, "tp:0", DEVICE, **options)) as group:
        yield group


def always_sorting():
    return patch("shoal.serving.exchange.LEAST_SAVED_BYTES", 0)


def exchange_that_can_sort(group):
    with always_sorting():
        return group.exchange(LAYER)


def through_experts(exchange, x, ids, weights, tokens, sorts):
    with always_sorting() if sorts else contextlib.nullcontext():
        rows, ids, weights, routing = exchange.dispatch(x, ids, weights, tokens)
    assert (routing != tokens) == sorts
    return exchange.combine(apply_experts(rows, own(ids), weights), routing)


def test_all_reduce_keeps_its_input():
    with serving_group() as group:
        for rows in 0, 1, 5000:
            x = partial(rows).to(DEVICE)
            same(group.all_reduce(x), summed(rows))
            same(group.all_reduce(x.T), summed(rows).T)
            same(x, partial(rows))
            same(group.all_reduce(x, out=x), summed(rows))


def test_a_row_does_not_depend_on_its_batch():
    x = torch.randn(3000, 512, generator=torch.Generator().manual_seed(RANK)).bfloat16().to(DEVICE)
    with serving_group(invariant=True) as group:
        for call in group.all_reduce, lambda rows: group.all_reduce_rms_norm(rows, None, x[0] * 0 + 1, EPS)[0]:
            same(call(x[-1:]), call(x)[-1:].cpu())


def test_exchange():
    with serving_group() as group:
        exchange = exchange_that_can_sort(group)
        for tokens, sorts in itertools.product(([5] * SIZE, [*range(SIZE)], [MAX_TOKENS] * SIZE), (False, True)):
            *inputs, want = routed(tokens[RANK])
            assert exchange.takes(*inputs[:2], tokens)
            same(through_experts(exchange, *(tensor.to(DEVICE) for tensor in inputs), tokens, sorts), want)
        assert not exchange.takes(*inputs[:2], [MAX_TOKENS + 1])


def test_an_exchange_that_never_sorts_has_no_buffers():
    with serving_group() as group, patch("shoal.torch.Experts") as buffers:
        *inputs, want = routed(MAX_TOKENS)
        inputs = [tensor.to(DEVICE) for tensor in inputs]
        same(through_experts(group.exchange(LAYER), *inputs, [MAX_TOKENS] * SIZE, False), want)
        buffers.assert_not_called()


def test_a_decoding_step_replays():
    only_on("cuda")
    weight, residual, tokens = drawn(1, HIDDEN), drawn(2, 9, HIDDEN), [9] * SIZE
    x, ids, weights, gain, before = (tensor.to(DEVICE) for tensor in (*routed(9)[:3], weight, residual))
    with serving_group() as group:
        exchange, graph = exchange_that_can_sort(group), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            plain = group.all_reduce(x)
            gathered, sent = (through_experts(exchange, x, ids, weights, tokens, sorts) for sorts in (False, True))
            out, after = group.all_reduce_rms_norm(x, before, gain, EPS)
        for seed in 1, 2, 3:
            *inputs, want = routed(9, seed)
            for place, given in zip((x, ids, weights), inputs, strict=True):
                place.copy_(given)
            graph.replay()
            same(plain, summed(9, seed)), same(gathered, want), same(sent, want)
            same(after, summed(9, seed) + residual)
            close(out, normed(summed(9, seed) + residual, weight))
        dist.barrier()


def test_fused_form():
    weight, residual = drawn(1, HIDDEN), drawn(2, 7, HIDDEN)
    with serving_group() as group:

        def layer(x, residual, weight, offset):
            return group.all_reduce_rms_norm(x, residual, weight, EPS, offset)

        for call in layer, torch.compile(layer, backend="aot_eager", fullgraph=True):
            for given, total, offset in (residual.to(DEVICE), summed(7) + residual, 0.0), (None, summed(7), 1.0):
                out, new_residual = call(partial(7).to(DEVICE), given, weight.to(DEVICE), offset)
                same(new_residual, total)
                close(out, normed(total, weight + offset))
        assert not group.fuses(residual.to(DEVICE), None, weight.float())
