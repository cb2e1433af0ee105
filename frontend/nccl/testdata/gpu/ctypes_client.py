"""Uses the library by ctypes, as inference servers do. Usage: ctypes_client.py LIBRARY [CHECK...]"""

import ctypes
import sys
import threading
import time
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import driver
import numpy as np
from numpy.testing import assert_array_equal
from ranks import WAIT_LIMIT, launch, uses_shoal

FLOAT32, SUM, SYMMETRIC, SCALAR_ON_DEVICE = 7, 0, 1, 0
SUSPEND_MEMORY, SUSPENDABLE = 1, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


BUFFERS, TAIL = [c_void_p, c_void_p, c_size_t, c_int], [c_void_p, c_void_p]
# With ncclGetErrorString, these are the 16 that vLLM binds.
SERVER_FUNCTIONS = {
    "GetVersion": [POINTER(c_int)],
    "GetUniqueId": [POINTER(UniqueId)],
    "CommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "CommDestroy": [c_void_p],
    "AllReduce": [*BUFFERS, c_int, *TAIL],
    "Reduce": [*BUFFERS, c_int, c_int, *TAIL],
    "AllGather": [*BUFFERS, *TAIL],
    "ReduceScatter": [*BUFFERS, c_int, *TAIL],
    "Broadcast": [*BUFFERS, c_int, *TAIL],
    "Send": [c_void_p, c_size_t, c_int, c_int, *TAIL],
    "Recv": [c_void_p, c_size_t, c_int, c_int, *TAIL],
    "GroupStart": [],
    "GroupEnd": [],
    "CommWindowRegister": [c_void_p, c_void_p, c_size_t, POINTER(c_void_p), c_int],
    "CommWindowDeregister": [c_void_p, c_void_p],
}
OTHER_FUNCTIONS = {
    "CommInitAll": [POINTER(c_void_p), c_int, POINTER(c_int)],
    "CommAbort": [c_void_p],
    "CommRegister": [c_void_p, c_void_p, c_size_t, POINTER(c_void_p)],
    "CommDeregister": [c_void_p, c_void_p],
    "MemAlloc": [POINTER(c_void_p), c_size_t],
    "MemFree": [c_void_p],
    "PutSignal": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_size_t, c_int, c_int, c_int, *TAIL],
    "Signal": [c_int, c_int, c_int, c_int, *TAIL],
    "WaitSignal": [c_int, POINTER(c_int), *TAIL],
    "CommSuspend": [c_void_p, c_int],
    "CommResume": [c_void_p],
    "CommMemStats": [c_void_p, c_int, POINTER(ctypes.c_uint64)],
    "RedOpCreatePreMulSum": [POINTER(c_int), c_void_p, c_int, c_int, c_void_p],
}


class Library:
    def __init__(self, path):
        self._library = ctypes.CDLL(path)
        self._library.ncclGetErrorString.restype = self._library.ncclGetLastError.restype = c_char_p
        for name, types in (SERVER_FUNCTIONS | OTHER_FUNCTIONS).items():
            function = getattr(self._library, "nccl" + name)
            function.argtypes, function.errcheck = types, self._check
            setattr(self, name, function)

    def _check(self, result, function, _):
        library = self._library
        assert result == 0, (function.__name__, library.ncclGetErrorString(result), library.ncclGetLastError(None))


nccl = Library(sys.argv[1])


def join(rank, world):
    driver.start()
    context, comm, unique_id = driver.current_context(), c_void_p(), UniqueId()
    if rank == 0:
        nccl.GetUniqueId(byref(unique_id))
    unique_id = UniqueId.from_buffer_copy(world.broadcast(bytes(unique_id) if rank == 0 else None))
    nccl.CommInitRank(byref(comm), world.size, unique_id, rank)
    assert uses_shoal()
    assert driver.current_context() == context
    return comm, driver.new_stream()


