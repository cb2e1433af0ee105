"""Hands a new communicator's identity from its first rank to the others, through a PyTorch store."""

import time
from collections.abc import Sequence

import torch.distributed as dist

from shoal import Error, _core

_LONGEST_NAP = 0.05


def join(
    store: dist.Store, name: str, rank: int, size: int, device: int, settings: Sequence[str], timeout: int
) -> _core.Communicator:
    """Each rank has its own key and removes it, because a store outlives groups, and their names return."""
    if size == 1:  # an identity would keep sockets open for ranks that never come
        return _core.Communicator(b"", rank, size, device, settings, timeout)
    keys = [f"shoal/{name}/{reader}" for reader in range(size)]
    if rank > 0:
        return _core.Communicator(_take(store, keys[rank], timeout), rank, size, device, settings, timeout)
    identity = _core.new_id()
    for key in keys[1:]:
        store.set(key, identity.hex())
    try:
        return _core.Communicator(identity, rank, size, device, settings, timeout)
    except BaseException:
        for key in keys[1:]:
            store.delete_key(key)
        raise


def _take(store: dist.Store, key: str, timeout: int) -> bytes:
    """Polls, because the store's own wait is deaf to Ctrl-C."""
    deadline, nap = time.monotonic_ns() + timeout, 0.001
    while not store.check([key]):
        if time.monotonic_ns() > deadline:
            advice = "check that it was started, and makes the same groups and first GPU calls as this rank"
            raise Error(f"timed out: the group's first rank did not join in {timeout / 1e9:g} s; {advice}", "timeout")
        time.sleep(nap)
        nap = min(nap * 1.5, _LONGEST_NAP)
    identity = bytes.fromhex(store.get(key).decode())
    store.delete_key(key)
    return identity
