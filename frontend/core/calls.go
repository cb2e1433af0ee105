package main

// #include "core.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/health"
)

// maxCount keeps the length of any buffer far from overflow.
const maxCount = 1 << 40

// translation turns one C call into a call of the Go API.
type translation struct {
	*communicator
	call     *C.shoal_call
	onDevice bool
	err      error // the first bad argument
}

// issue makes the call, or adds it to a group.
func issue(ctx context.Context, call *C.shoal_call, group *shoal.Group) error {
	c, err := communicators.get(uint64(call.comm))
	if err != nil {
		return err
	}
	t := translation{communicator: c, call: call}
	dstCount, srcCount := t.lengths()
	t.locate(dstCount, srcCount)
	dst, src := t.buffer("destination", call.dst, dstCount), t.buffer("source", call.src, srcCount)
	options := t.appendOptions(make([]shoal.Option, 0, 4))
	if t.err != nil {
		return t.err
	}
	if group != nil {
		options = append(options, shoal.InGroup(group))
	}
	return t.dispatch(ctx, dst, src, options)
}

func (t *translation) refuse(format string, arguments ...any) {
	if t.err == nil {
		t.err = health.Invalidf(format, arguments...)
	}
}

// unused is the length of a buffer that the rank does not use.
const unused = -1

// lengths returns the elements of both buffers.
func (t *translation) lengths() (dst, src int) {
	call := t.call
	if call.count > maxCount {
		t.refuse("a count of %d is more than any memory holds; pass the number of elements", call.count)
	}
	one, all := int(call.count), int(call.count)*t.Size()
	onRoot := func(count int) int {
		if int(call.root) == t.Rank() {
			return count
		}
		return unused
	}
	switch call.collective {
	case C.SHOAL_ALL_REDUCE:
		return one, one
	case C.SHOAL_REDUCE:
		return onRoot(one), one
	case C.SHOAL_BROADCAST:
		return one, onRoot(one)
	case C.SHOAL_ALL_GATHER:
		return all, one
	case C.SHOAL_REDUCE_SCATTER:
		return one, all
	case C.SHOAL_GATHER:
		return onRoot(all), one
	case C.SHOAL_SCATTER:
		return one, onRoot(all)
	case C.SHOAL_ALL_TO_ALL:
		return all, all
	case C.SHOAL_ALL_GATHER_V:
		return t.extent(call.dst_counts, nil), t.perRank(call.dst_counts)[t.Rank()]
	case C.SHOAL_REDUCE_SCATTER_V:
		return t.perRank(call.src_counts)[t.Rank()], t.extent(call.src_counts, nil)
	case C.SHOAL_ALL_TO_ALL_V:
		return t.extent(call.dst_counts, t.perRank(call.dst_offsets)), t.extent(call.src_counts, t.perRank(call.src_offsets))
	case C.SHOAL_SEND:
		return unused, one
	case C.SHOAL_RECV:
		return one, unused
	}
	return unused, unused
}

func (t *translation) perRank(values *C.int64_t) []int {
	if values == nil {
		t.refuse("an array of counts or offsets is null; pass one with an entry for each rank")
		return make([]int, t.Size())
	}
	return unsafe.Slice((*int)(unsafe.Pointer(values)), t.Size())
}

// extent returns where the last part ends. Without offsets, the parts lie end to end.
func (t *translation) extent(counts *C.int64_t, offsets []int) (end int) {
	for rank, count := range t.perRank(counts) {
		start := end
		if offsets != nil && count != 0 {
			start = offsets[rank]
		}
		if uint(count) > maxCount || uint(start) > maxCount {
			t.refuse("the part for rank %d, a count of %d at offset %d, does not fit any memory", rank, count, start)
			return 0
		}
		end = max(end, start+count)
	}
	return end
}

// locate decides which engine the call goes to.
func (t *translation) locate(dstCount, srcCount int) {
	if t.call.place != C.SHOAL_ANYWHERE || t.gpus == nil {
		t.onDevice = t.call.place == C.SHOAL_ON_STREAM || t.call.place == C.SHOAL_ON_DEVICE
		return
	}
	dst, src := driver.Pinned, driver.Pinned // which suits either engine
	if dstCount > 0 {
		dst = memoryAt(t.gpus, t.call.dst)
	}
	if srcCount > 0 && (dstCount <= 0 || t.call.src != t.call.dst) {
		src = memoryAt(t.gpus, t.call.src)
	}
	if t.onDevice = min(dst, src) != driver.Ordinary; !t.onDevice && max(dst, src) == driver.OnDevice &&
		(dstCount <= 0 || t.call.dst != nil) && (srcCount <= 0 || t.call.src != nil) {
		t.refuse("one buffer is on a GPU and the other in ordinary host memory; put both in the same, or pin the second")
	}
}

