"""NCCL, on ordinary memory and on symmetric windows. It is the libnccl.so.2 that PyTorch has loaded."""

import ctypes
from collections.abc import Iterator

import torch
import torch.distributed as dist
from contender import Contender, Operands, Place, device_memory

BFLOAT16, SUM, SYMMETRIC, UNDEFINED = 9, 0, 1, -(2**31)
nccl = ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p


class Config(ctypes.Structure):
    """The ncclConfig_t of 2.17, which later versions take too."""

    _fields_ = [
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_int) for name in ("magic", "version", "blocking", "cluster", "min_ctas", "max_ctas")),
        ("net", ctypes.c_char_p),
    ]


def call(name: str, *arguments: object) -> None:
    if status := getattr(nccl, name)(*arguments):
        raise RuntimeError(f"{name} returned {status}: {nccl.ncclGetLastError(None).decode()}")


def join(place: Place) -> ctypes.c_void_p:
    made, comm = ctypes.create_string_buffer(128), ctypes.c_void_p()
    if place.rank == 0:
        call("ncclGetUniqueId", made)
    ids = [made.raw]
    dist.broadcast_object_list(ids, 0, place.group)
    blocks = min(64, 128 // place.ranks)  # as many as leave all ranks resident
    config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, UNDEFINED, UNDEFINED, UNDEFINED, blocks, None)
    call("ncclCommInitRankScalable", ctypes.byref(comm), place.ranks, place.rank, 1, ids[0], ctypes.byref(config))
    return comm


def contenders(place: Place) -> Iterator[Contender]:
    comm = join(place)

    def all_reduce(o: Operands) -> None:
        x, summed, stream = map(
            ctypes.c_void_p, (o.x.data_ptr(), o.summed.data_ptr(), torch.cuda.current_stream().cuda_stream)
        )
        call("ncclAllReduce", x, summed, ctypes.c_size_t(o.x.numel()), BFLOAT16, SUM, comm, stream)

    yield Contender("nccl", all_reduce)
    address, window, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(place.memory_bytes)
    call("ncclMemAlloc", ctypes.byref(address), size)
    call("ncclCommWindowRegister", comm, address, size, ctypes.byref(window), SYMMETRIC)
    if window and address.value:
        yield Contender("nccl-window", all_reduce, memory=device_memory(address.value, size.value))