def check_graph(rank, size, comm, stream):
    """Captures every call at its first use, and replays them on new inputs between eager calls."""
    part, after, before = 70_000, (rank + 1) % size, (rank - 1) % size
    whole = part * size
    source, summed, reduced, gathered, sent, passed = (driver.Floats(whole) for _ in range(6))
    scattered, windows = driver.Floats(part), [c_void_p(), c_void_p()]
    for buffer, window in zip((source, summed), windows, strict=True):
        nccl.CommWindowRegister(comm, buffer.address, buffer.bytes, byref(window), SYMMETRIC)

    def calls():
        nccl.AllReduce(source.address, summed.address, whole, FLOAT32, SUM, comm, stream)
        nccl.Reduce(source.address, reduced.address, whole, FLOAT32, SUM, 1, comm, stream)
        nccl.ReduceScatter(source.address, scattered.address, part, FLOAT32, SUM, comm, stream)
        nccl.AllGather(scattered.address, gathered.address, part, FLOAT32, comm, stream)
        nccl.Broadcast(source.address, sent.address, whole, FLOAT32, 1, comm, stream)
        nccl.GroupStart()
        nccl.Send(source.address, whole, FLOAT32, after, comm, stream)
        nccl.Recv(passed.address, whole, FLOAT32, before, comm, stream)
        nccl.GroupEnd()

    replay = driver.capture(stream, calls)
    for turn, run in enumerate((replay, replay, calls, replay)):
        inputs = [np.arange(whole) % 1000 + 7 * turn + r for r in range(size)]
        source.write(inputs[rank])
        run()
        driver.synchronize(stream)
        for buffer in (summed, gathered, *([reduced] if rank == 1 else [])):
            assert_array_equal(buffer.read(), sum(inputs))
        assert_array_equal(sent.read(), inputs[1])
        assert_array_equal(passed.read(), inputs[before])
    for window in windows:
        nccl.CommWindowDeregister(comm, window)


def check_puts(rank, size, comm, stream):
    """A graph of a small put and a large one replays, also once the communicator has slept."""
    after, before, small, count = (rank + 1) % size, (rank - 1) % size, 10, 1 << 20
    source, target, window, freed = driver.Floats(count), driver.Floats(count), c_void_p(), ctypes.c_uint64()
    nccl.CommWindowRegister(comm, target.address, target.bytes, byref(window), SYMMETRIC)

    def calls():
        nccl.Signal(before, 0, 1, 0, comm, stream)  # which says that the last turn's data has been read
        nccl.WaitSignal(1, (c_int * 4)(1, after, 0, 1), comm, stream)
        nccl.GroupStart()
        for start, length in (0, small), (4 * small, count - small):
            nccl.PutSignal(source.address.value + start, length, FLOAT32, after, window, start, 3, 0, 0, comm, stream)
        nccl.WaitSignal(1, (c_int * 4)(2, before, 3, 0), comm, stream)
        nccl.GroupEnd()

    def sleep_and_replay():
        nccl.CommMemStats(comm, SUSPENDABLE, byref(freed))
        assert freed.value > 0
        nccl.CommSuspend(comm, SUSPEND_MEMORY)
        nccl.CommResume(comm)
        replay()

    replay = driver.capture(stream, calls)
    for turn, run in enumerate((replay, calls, sleep_and_replay)):
        source.write(np.arange(count) % 1000 + turn + rank)
        run()
        driver.synchronize(stream)
        assert_array_equal(target.read(), np.arange(count) % 1000 + turn + before)
    nccl.CommWindowDeregister(comm, window)


def check_order(rank, size, comm, stream, kind):
    """The input is written on a stream that is held up, so a call that did not queue would sum zeros."""
    source, result = driver.Floats(5000, kind).write(0), driver.Floats(5000, kind).write(0)
    source.fill_later(0, stream)  # which loads what it needs, while it still can
    release = driver.hold(stream)
    source.fill_later(rank + 1, stream)
    nccl.AllReduce(source.address, result.address, source.count, FLOAT32, SUM, comm, stream)
    assert driver.is_busy(stream)
    release()
    driver.synchronize(stream)
    assert_array_equal(result.read(), size * (size + 1) / 2, kind)