func (t *translation) buffer(role string, address unsafe.Pointer, count int) shoal.Buffer {
	kind := shoal.Type(t.call._type)
	if t.fnuz && kind >= shoal.Float8E4M3 {
		kind += shoal.Float8E4M3FNUZ - shoal.Float8E4M3
	}
	switch {
	case count == unused || t.err != nil:
	case t.call._type < 0 || t.call._type > C.SHOAL_FLOAT8_E5M2:
		t.refuse("there is no element type %d", t.call._type)
	case count < 0:
		t.refuse("the %s has a count of %d; pass none below zero", role, count)
	case address == nil && count > 0:
		t.refuse("the %s is null; pass the address of its %d elements", role, count)
	case t.onDevice:
		return shoal.Device(uintptr(address), kind, count)
	default:
		return shoal.Slice(unsafe.Slice((*uint8)(address), count*kind.Size())).As(kind)
	}
	return shoal.Buffer{}
}

func (t *translation) appendOptions(options []shoal.Option) []shoal.Option {
	call := t.call
	if t.onDevice && call.place != C.SHOAL_ON_DEVICE {
		options = append(options, shoal.OnStream(uintptr(call.stream)))
	}
	if call.compression != C.SHOAL_COMPRESS_DEFAULT {
		options = append(options, shoal.WithCompression(shoal.Compression(call.compression)))
	}
	if call.factor_kind != C.SHOAL_NO_FACTOR {
		options = append(options, shoal.PreMultiply(t.factor()))
	}
	return options
}

func (t *translation) factor() shoal.Buffer {
	address, onDevice := unsafe.Pointer(&t.call.factor), false
	if t.call.factor_kind == C.SHOAL_FACTOR_ADDRESS {
		address = *(*unsafe.Pointer)(address)
		if t.gpus != nil {
			where := memoryAt(t.gpus, address)
			onDevice = where == driver.OnDevice || where == driver.Pinned && t.onDevice
		}
	}
	placed := *t
	placed.onDevice = onDevice
	factor := placed.buffer("factor", address, 1)
	t.err = placed.err
	return factor
}

func (t *translation) dispatch(ctx context.Context, dst, src shoal.Buffer, options []shoal.Option) error {
	call, op, root := t.call, shoal.Op(t.call.op), int(t.call.root)
	if int(op) != int(call.op) {
		return health.Invalidf("there is no operation %d", call.op)
	}
	switch call.collective {
	case C.SHOAL_ALL_REDUCE:
		return t.AllReduce(ctx, dst, src, op, options...)
	case C.SHOAL_REDUCE:
		return t.Reduce(ctx, dst, src, op, root, options...)
	case C.SHOAL_BROADCAST:
		return t.Broadcast(ctx, dst, src, root, options...)
	case C.SHOAL_ALL_GATHER:
		return t.AllGather(ctx, dst, src, options...)
	case C.SHOAL_REDUCE_SCATTER:
		return t.ReduceScatter(ctx, dst, src, op, options...)
	case C.SHOAL_GATHER:
		return t.Gather(ctx, dst, src, root, options...)
	case C.SHOAL_SCATTER:
		return t.Scatter(ctx, dst, src, root, options...)
	case C.SHOAL_ALL_TO_ALL:
		return t.AllToAll(ctx, dst, src, options...)
	case C.SHOAL_ALL_GATHER_V:
		return t.AllGatherV(ctx, dst, src, t.perRank(call.dst_counts), options...)
	case C.SHOAL_REDUCE_SCATTER_V:
		return t.ReduceScatterV(ctx, dst, src, op, t.perRank(call.src_counts), options...)
	case C.SHOAL_ALL_TO_ALL_V:
		return t.AllToAllV(ctx, dst, src, t.layout(call.dst_counts, call.dst_offsets),
			t.layout(call.src_counts, call.src_offsets), options...)
	case C.SHOAL_SEND:
		return t.Send(ctx, src, root, options...)
	case C.SHOAL_RECV:
		return t.Recv(ctx, dst, root, options...)
	case C.SHOAL_BARRIER:
		return t.Barrier(ctx, options...)
	}
	return health.Invalidf("there is no collective %d", call.collective)
}

func (t *translation) layout(counts, offsets *C.int64_t) shoal.Layout {
	return shoal.Layout{Counts: shoal.Slice(t.perRank(counts)), Offsets: shoal.Slice(t.perRank(offsets))}
}
