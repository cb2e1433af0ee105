package main

// #include "core.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/shoal/shoal/internal/comm"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// maxCount keeps the length of any buffer far from overflow.
const maxCount = 1 << 40

// collectives is indexed by C's numbers.
var collectives = [...]plan.Collective{
	C.SHOAL_ALL_REDUCE: plan.AllReduce, C.SHOAL_REDUCE: plan.Reduce, C.SHOAL_BROADCAST: plan.Broadcast,
	C.SHOAL_ALL_GATHER: plan.AllGather, C.SHOAL_REDUCE_SCATTER: plan.ReduceScatter, C.SHOAL_GATHER: plan.Gather,
	C.SHOAL_SCATTER: plan.Scatter, C.SHOAL_ALL_TO_ALL: plan.AllToAll, C.SHOAL_ALL_GATHER_V: plan.AllGather,
	C.SHOAL_REDUCE_SCATTER_V: plan.ReduceScatter, C.SHOAL_ALL_TO_ALL_V: plan.AllToAll,
	C.SHOAL_SEND: plan.Send, C.SHOAL_RECV: plan.Recv, C.SHOAL_BARRIER: plan.Barrier,
	C.SHOAL_SEND_TAGGED: plan.Send, C.SHOAL_RECV_TAGGED: plan.Recv, C.SHOAL_ALL_TO_ALL_DYNAMIC: plan.AllToAll,
	C.SHOAL_PUT: plan.Send, C.SHOAL_PUT_SIGNAL: plan.Send, C.SHOAL_SIGNAL: plan.Send, C.SHOAL_WAIT_SIGNAL: plan.Recv, // for estimates
}

var algorithms = [256]plan.Algorithm{C.SHOAL_ONE_SHOT: plan.DDAFlat, C.SHOAL_RING: plan.Ring, C.SHOAL_TREE: plan.Tree, C.SHOAL_PAT: plan.PAT}

// types is indexed by C's numbers.
var types = [...]reduce.Type{
	C.SHOAL_INT8: reduce.Int8, C.SHOAL_UINT8: reduce.Uint8, C.SHOAL_INT16: reduce.Int16, C.SHOAL_UINT16: reduce.Uint16,
	C.SHOAL_INT32: reduce.Int32, C.SHOAL_UINT32: reduce.Uint32, C.SHOAL_INT64: reduce.Int64, C.SHOAL_UINT64: reduce.Uint64,
	C.SHOAL_FLOAT16: reduce.Float16, C.SHOAL_BFLOAT16: reduce.BFloat16,
	C.SHOAL_FLOAT32: reduce.Float32, C.SHOAL_FLOAT64: reduce.Float64,
	C.SHOAL_FLOAT8_E4M3: reduce.Float8E4M3, C.SHOAL_FLOAT8_E5M2: reduce.Float8E5M2,
	C.SHOAL_FLOAT8_E4M3_OCP: reduce.Float8E4M3, C.SHOAL_FLOAT8_E5M2_OCP: reduce.Float8E5M2,
	C.SHOAL_FLOAT8_E4M3_FNUZ: reduce.Float8E4M3FNUZ, C.SHOAL_FLOAT8_E5M2_FNUZ: reduce.Float8E5M2FNUZ,
	C.SHOAL_BOOL: reduce.Uint8,
}

// translation turns C calls into requests, until one fails. It checks only what a request cannot express, such
// as a null pointer.
type translation struct {
	*communicator
	call     *C.shoal_call
	onDevice bool
	err      error // the first bad argument
	// memories lasts from one call of a group to the next.
	memories locator
}

// issue makes the call, or adds it to a group. Given a handle instead, it starts a call that is not one-sided.
func (t *translation) issue(ctx context.Context, call *C.shoal_call, group *comm.Group, handle *comm.Handle) error {
	c, err := communicators.get(uint64(call.comm))
	if err != nil {
		return err
	}
	t.communicator, t.call = c, call
	if isOneSided(call) {
		return t.issueOneSided(ctx, group)
	}
	dstCount, srcCount := t.lengths()
	t.locate(dstCount, srcCount)
	var r comm.Request
	r.Dst, r.Src = t.buffer("destination", call.dst, dstCount), t.buffer("source", call.src, srcCount)
	options := t.options(&comm.Options{Group: group, Handle: handle})
	if t.describe(&r); t.err != nil {
		return t.err
	}
	return c.Do(ctx, &r, options)
}

func (t *translation) refuse(format string, arguments ...any) {
	if t.err == nil {
		t.err = fault.Invalidf(format, arguments...)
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
	case C.SHOAL_ALL_TO_ALL_DYNAMIC:
		return int(min(call.dst_room, maxCount)), one
	case C.SHOAL_SEND, C.SHOAL_SEND_TAGGED:
		return unused, one
	case C.SHOAL_RECV, C.SHOAL_RECV_TAGGED:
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
		dst = t.memories.memoryAt(t.gpus, t.call.dst)
	}
	if srcCount > 0 && (dstCount <= 0 || t.call.src != t.call.dst) {
		src = t.memories.memoryAt(t.gpus, t.call.src)
	}
	if t.onDevice = min(dst, src) != driver.Ordinary; !t.onDevice && max(dst, src) == driver.OnDevice &&
		(dstCount <= 0 || t.call.dst != nil) && (srcCount <= 0 || t.call.src != nil) {
		t.refuse("one buffer is on a GPU and the other in ordinary host memory; put both in the same, or pin the second")
	}
}

func (t *translation) elementType() reduce.Type { return t.typeOf(t.call._type) }