def check_window_closed_alone(rank, world, comm, stream, early):
    """Rank 0 closes a window alone, first or last, while the others hold streams that unmapping it would wait for."""
    data, window = driver.Floats(5000).write(1), c_void_p()
    nccl.CommWindowRegister(comm, data.address, data.bytes, byref(window), SYMMETRIC)
    if rank and not early:
        nccl.CommWindowDeregister(comm, window)
    release = driver.hold(stream)
    world.barrier.wait()
    if rank == 0:
        release()
        nccl.CommWindowDeregister(comm, window)
    world.barrier.wait()
    nccl.AllReduce(data.address, data.address, data.count, FLOAT32, SUM, comm, stream)
    release()
    driver.synchronize(stream)
    assert_array_equal(data.read(), world.size)
    if rank and early:
        nccl.CommWindowDeregister(comm, window)


def check_device_scalar(size, comm, stream):
    scalar, data, op = driver.Floats(1).write(0), driver.Floats(5000).write(1), c_int()
    nccl.RedOpCreatePreMulSum(byref(op), scalar.address, FLOAT32, SCALAR_ON_DEVICE, comm)
    scalar.fill_later(3, stream)
    nccl.AllReduce(data.address, data.address, data.count, FLOAT32, op, comm, stream)
    driver.synchronize(stream)
    assert_array_equal(data.read(), 3 * size)


def processes(rank, world):
    version = c_int()
    nccl.GetVersion(byref(version))
    assert version.value == 23102
    comm, stream = join(rank, world)
    check_graph(rank, world.size, comm, stream)
    check_puts(rank, world.size, comm, stream)
    for kind in ("pinned", "managed"):
        check_order(rank, world.size, comm, stream, kind)
    for early in (True, False):
        check_window_closed_alone(rank, world, comm, stream, early)
    check_device_scalar(world.size, comm, stream)
    ordinary = np.ones(100, np.float32)
    nccl.AllReduce(ordinary.ctypes.data, ordinary.ctypes.data, ordinary.size, FLOAT32, SUM, comm, stream)
    assert_array_equal(ordinary, world.size)
    nccl.CommDestroy(comm)


