"""The functions of frontend/core/core.h, through frontend/python/bridge.c. Timeouts are in nanoseconds."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import NoReturn

from shoal import Error, _abi, library_dir

NO_DEVICE = -1

_SIGNAL_CHECK_INTERVAL = 50_000_000
_MOMENT = 1_000_000

# The addresses of shoal_call's dst_counts, dst_offsets, src_counts and src_offsets.
Layout = tuple[int, int, int, int]
# The factor, and its kind.
Factor = tuple[int, int]
# collective, type, op, root, dst, src, count, and the two above.
Call = tuple[int, int, int, int, int, int, int, Layout, Factor]

_Message = ctypes.c_char * _abi.ERROR_BYTES


@functools.cache
def _bridge() -> ctypes.PyDLL:
    path = library_dir() / "libshoal-python.so"
    bridge = ctypes.PyDLL(str(path))
    version = getattr(bridge, "shoal_python_core_version", None)
    if version is None or version() != _abi.CORE_VERSION:
        raise Error(f"{path} is from another version of Shoal; install it again, or run make in its checkout", "system")
    for name, parameters in _abi.PARAMETERS.items():
        getattr(bridge, "shoal_python_" + name).argtypes = parameters
    return bridge


def _call(name: str, *arguments: object) -> None:
    message = _Message()
    if status := getattr(_bridge(), name)(*arguments, message):
        raise Error(message.value.decode(errors="replace"), _abi.STATUS_NAMES[status])


@functools.lru_cache(maxsize=64)
def _packed_wait(timeout: int, interruptible: bool) -> bytes:
    idle = ctypes.cast(_bridge().shoal_python_interrupted, c_void_p).value if interruptible else 0
    return _abi.pack_wait(scope=0, timeout_ns=timeout, idle=idle or 0, idle_argument=0, idle_ns=_SIGNAL_CHECK_INTERVAL)


def _wait(timeout: int) -> bytes:
    """Only the main thread runs signal handlers, so no other needs the GIL while it waits."""
    return _packed_wait(timeout, threading.get_ident() == threading.main_thread().ident)


def new_id() -> bytes:
    identity = ctypes.create_string_buffer(_abi.ID_BYTES)
    _call("shoal_python_new_id", identity)
    return identity.raw


class Communicator:
    def __init__(self, identity: bytes, rank: int, size: int, device: int, defaults: Sequence[str], timeout: int):
        settings = (c_char_p * (len(defaults) + 1))(*(setting.encode() for setting in defaults))
        membership = _abi.pack_membership(
            id=identity,
            rank=rank,
            size=size,
            device=device,
            defaults=ctypes.addressof(settings),
            more_ids=0,
            more_id_count=0,
        )
        handle = c_uint64()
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
        place, packed = _abi.ON_HOST if stream is None else _abi.ON_STREAM, []
        for collective, kind, op, root, dst, src, count, layout, factor in calls:
            call = _abi.pack_call(
                comm=self._handle,
                collective=collective,
                type=kind,
                op=op,
                root=root,
                place=place,
                compression=compression,
                dst=dst,
                src=src,
                count=count,
                stream=stream or 0,
                dst_counts=layout[0],
                dst_offsets=layout[1],
                src_counts=layout[2],
                src_offsets=layout[3],
                factor=factor[0],
                factor_kind=factor[1],
                tag=0,
                source=0,
            )
            packed.append(call)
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
        endless = _abi.RECV, _abi.UINT64, 0, self._rank, 0, 0, 0, (0, 0, 0, 0), (0, _abi.NO_FACTOR)
        while True:  # a deadline that passes before the call has started fails nothing
            try:
                self.run([endless], _abi.COMPRESS_DEFAULT, _MOMENT)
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