func (t *translation) typeOf(number C.int32_t) reduce.Type {
	switch {
	case uint(number) >= uint(len(types)):
		t.refuse("there is no element type %d", number)
		return 0
	case t.fnuz && (number == C.SHOAL_FLOAT8_E4M3 || number == C.SHOAL_FLOAT8_E5M2):
		number += C.SHOAL_FLOAT8_E4M3_FNUZ - C.SHOAL_FLOAT8_E4M3
	}
	return types[number]
}

// operation keeps every bool 0 or 1.
func (t *translation) operation() reduce.Op {
	op := reduce.Op(t.call.op)
	switch {
	case t.call._type != C.SHOAL_BOOL:
	case op == reduce.Avg || t.call.factor_kind != C.SHOAL_NO_FACTOR:
		t.refuse("bools have no average and no pre-multiplied sum; convert them to a float type")
	case op == reduce.Sum:
		return reduce.Max
	case op == reduce.Prod:
		return reduce.Min
	}
	return op
}

func (t *translation) buffer(role string, address unsafe.Pointer, count int) comm.Buffer {
	return t.bufferOf(t.call._type, role, address, count)
}

func (t *translation) bufferOf(number C.int32_t, role string, address unsafe.Pointer, count int) comm.Buffer {
	if count == unused {
		return comm.Buffer{}
	}
	switch kind := t.typeOf(number); {
	case t.err != nil:
	case count < 0:
		t.refuse("the %s has a count of %d; pass none below zero", role, count)
	case address == nil && count > 0:
		t.refuse("the %s is null; pass the address of its %d elements", role, count)
	case t.onDevice:
		return comm.DeviceBuffer(uintptr(address), kind, count)
	default:
		return hostBuffer(address, kind, count)
	}
	return comm.Buffer{}
}

func hostBuffer(address unsafe.Pointer, kind reduce.Type, count int) comm.Buffer {
	return comm.Buffer{Host: address, Count: count, Traits: comm.Traits{Type: kind, Made: true}}
}

// options completes o. It returns nil if the call needs none, which lets a repeated call skip its checks.
func (t *translation) options(o *comm.Options) *comm.Options {
	call := t.call
	o.Stream, o.HasStream = uintptr(call.stream), t.onDevice && call.place != C.SHOAL_ON_DEVICE
	o.Compression = config.CompressionMode(call.compression)
	o.Algorithm, o.Protocol = algorithms[call.algorithm], plan.Protocol(call.protocol)
	o.CTAPolicy = comm.CTAPolicy(call.cta_policy)
	if o.HasFactor = call.factor_kind != C.SHOAL_NO_FACTOR; o.HasFactor {
		o.Factor = t.factor()
	}
	if call.bias != nil || call.norm != nil {
		t.epilogue(&o.Epilogue)
		return o
	}
	if !o.HasStream && !o.HasFactor && o.Compression == C.SHOAL_COMPRESS_DEFAULT && o.Group == nil && o.Handle == nil && call.algorithm|call.protocol == 0 {
		return nil
	}
	return o
}

func (t *translation) factor() comm.Buffer {
	address, onDevice := unsafe.Pointer(&t.call.factor), false
	if t.call.factor_kind == C.SHOAL_FACTOR_ADDRESS {
		address = *(*unsafe.Pointer)(address)
		if t.gpus != nil {
			where := t.memories.memoryAt(t.gpus, address)
			onDevice = where == driver.OnDevice || where == driver.Pinned && t.onDevice
		}
	}
	placed := *t
	placed.onDevice = onDevice
	factor := placed.buffer("factor", address, 1)
	t.err = placed.err
	return factor
}

func (t *translation) collective() plan.Collective {
	if uint(t.call.collective) >= uint(len(collectives)) {
		t.refuse("there is no collective %d", t.call.collective)
		return 0
	}
	return collectives[t.call.collective]
}

// describe gives a request all but its buffers. C may leave anything in the fields that a collective does not use.
func (t *translation) describe(r *comm.Request) {
	call := t.call
	if int(reduce.Op(call.op)) != int(call.op) {
		t.refuse("there is no operation %d", call.op)
	}
	r.Collective = t.collective()
	if r.Collective.Reduces() {
		r.Op = t.operation()
	}
	if r.Collective.Rooted() || r.Collective == plan.Send || r.Collective == plan.Recv {
		r.Root = int(call.root)
	}
	switch call.collective {
	case C.SHOAL_SEND_TAGGED, C.SHOAL_RECV_TAGGED:
		r.Tagged, r.Tag, r.Source = true, int32(call.tag), (*int32)(unsafe.Pointer(call.source))
	case C.SHOAL_ALL_GATHER_V:
		r.Varying, r.Counts = true, t.perRank(call.dst_counts)
	case C.SHOAL_REDUCE_SCATTER_V:
		r.Varying, r.Counts = true, t.perRank(call.src_counts)
	case C.SHOAL_ALL_TO_ALL_V, C.SHOAL_ALL_TO_ALL_DYNAMIC:
		r.Varying, r.Layouts = true, &[2]comm.Layout{
			plan.Input:  {Counts: t.int64s(call.src_counts), Offsets: t.int64s(call.src_offsets)},
			plan.Output: {Counts: t.int64s(call.dst_counts), Offsets: t.int64s(call.dst_offsets)},
		}
	}
}

func (t *translation) int64s(values *C.int64_t) comm.Buffer {
	if t.onDevice && t.call.collective == C.SHOAL_ALL_TO_ALL_DYNAMIC {
		return comm.DeviceBuffer(uintptr(unsafe.Pointer(values)), reduce.Int64, t.Size())
	}
	return hostBuffer(unsafe.Pointer(values), reduce.Int64, t.Size())
}
