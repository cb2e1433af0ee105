"""The process group. PyTorch 2.11 lets Python replace a whole group, but not one device's backend in it."""

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import Error
from shoal.torch._batch import Batch
from shoal.torch._coalescing import Coalesced, HeldWork, after_the_block
from shoal.torch._communicators import CPU, Communicators
from shoal.torch._elements import REDUCTIONS, Reduction
from shoal.torch._options import Options
from shoal.torch._work import Work, nanoseconds

NAME = "shoal"

Tensors = Sequence[Tensor]
_Method = TypeVar("_Method", bound=Callable[..., Any])

_REDUCTIONS = {int(getattr(dist.ReduceOp, name)): reduction for name, reduction in REDUCTIONS.items()}
_PREMUL_SUM = int(dist.ReduceOp.RedOpType.PREMUL_SUM)


def _call(**aliases: str) -> Callable[[_Method], _Method]:
    """Marks a method that makes a call. `aliases` are the names that PyTorch's overloads give to its parameters."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(group: "Group", *arguments: Any, **named: Any) -> Any:
            if named:
                named = {aliases.get(name, name): value for name, value in named.items()}
            try:
                return method(group, *arguments, **named)
            except BaseException:
                group._drop_held_calls()  # they may include half of this call
                raise

        return cast(_Method, call)

    return decorate


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """`opts` is one of PyTorch's option objects or, as PyTorch's own groups allow, just an operation, root or timeout."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, options: object) -> None:
        super().__init__(rank, size)
        if not isinstance(options, Options | None):
            raise Error(f"pg_options is a {type(options).__name__}; pass a shoal.torch.Options, or nothing")
        self.comms = Communicators(
            store, rank, size, nanoseconds(timeout or dist.default_pg_timeout), options or Options()
        )
        self._name = self._description = ""
        self._is_split = False
        self._coalesced: Coalesced | None = None
        self._splits: collections.Counter[tuple[int, ...]] = collections.Counter()

    @_call(tensor="tensors", op="opts")
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, timeout: timedelta | None = None) -> Work:
        batch = self._batch()
        batch.all_reduce(_only(tensors), _reduction(opts))
        return self._launch(batch, opts, timeout)

    @_call()
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        batch, reduction = self._batch(), _reduction(opts)
        for tensor in tensors:
            batch.all_reduce(tensor, reduction)
        return self._launch(batch, opts)

    @_call(tensor="tensors", root="opts")
    def reduce(
        self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None, timeout: timedelta | None = None
    ) -> Work:
        batch = self._batch()
        batch.reduce(_only(tensors), _root(opts), _reduction(getattr(opts, "reduceOp", op)))
        return self._launch(batch, opts, timeout)

    @_call(tensor="tensors", root="opts")
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, timeout: timedelta | None = None) -> Work:
        batch = self._batch()
        batch.broadcast(_only(tensors), _root(opts))
        return self._launch(batch, opts, timeout)

    @_call(input_tensor="input_tensors", timeout="opts")
    def allgather(self, output_tensors: Any, input_tensors: Tensors | Tensor, opts: Any = None) -> Work:
        batch = self._batch()
        batch.all_gather(_only_list(output_tensors), _only(input_tensors))
        return self._launch(batch, opts)

    @_call()
    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        if any(len(of_rank) != len(input_list) for of_rank in output_lists):
            raise Error(f"there are {len(input_list)} inputs; give each rank's list as many outputs")
        batch = self._batch()
        for i, tensor in enumerate(input_list):
            batch.all_gather([of_rank[i] for of_rank in output_lists], tensor)
        return self._launch(batch, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_call()
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        batch = self._batch()
        for output, tensor in zip(outputs, inputs, strict=True):
            batch.all_gather_single(output, tensor)
        return self._launch(batch, opts)

    @_call(output="output_tensors", input="input_tensors", op="opts")
    def reduce_scatter(
        self, output_tensors: Tensors | Tensor, input_tensors: Any, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        batch = self._batch()
        batch.reduce_scatter(_only(output_tensors), _only_list(input_tensors), _reduction(opts))
        return self._launch(batch, opts, timeout)

    def reduce_scatter_single(self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    @_call()
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        batch, reduction = self._batch(), _reduction(opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            batch.reduce_scatter_single(output, tensor, reduction)
        return self._launch(batch, opts)

    @_call(input_tensor="input_tensors", root="opts")
    def gather(
        self, output_tensors: Any, input_tensors: Tensors | Tensor, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        batch = self._batch()
        batch.gather(_only_list(output_tensors), _only(input_tensors), _root(opts))
        return self._launch(batch, opts, timeout)

    @_call()
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        batch = self._batch()
        batch.gather_single(output, input, _root(opts))
        return self._launch(batch, opts)

    @_call(output_tensor="output_tensors", root="opts")
    def scatter(
        self, output_tensors: Tensors | Tensor, input_tensors: Any, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        batch = self._batch()
        batch.scatter(_only(output_tensors), _only_list(input_tensors), _root(opts))
        return self._launch(batch, opts, timeout)

    @_call()
    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        batch = self._batch()
        batch.all_to_all(output_tensors, input_tensors)
        return self._launch(batch, opts)

    @_call(output_split_sizes="output_rows", input_split_sizes="input_rows", timeout="opts")
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        batch = self._batch()
        batch.all_to_all_single(output, input, output_rows, input_rows)
        return self._launch(batch, opts)

    # PyTorch's earlier names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    @_call(dstRank="peer")
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer(Batch.send, _only(tensors), peer, tag)

    @_call(srcRank="peer")
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        if work := self._transfer(Batch.recv, _only(tensors), peer, tag):
            work.source = peer
        return work

    @_call()
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise Error("a receive from any rank is not supported; name the source")

    @_call(timeout="opts")
    def barrier(self, opts: Any = None) -> Work:
        return self.comms.barrier(getattr(opts, "asyncOp", True), _timeout(opts))

    def _get_sequence_number_for_group(self) -> int:
        return self.comms.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def start_coalescing(self, device: torch.device) -> None:
        if self._coalesced and self._coalesced.batch.calls:
            self._stop_coalescing()
            raise Error("the last coalescing has not ended, so its calls were not made; end each before the next")
        self._coalesced = Coalesced(self.comms.batch(), after_the_block(sys._getframe(1), self._stop_coalescing))

    def end_coalescing(self, device: torch.device) -> Work:
        coalesced, self._coalesced = self._coalesced, None
        if not coalesced:
            raise Error("coalescing has not begun, or a call failed and those before it were not made; begin again")
        coalesced.closed = True
        coalesced.started = self.comms.launch(coalesced.batch, asynchronous=True)
        return coalesced.started

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def _drop_held_calls(self) -> None:
        if self._coalesced:
            self._coalesced.closed, self._coalesced = True, None

    def _stop_coalescing(self) -> None:
        self._drop_held_calls()
        dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)

    def _batch(self) -> Batch:
        return self._coalesced.batch if self._coalesced else self.comms.batch()

    def _launch(self, batch: Batch, opts: Any, timeout: timedelta | None = None) -> Work:
        if self._coalesced:
            return HeldWork(self._coalesced)
        return self.comms.launch(batch, getattr(opts, "asyncOp", True), _timeout(timeout or opts))

    def _transfer(
        self, add: Callable[[Batch, Tensor, int, int], None], tensor: Tensor, peer: int, tag: int
    ) -> Work | None:
        batch = self._batch()
        if self._coalesced or tensor.is_cpu or not (caller := _calling_batch()):
            add(batch, tensor, peer, tag)
            if self._coalesced:
                return HeldWork(self._coalesced)
            return self.comms.launch(batch, asynchronous=True, peer=peer)
        if caller["reqs"]:
            return None  # it started with the batch's first
        for transfer in caller["p2p_op_list"]:
            add = Batch.send if transfer.op is dist.isend else Batch.recv
            add(batch, transfer.tensor, transfer.group_peer, transfer.tag)
        return self.comms.launch(batch, asynchronous=True)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        comms, members = self.comms, tuple(ranks)
        if comms.rank not in members:
            return None
        self._splits[members] += 1
        name = group_name or f"{self._name}:split:{list(members)}"
        store = dist.PrefixStore(f"{name}/{self._splits[members]}/", comms.store)
        timeout = timeout or timedelta(microseconds=comms.timeout // 1000)
        group = Group(store, members.index(comms.rank), len(members), timeout, opts or comms.options)
        group._name, group._description = name, group_desc or f"{self._description}:split"
        group._is_split = True
        if self.bound_device_id:
            group.comms.connect(self.bound_device_id)
        return group

    def shutdown(self) -> None:
        self.comms.close()

    def abort(self) -> None:
        self.comms.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self.comms.timeout = nanoseconds(timeout or dist.default_pg_timeout)

    def get_group_store(self) -> dist.Store:
        return self.comms.store

    @property
    def _device_types(self) -> list[torch.device]:
        # PyTorch 2.16 would attach its flight recorder to a new group that has devices, and fail for want of C++.
        if not self._is_split and self not in dist.distributed_c10d._world.pg_map:
            return []
        return [CPU, torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "_Backend":
        return _Backend(self, device)

    get_backend = _get_backend

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class _Backend:
    """Answers what PyTorch asks of one device's backend."""

    supports_splitting = True
    supports_shrinking = supports_time_estimate = False

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self.options = group, group.comms.options
        # The host's transfers progress together anyway.
        self.supports_coalescing = device.type != "cpu"

    def name(self) -> str:
        return NAME

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.bound_device_id = device
        self._group.comms.connect(device)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def _set_sequence_number_for_group(self) -> None:
        """The core numbers the calls."""


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise Error(f"a rank gave {len(tensors)} tensors; give one")
    return tensors[0]


def _only_list(lists: Any) -> Tensors:
    if not lists or isinstance(lists[0], Tensor):
        return list(lists)
    if len(lists) != 1:
        raise Error(f"a rank gave {len(lists)} lists of tensors; give one")
    return list(lists[0])


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _timeout(opts: Any) -> int:
    return nanoseconds(opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None))


def _reduction(opts: Any) -> Reduction:
    op = getattr(opts, "reduceOp", opts)
    if op is None:
        return REDUCTIONS["SUM"]
    number = int(getattr(op, "op", op))
    if number == _PREMUL_SUM:
        return REDUCTIONS["SUM"]._replace(factor=op.__getstate__()[1])
    if number not in _REDUCTIONS:
        raise Error(f"{op} is no reduction; use one of {', '.join(REDUCTIONS)}")
    return _REDUCTIONS[number]


def _calling_batch() -> dict[str, Any] | None:
    """Returns the variables of the batch_isend_irecv that is making this call, if one is.

    PyTorch 2.11 hands a Python group the transfers of a batch singly, and on a GPU they would then deadlock.
    """
    frame: FrameType | None = sys._getframe()
    for _ in range(5):  # past _transfer, send or recv, its _call, and isend or irecv
        frame = frame and frame.f_back
    return frame.f_locals if frame and frame.f_code is dist.batch_isend_irecv.__code__ else None