def check_one_process(size):
    comms, count = (c_void_p * size)(), 300_000
    nccl.CommInitAll(comms, size, (c_int * size)())
    streams, buffers = [driver.new_stream() for _ in comms], [driver.Floats(count).write(1) for _ in comms]

    def all_reduce(rank):
        address = buffers[rank].address
        nccl.AllReduce(address, address, count, FLOAT32, SUM, comms[rank], streams[rank])

    for _ in range(3):
        nccl.GroupStart()
        for rank in range(size):
            all_reduce(rank)
        nccl.GroupEnd()
    threads = [threading.Thread(target=all_reduce, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for stream in streams:
        driver.synchronize(stream)
    for buffer in buffers:
        assert_array_equal(buffer.read(), size**4)

    all_reduce(0)  # which only the abort can end
    nccl.GroupStart()
    for comm in comms:
        nccl.CommAbort(comm)
    nccl.GroupEnd()
    driver.synchronize(streams[0])


def one_process(_rank, _world):
    driver.start()
    for size in (2, 4):
        check_one_process(size)


REGISTERED_COUNT, MESSAGE_COUNT = 32 << 20, 1 << 20
# The peer is busy with a kernel that waits for the owner's next send, with launching others, or with both.
WAYS_OF_BEING_BUSY = (["waiting"], ["launching"], ["waiting", "launching"])


def own_and_free(world, comm, stream, message, vmm, peer_is):
    address, handle = c_void_p(), c_void_p()
    if vmm:
        nccl.MemAlloc(byref(address), 4 * REGISTERED_COUNT)
    buffer = driver.Floats(REGISTERED_COUNT, address=address)
    nccl.CommRegister(comm, buffer.address, buffer.bytes, byref(handle))
    buffer.fill_later(3, stream)
    nccl.Send(buffer.address, buffer.count, FLOAT32, 1, comm, stream)
    driver.synchronize(stream)
    world.barrier.wait()  # the peer is now busy
    time.sleep(0.1)

    enough, started = driver.free_bytes() + 0.9 * buffer.bytes.value, time.monotonic()
    nccl.CommDeregister(comm, handle)
    if vmm:
        nccl.MemFree(buffer.address)
    else:
        driver.call("cuMemFree_v2", buffer.address)
    took, free_on_return = time.monotonic() - started, driver.free_bytes() >= enough
    print(f"the peer is {' and '.join(peer_is)}: {took:.3f} s to deregister and free; {free_on_return=}", flush=True)

    message.fill_later(5, stream)
    nccl.Send(message.address, message.count, FLOAT32, 1, comm, stream)
    world.signal.set()
    driver.synchronize(stream)
    assert free_on_return or not vmm
    # The peer can unmap cudaMalloc's memory only once its kernels have ended.
    deadline = time.monotonic() + 10
    while driver.free_bytes() < enough:
        assert time.monotonic() < deadline, "the memory never came back"
        time.sleep(0.01)


def stay_busy(world, comm, stream, message, large, other_stream, peer_is):
    def receive(buffer):
        buffer.fill_later(0, stream)
        nccl.Recv(buffer.address, buffer.count, FLOAT32, 0, comm, stream)

    receive(large)
    driver.synchronize(stream)
    assert (large.read() == 3).all()
    if "waiting" in peer_is:
        receive(message)
        assert driver.is_busy(stream)
    world.barrier.wait()
    longest = 0
    while "launching" in peer_is and not world.signal.is_set():
        started = time.monotonic()
        for value in range(8):
            large.fill_later(value, other_stream)
        driver.synchronize(other_stream)
        longest = max(longest, time.monotonic() - started)
    if longest:
        print(f"the peer's other kernels were held up for {longest:.3f} s at most", flush=True)
        # An unmapping that waited for the receive would block these launches until the owner gave up and sent.
        assert longest < 0.4
    assert world.signal.wait(WAIT_LIMIT)
    world.signal.clear()
    if "waiting" not in peer_is:
        receive(message)
    driver.synchronize(stream)
    assert_array_equal(message.read(), 5)


def deregistering(vmm):
    """Rank 0 frees a buffer that rank 1 has mapped and read."""

    def deregister(rank, world):
        comm, stream = join(rank, world)
        message, large = driver.Floats(MESSAGE_COUNT), driver.Floats(REGISTERED_COUNT)
        other_stream = driver.new_stream()
        # Whatever is made at first use is made now, and leaves the count of free memory alone later.
        large.fill_later(0, other_stream)
        (nccl.Recv if rank else nccl.Send)(message.address, message.count, FLOAT32, 1 - rank, comm, stream)
        driver.call("cuCtxSynchronize")
        for peer_is in WAYS_OF_BEING_BUSY:
            if rank == 0:
                own_and_free(world, comm, stream, message, vmm, peer_is)
            else:
                stay_busy(world, comm, stream, message, large, other_stream, peer_is)
            world.barrier.wait()
        nccl.CommDestroy(comm)

    return deregister


def deregister_beside_held_stream(rank, world):
    """Rank 1 releases its stream only after another launch, which an unmapping that waited for the stream would block."""
    comm, stream = join(rank, world)
    data, handle = driver.Floats(MESSAGE_COUNT), c_void_p()
    data.fill_later(0, stream)
    nccl.CommRegister(comm, data.address, data.bytes, byref(handle))
    nccl.AllReduce(data.address, data.address, data.count, FLOAT32, SUM, comm, stream)
    driver.synchronize(stream)
    release = driver.hold(stream) if rank else lambda: None
    rescue = threading.Timer(2, release)
    rescue.start()
    world.barrier.wait()
    if rank == 0:
        nccl.CommDeregister(comm, handle)
    world.barrier.wait()
    data.fill_later(1, stream)
    assert rescue.is_alive(), "the launch was blocked until the stream was released"
    rescue.cancel()
    release()
    driver.synchronize(stream)
    nccl.CommDestroy(comm)


CHECKS = {
    "processes": lambda: [launch(size, processes) for size in (2, 4)],
    "one-process": lambda: launch(1, one_process),
    "deregister-device": lambda: launch(2, deregistering(vmm=False)),
    "deregister-held": lambda: launch(2, deregister_beside_held_stream),
    "deregister-vmm": lambda: launch(2, deregistering(vmm=True)),
}
for check in sys.argv[2:] or ("processes", "one-process"):
    CHECKS[check]()
