"""Inputs for the tests of the plugins, and what one process would make of them."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from shoal.serving.exchange import Exchange
from shoal.serving.group import Group
from shoal.torch import _epilogue

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HIDDEN, EXPERTS, TOP_K, EPS = 64, 4 * SIZE, 3, 3e-4


def drawn(seed, *shape, dtype=torch.bfloat16):
    """Small integers, whose sums are exact."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def partial(rows, rank=RANK, seed=0):
    return drawn(100 * seed + rank, rows, HIDDEN)


def summed(rows, seed=0):
    return sum(partial(rows, rank, seed) for rank in range(SIZE))


def normed(x, gain):
    return (x.double() * (x.double().square().mean(-1, True) + EPS).rsqrt() * gain.double()).to(x.dtype)


def close(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=2**-6, atol=0)


def same(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)


def routed(tokens, seed=0):
    """Returns this rank's tokens, their experts and weights, and the layer's output."""
    x = partial(tokens, seed=seed)
    ids = drawn(100 * seed + 50 + RANK, tokens, EXPERTS, dtype=torch.float32).topk(TOP_K).indices.int()
    weights = drawn(seed + RANK, tokens, TOP_K, dtype=torch.float32).sign()
    return x, ids, weights, apply_experts(x, ids, weights)


def apply_experts(rows, ids, weights):
    """Expert e multiplies by e % 5 + 1. An expert of -1 is another rank's."""
    return (rows * ((ids >= 0) * (ids % 5 + 1) * weights).sum(1, True)).to(rows.dtype)


def own(ids):
    return torch.where(ids // (EXPERTS // SIZE) == RANK, ids, -1)


@contextmanager
def served(**wanted):
    """Asserts how often each kind of call goes to Shoal. The calls are still made."""
    calls = {"plain": (Group, "all_reduce"), "fused": (_epilogue, "_backend"), "dispatch": (Exchange, "dispatch")}
    with ExitStack() as stack:
        spies = {
            kind: stack.enter_context(patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)))
            for kind, (owner, name) in calls.items()
        }
        yield
    counts = {kind: spy.call_count for kind, spy in spies.items() if spy.called}
    assert counts == wanted, f"Shoal got {counts}, want {wanted}"
