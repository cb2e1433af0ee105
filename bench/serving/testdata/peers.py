"""Peers on the CPU: one that works, and one for each way of failing."""

import threading

import torch.distributed as dist
from contender import Contender


def contenders(place):
    def right(o):
        dist.all_reduce(o.summed.copy_(o.x), group=place.group)

    def wrong(o):
        right(o)
        o.summed[-1, -1] += place.rank

    def raising(o):
        raise ValueError("not today")

    def hanging(o):
        if len(o.x) > 1:
            threading.Event().wait()
        right(o)

    yield Contender("gloo", right)
    yield Contender("wrong", wrong)
    yield Contender("raising", raising)
    yield Contender("hanging", hanging)
