"""Sends and receives on the CPU match by tag, as Gloo's do."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import NEXT, PREVIOUS, RANK, SIZE, blank, failing, same, spare_group, values


def test_tags_in_any_order():
    for length in 1, 1 << 20:
        received = {tag: blank(length) for tag in (2, 0, 1)}
        works = [dist.irecv(tensor, PREVIOUS, tag=tag) for tag, tensor in received.items()]
        works += [dist.isend(values(RANK + tag, length), NEXT, tag=tag) for tag in (0, 1, 2)]
        for work in works:
            work.wait()
        same(received, {tag: values(PREVIOUS + tag, length) for tag in received})


def test_a_receive_from_any_rank_tells_which():
    if RANK > 0:
        dist.send(values(RANK, 5), 0, tag=3)
        return
    senders = []
    for _ in range(1, SIZE):
        senders.append(dist.recv(tensor := blank(5), tag=3))
        same(tensor, values(senders[-1], 5))
    assert sorted(senders) == list(range(1, SIZE))


def test_a_short_message_leaves_the_rest():
    for tensor in blank(6), blank(6, 2)[:, 0]:
        sending = dist.isend(values(RANK, 4), NEXT)
        dist.recv(tensor, PREVIOUS)
        sending.wait()
        same(tensor, torch.cat([values(PREVIOUS, 4), blank(2)]))


def test_a_receive_times_out_only_while_it_is_waited_for():
    with spare_group() as group:
        if RANK == 0:
            group.set_timeout(timedelta(seconds=0.3))
            note, never = blank(3), dist.irecv(blank(3), 1, group, tag=1)
            listening = dist.irecv(note, 1, group)
            time.sleep(1)
        dist.barrier()
        if RANK == 1:
            dist.send(values(1, 3), 0, group)
        dist.barrier()
        if RANK == 0:
            listening.wait(timedelta(minutes=1))
            same(note, values(1, 3))
            with failing("timeout", "[Rr]ank 1"):
                never.wait()


def test_a_receive_that_is_left_does_not_hold_up_its_group():
    with spare_group() as group:
        future = dist.irecv(blank(3), group=group).get_future()
    assert future.done()
