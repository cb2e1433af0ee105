"""As much of the CUDA driver as the ctypes clients need."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import numpy as np

_driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(_driver, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def _create(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def current_context():
    return _create("cuCtxGetCurrent").value


def start():
    call("cuInit", 0)
    call("cuCtxSetCurrent", _create("cuDevicePrimaryCtxRetain", 0))


def new_stream():
    non_blocking = 1
    return _create("cuStreamCreate", non_blocking)


def synchronize(stream):
    call("cuStreamSynchronize", stream)


def is_busy(stream):
    not_ready = 600
    return _driver.cuStreamQuery(stream) == not_ready


def free_bytes():
    """Counts for the whole device, whichever process holds the rest."""
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


def capture(stream, work):
    """Returns a function that replays what work() puts on the stream."""
    strictest_mode = 0
    call("cuStreamBeginCapture_v2", stream, strictest_mode)
    work()
    graph = c_void_p()
    call("cuStreamEndCapture", stream, byref(graph))
    executable = _create("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
    return lambda: call("cuGraphLaunch", executable, stream)


class Floats:
    """An array in device, pinned or managed memory, or at a given address."""

    def __init__(self, count, kind="device", address=None):
        self.count, self.bytes = count, c_size_t(4 * count)
        if address:
            self.address = address
        elif kind == "managed":
            attach_globally = 1
            self.address = _create("cuMemAllocManaged", self.bytes, attach_globally)
        else:
            self.address = _create({"device": "cuMemAlloc_v2", "pinned": "cuMemAllocHost_v2"}[kind], self.bytes)

    def write(self, values):
        values = np.ascontiguousarray(np.broadcast_to(values, self.count), dtype=np.float32)
        call("cuMemcpy", self.address, c_void_p(values.ctypes.data), self.bytes)
        synchronize(None)
        return self

    def read(self):
        values = np.empty(self.count, np.float32)
        call("cuMemcpy", c_void_p(values.ctypes.data), self.address, self.bytes)
        synchronize(None)
        return values

    def fill_later(self, value, stream):
        bits = ctypes.c_uint(int(np.float32(value).view(np.uint32)))
        call("cuMemsetD32Async", self.address, bits, c_size_t(self.count), stream)


def hold(stream):
    """Stops the stream until the returned function is called."""
    word, at_least = _create("cuMemAllocHost_v2", c_size_t(4)), 0
    gate = ctypes.c_uint.from_address(word.value)
    gate.value = 0
    call("cuStreamWaitValue32_v2", stream, word, 1, at_least)
    return lambda: setattr(gate, "value", 1)
