"""Uses CuPy's communicator. Run it with the library preloaded."""

import cupy as cp
import numpy as np
from cupy.cuda import nccl
from numpy.testing import assert_array_equal
from ranks import launch, uses_shoal


def communicator(rank, world):
    size, part = world.size, 5000
    cp.cuda.Device(0).use()
    own_id = nccl.get_unique_id()
    shared = world.broadcast(own_id if rank == 0 else None)
    # Before version 14, an ID was a tuple of signed bytes.
    unique_id = shared if isinstance(own_id, bytes) else tuple(np.frombuffer(shared, np.int8).tolist())
    comm = nccl.NcclCommunicator(size, unique_id, rank)
    assert uses_shoal()
    assert (nccl.get_version(), comm.rank_id(), comm.size(), comm.device_id()) == (23102, rank, size, 0)

    inputs = [np.arange(part * size, dtype=np.float32) + r for r in range(size)]
    source, result = cp.asarray(inputs[rank]), cp.empty(part * size, np.float32)
    src, dst, kind, stream = source.data.ptr, result.data.ptr, nccl.NCCL_FLOAT32, cp.cuda.Stream.null.ptr

    comm.allReduce(src, dst, source.size, kind, nccl.NCCL_SUM, stream)
    assert_array_equal(result.get(), sum(inputs))
    comm.reduce(src, dst, source.size, kind, nccl.NCCL_MAX, 1, stream)
    assert_array_equal(result.get(), inputs[-1] if rank == 1 else sum(inputs))
    comm.broadcast(src, dst, source.size, kind, 0, stream)
    assert_array_equal(result.get(), inputs[0])
    comm.reduceScatter(src, dst, part, kind, nccl.NCCL_SUM, stream)
    assert_array_equal(result.get()[:part], np.split(sum(inputs), size)[rank])
    comm.allGather(src, dst, part, kind, stream)
    assert_array_equal(result.get(), np.concatenate([values[:part] for values in inputs]))
    nccl.groupStart()
    comm.send(src, source.size, kind, (rank + 1) % size, stream)
    comm.recv(dst, source.size, kind, (rank - 1) % size, stream)
    nccl.groupEnd()
    assert_array_equal(result.get(), inputs[rank - 1])
    comm.bcast(src, source.size, kind, 1, stream)
    assert_array_equal(source.get(), inputs[1])
    comm.check_async_error()
    comm.destroy()


for ranks in (2, 4):
    launch(ranks, communicator)
