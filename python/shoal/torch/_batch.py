"""Turns collectives on tensors into the core's calls. Both backends use it, for both kinds of memory."""

import itertools
import operator
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal import Error, _abi, _core
from shoal.torch._elements import TAG, Reduction, to_move, to_reduce, to_transfer

_NO_LAYOUT = 0, 0, 0, 0
_NO_FACTOR = 0, _abi.NO_FACTOR
_TRANSFERS = frozenset((_abi.SEND, _abi.RECV))
_COLLECTIVE = operator.itemgetter(0)


class Batch:
    """Calls that start together, what they need kept alive, and what is left to do when they end.

    The core takes flat memory. A strided tensor, or a list of tensors, goes through a flat copy.
    """

    __slots__ = ("arrays", "calls", "compression", "copies", "device", "rank", "results", "size", "tags", "tensors")

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.compression = _abi.COMPRESS_DEFAULT
        self.device: torch.device | None = None
        self.calls: list[_core.Call] = []
        self.results: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[array[int]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.tags: list[tuple[int, int, array[int]]] = []

    def deliver(self) -> None:
        """Copies results to where they belong, once the calls have ended or on their stream."""
        for peer, expected, (sent,) in self.tags:
            if sent != expected:
                advice = "receive in the order of sending, since tags are checked but do not reorder"
                raise Error(f"rank {peer} sent tag {sent}, but tag {expected} was expected; {advice}", "mismatch")
        if self.copies:
            with torch.inference_mode():
                for tensor, flat in self.copies:
                    tensor.data.copy_(flat.view(tensor.shape))

    def only_transfers(self) -> bool:
        return _TRANSFERS.issuperset(map(_COLLECTIVE, self.calls))

    def only_receives(self) -> bool:
        return all(call[0] == _abi.RECV for call in self.calls)

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> None:
        address = self._output(tensor, read=True)
        self._reduce(_abi.ALL_REDUCE, tensor, reduction, address, address)

    def reduce(self, tensor: Tensor, root: int, reduction: Reduction) -> None:
        src = self._output(tensor, read=True) if root == self.rank else self._input(tensor)
        self._reduce(_abi.REDUCE, tensor, reduction, src if root == self.rank else 0, src, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        address = self._output(tensor, read=root == self.rank)
        self._move(_abi.BROADCAST, tensor, address, address, root)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> None:
        self._check_whole("output", output, tensor)
        self._move(_abi.ALL_GATHER, tensor, self._output(output), self._input(tensor))

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        counts = self._counts("outputs", outputs, tensor)
        dst, src = self._outputs(outputs), self._input(tensor)
        if len(set(counts)) == 1:
            self._move(_abi.ALL_GATHER, tensor, dst, src)
        else:
            self._move(_abi.ALL_GATHER_V, tensor, dst, src, layout=(self._array(counts, tensor), 0, 0, 0))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> None:
        self._check_whole("input", tensor, output)
        self._reduce(_abi.REDUCE_SCATTER, output, reduction, self._output(output), self._input(tensor))

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> None:
        counts = self._counts("inputs", inputs, output)
        dst, src = self._output(output), self._inputs(inputs)
        if len(set(counts)) == 1:
            self._reduce(_abi.REDUCE_SCATTER, output, reduction, dst, src)
        else:
            layout = 0, 0, self._array(counts, output), 0
            self._reduce(_abi.REDUCE_SCATTER_V, output, reduction, dst, src, layout=layout)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        dst = 0
        if root == self.rank:
            self._check_even("outputs", outputs, tensor)
            dst = self._outputs(outputs)
        self._move(_abi.GATHER, tensor, dst, self._input(tensor), root)

    def gather_single(self, output: Tensor, tensor: Tensor, root: int) -> None:
        dst = 0
        if root == self.rank:
            self._check_whole("output", output, tensor)
            dst = self._output(output)
        self._move(_abi.GATHER, tensor, dst, self._input(tensor), root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        src = 0
        if root == self.rank:
            self._check_even("inputs", inputs, output)
            src = self._inputs(inputs)
        self._move(_abi.SCATTER, output, self._output(output), src, root)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_rows: Sequence[int], in_rows: Sequence[int]
    ) -> None:
        _check_types([output], tensor)
        received, sent = self._split("output", output, out_rows), self._split("input", tensor, in_rows)
        dst, src = self._output(output), self._input(tensor)
        if out_rows or in_rows:
            if dst == src and tensor.numel():  # parts of different lengths cannot trade places
                src = self._inputs([tensor])
            self._exchange(tensor, dst, src, received, sent)
        elif received != sent:
            raise Error(f"the output has {output.numel()} elements and the input {tensor.numel()}; give split sizes")
        else:
            kind, width = to_move(tensor.dtype)
            self.calls.append((_abi.ALL_TO_ALL, kind, 0, 0, dst, src, sent[0] * width, _NO_LAYOUT, _NO_FACTOR))

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._check_length("inputs", inputs)
        model = inputs[self.rank]
        received, sent = self._counts("outputs", outputs, model), self._counts("inputs", inputs, model)
        self._exchange(model, self._outputs(outputs), self._inputs(inputs), received, sent)

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> None:
        src = self._input(tensor)
        if tag and tensor.is_cpu:
            self._transfer_tag(_abi.SEND, peer, array("q", [tag]))
        self._transfer(_abi.SEND, tensor, 0, src, peer)

    def recv(self, tensor: Tensor, peer: int, tag: int = 0) -> None:
        dst = self._output(tensor)
        if tag and tensor.is_cpu:
            self.tags.append((peer, tag, array("q", [0])))
            self._transfer_tag(_abi.RECV, peer, self.tags[-1][2])
        self._transfer(_abi.RECV, tensor, dst, 0, peer)

    def barrier(self, device: torch.device) -> None:
        self._place(device)
        self.calls.append((_abi.BARRIER, 0, 0, 0, 0, 0, 0, _NO_LAYOUT, _NO_FACTOR))

    def _move(
        self, collective: int, part: Tensor, dst: int, src: int, root: int = 0, layout: _core.Layout = _NO_LAYOUT
    ) -> None:
        kind, width = to_move(part.dtype)
        self.calls.append((collective, kind, 0, root, dst, src, part.numel() * width, layout, _NO_FACTOR))

    def _reduce(
        self,
        collective: int,
        part: Tensor,
        reduction: Reduction,
        dst: int,
        src: int,
        root: int = 0,
        layout: _core.Layout = _NO_LAYOUT,
    ) -> None:
        kind, width, op = to_reduce(part.dtype, reduction.op)
        factor = _NO_FACTOR if reduction.factor is None else self._factor(reduction.factor, part)
        self.calls.append((collective, kind, op, root, dst, src, part.numel() * width, layout, factor))

    def _exchange(self, model: Tensor, dst: int, src: int, received: list[int], sent: list[int]) -> None:
        dst_offsets, src_offsets = ([0, *itertools.accumulate(counts[:-1])] for counts in (received, sent))
        a, b, c, d = (self._array(numbers, model) for numbers in (received, dst_offsets, sent, src_offsets))
        self._move(_abi.ALL_TO_ALL_V, model, dst, src, layout=(a, b, c, d))

    def _transfer(self, direction: int, tensor: Tensor, dst: int, src: int, peer: int) -> None:
        kind, width = to_transfer(tensor.dtype)
        self.calls.append((direction, kind, 0, peer, dst, src, tensor.numel() * width, _NO_LAYOUT, _NO_FACTOR))

    def _transfer_tag(self, direction: int, peer: int, tag: "array[int]") -> None:
        self.arrays.append(tag)
        address = tag.buffer_info()[0]
        self.calls.append((direction, TAG, 0, peer, address, address, 1, _NO_LAYOUT, _NO_FACTOR))

    def _factor(self, factor: float | Tensor, model: Tensor) -> _core.Factor:
        if not (model.is_floating_point() or model.is_complex()):
            raise Error(f"PREMUL_SUM does not apply to {model.dtype}; use a float type")
        dtype = model.dtype.to_real()
        if isinstance(factor, Tensor) and not factor.is_cpu:
            return self._input(factor.to(model.device, dtype)), _abi.FACTOR_ADDRESS
        element = torch.tensor([float(factor)], dtype=dtype, device="cpu")
        return int.from_bytes(element.view(torch.uint8).tolist(), "little"), _abi.FACTOR_VALUE

    def _array(self, counts: Sequence[int], model: Tensor) -> int:
        _, width = to_move(model.dtype)
        self.arrays.append(array("q", [count * width for count in counts]))
        return self.arrays[-1].buffer_info()[0]

    def _place(self, device: torch.device) -> None:
        if self.device is None:
            if device.type not in ("cpu", "cuda"):
                raise Error(f"a tensor is on {device}; move it to the CPU or to a GPU")
            self.device = device
        elif device != self.device:
            raise Error(f"one call has tensors on {self.device} and on {device}; put them on one device")

    def _admit(self, tensor: Tensor) -> bool:
        """Checks a tensor, and says whether its memory holds its values, in order."""
        self._place(tensor.device)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Error("sparse, nested and quantized tensors are not supported; pass a dense tensor")
        if not tensor.data_ptr() and tensor.numel():
            raise Error(f"this {type(tensor).__name__} has no memory of its own; pass the plain tensor inside it")
        return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()

    def _hold(self, flat: Tensor) -> int:
        self.tensors.append(flat)
        return int(flat.data_ptr())

    def _input(self, tensor: Tensor) -> int:
        return self._hold(tensor) if self._admit(tensor) else self._inputs([tensor])

    def _output(self, tensor: Tensor, read: bool = False) -> int:
        if not self._admit(tensor):
            return self._outputs([tensor], read)
        self.results.append(tensor)
        return self._hold(tensor)

    def _stage(self, tensors: Sequence[Tensor], fill: bool) -> tuple[int, Sequence[Tensor]]:
        for tensor in tensors:
            self._admit(tensor)
        counts = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device=self.device)
        parts = flat.split_with_sizes(counts)
        if fill:
            for part, tensor in zip(parts, tensors, strict=True):
                part.view(tensor.shape).copy_(tensor.detach())
        return self._hold(flat), parts

    def _inputs(self, tensors: Sequence[Tensor]) -> int:
        return self._stage(tensors, fill=True)[0]

    def _outputs(self, tensors: Sequence[Tensor], read: bool = False) -> int:
        address, parts = self._stage(tensors, fill=read)
        for tensor in tensors:
            if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
                raise Error("an output is expanded, so its elements share memory; clone it first")
        self.copies += zip(tensors, parts, strict=True)
        self.results += tensors
        self.tensors += tensors
        return address

    def _check_length(self, role: str, items: Sequence[object]) -> None:
        if len(items) != self.size:
            raise Error(f"there are {len(items)} {role} for {self.size} ranks; give one for each rank")

    def _counts(self, role: str, tensors: Sequence[Tensor], own: Tensor) -> list[int]:
        self._check_length(role, tensors)
        _check_types(tensors, own)
        counts = [tensor.numel() for tensor in tensors]
        if counts[self.rank] != own.numel():
            raise Error(f"entry {self.rank} of the {role} has {counts[self.rank]} elements; give it {own.numel()}")
        return counts

    def _check_even(self, role: str, tensors: Sequence[Tensor], own: Tensor) -> None:
        if len(set(self._counts(role, tensors, own))) > 1:
            raise Error(f"the {role} differ in length; give each {own.numel()} elements")

    def _check_whole(self, role: str, whole: Tensor, part: Tensor) -> None:
        _check_types([whole], part)
        if whole.numel() != self.size * part.numel():
            raise Error(f"the {role} has {whole.numel()} elements; give it {self.size} ranks x {part.numel()}")

    def _split(self, role: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        total = tensor.shape[0] if tensor.dim() else 1
        if not rows:
            if total % self.size:
                raise Error(f"the {role}'s {total} rows do not divide among {self.size} ranks; give split sizes")
            return [tensor.numel() // self.size] * self.size
        self._check_length(f"{role} split sizes", rows)
        if sum(rows) != total or min(rows) < 0:
            raise Error(f"the {role} split sizes are {list(rows)}; give counts that add up to its {total} rows")
        return [count * tensor.shape[1:].numel() for count in rows]


def _check_types(tensors: Sequence[Tensor], model: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != model.dtype:
            raise Error(f"one call has tensors of {tensor.dtype} and of {model.dtype}; give them one type")
