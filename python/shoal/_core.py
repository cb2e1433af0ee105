"""The functions of frontend/core/core.h, through frontend/python/bridge.c. Timeouts are in nanoseconds."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NoReturn

from shoal import Error, library_dir

ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, GATHER, SCATTER, ALL_TO_ALL = range(8)
ALL_GATHER_V, REDUCE_SCATTER_V, ALL_TO_ALL_V, SEND, RECV, BARRIER = range(8, 14)
INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 = range(12)
SUM, PROD, MAX, MIN, AVG, AND, OR, XOR = range(8)
ON_HOST, ON_STREAM = range(2)
NO_FACTOR, FACTOR_VALUE, FACTOR_ADDRESS = range(3)
COMPRESS_DEFAULT, COMPRESS_OFF, COMPRESS_FP8, COMPRESS_INT8 = range(4)
NO_DEVICE = -1

_KINDS = ("", "invalid", "closed", "mismatch", "rank_lost", "timeout", "aborted", "device", "system", "forked")
_ID_BYTES = 128
_SIGNAL_CHECK_INTERVAL = 50_000_000
_MOMENT = 1_000_000

_CALL = struct.Struct("Q6i9Qi4x")
_WAIT = struct.Struct("QqQQq")
_MEMBERSHIP = struct.Struct(f"{_ID_BYTES}s3iQ")

# Each also takes a shoal_error.
_PARAMETERS: dict[str, list[Any]] = {
    "new_id": [c_void_p],
    "join": [c_char_p, c_char_p, c_void_p],
    "health": [c_uint64],
    "abort": [c_uint64],
    "close": [c_uint64],
    "run": [c_char_p, c_size_t, c_char_p],
    "start": [c_char_p, c_size_t, c_int64, c_void_p],
    "test": [c_uint64, c_void_p],
    "finish": [c_uint64, c_char_p],
    "wait_for_stream": [c_uint64, c_void_p, c_char_p],
}

# The addresses of shoal_call's dst_counts, dst_offsets, src_counts and src_offsets.
Layout = tuple[int, int, int, int]
# The factor, and its kind.
Factor = tuple[int, int]
# collective, type, op, root, dst, src, count, and the two above.
Call = tuple[int, int, int, int, int, int, int, Layout, Factor]

_Message = ctypes.c_char * 2048


@functools.cache
def _bridge() -> ctypes.PyDLL:
    bridge = ctypes.PyDLL(str(library_dir() / "libshoal-python.so"))
    for name, parameters in _PARAMETERS.items():
        getattr(bridge, "shoal_python_" + name).argtypes = [*parameters, c_void_p]
    return bridge


def _call(name: str, *arguments: object) -> None:
    message = _Message()
    if status := getattr(_bridge(), name)(*arguments, message):
        raise Error(message.value.decode(errors="replace"), _KINDS[status])


@functools.lru_cache(maxsize=64)
def _packed_wait(timeout: int, interruptible: bool) -> bytes:
    idle = ctypes.cast(_bridge().shoal_python_interrupted, c_void_p).value if interruptible else 0
    return _WAIT.pack(0, timeout, idle, 0, _SIGNAL_CHECK_INTERVAL)


def _wait(timeout: int) -> bytes:
    """Only the main thread runs signal handlers, so no other needs the GIL while it waits."""
    return _packed_wait(timeout, threading.get_ident() == threading.main_thread().ident)


def new_id() -> bytes:
    identity = ctypes.create_string_buffer(_ID_BYTES)
    _call("shoal_python_new_id", identity)
    return identity.raw


class Communicator:
    def __init__(self, identity: bytes, rank: int, size: int, device: int, defaults: Sequence[str], timeout: int):
        settings = (c_char_p * (len(defaults) + 1))(*(setting.encode() for setting in defaults))
        membership, handle = _MEMBERSHIP.pack(identity, rank, size, device, ctypes.addressof(settings)), c_uint64()
        _call("shoal_python_join", membership, _wait(timeout), byref(handle))
        self._handle, self._rank = handle.value, rank
        self.has_reported_failure = False

    def _call(self, name: str, *arguments: object) -> None:
        try:
            _call(name, *arguments)
        except Error as error:
            self.has_reported_failure |= error.kind != "invalid"
            raise

    def _pack(self, calls: Sequence[Call], compression: int, stream: int | None) -> bytes:
        place, packed = ON_HOST if stream is None else ON_STREAM, []
        for collective, kind, op, root, dst, src, count, layout, factor in calls:
            head = self._handle, collective, kind, op, root, place, compression
            packed.append(_CALL.pack(*head, dst, src, count, stream or 0, *layout, *factor))
        return b"".join(packed)

    def run(self, calls: Sequence[Call], compression: int, timeout: int, stream: int | None = None) -> None:
        """Completes calls on host memory, or queues them on a stream."""
        self._call("shoal_python_run", self._pack(calls, compression, stream), len(calls), _wait(timeout))

    def start(self, calls: Sequence[Call], compression: int, timeout: int) -> int:
        """Starts calls on host memory. The result must be given to finish, once."""
        work = c_uint64()
        _call("shoal_python_start", self._pack(calls, compression, None), len(calls), timeout, byref(work))
        return work.value

    def wait_for_stream(self, stream: int, timeout: int) -> None:
        self._call("shoal_python_wait_for_stream", self._handle, stream, _wait(timeout))

    def check(self) -> None:
        """Raises the failure that has stuck to the communicator."""
        self._call("shoal_python_health", self._handle)

    def time_out(self) -> NoReturn:
        """Fails the communicator as a deadline does, and raises the diagnosis, while another thread is waiting.

        That thread's wait cannot be given a deadline. So this one makes a call that has one, and that never ends
        and reaches no peer: a receive from its own rank, of something that nothing sends.
        """
        endless = RECV, UINT64, 0, self._rank, 0, 0, 0, (0, 0, 0, 0), (0, NO_FACTOR)
        while True:  # a deadline that passes before the call has started fails nothing
            try:
                self.run([endless], COMPRESS_DEFAULT, _MOMENT)
            except Error as error:
                if error.kind != "timeout":
                    raise
            self.check()

    def abort(self) -> None:
        self.has_reported_failure = True
        _call("shoal_python_abort", self._handle)

    def close(self) -> None:
        _call("shoal_python_close", self._handle)


def is_done(work: int) -> bool:
    done = c_int()
    _call("shoal_python_test", work, byref(done))
    return bool(done.value)


def finish(work: int, timeout: int) -> None:
    _call("shoal_python_finish", work, _wait(timeout))
