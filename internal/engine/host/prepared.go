package host

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// Request stands for all that decides a call's checks and its route, so for its arguments without their addresses.
// The zero Request matches no other call.
type Request struct {
	Kind                     uint64
	Root, DstCount, SrcCount int
}

const preparedBits = 5

func (r Request) index() uint64 {
	return (r.Kind + uint64(r.DstCount)<<8 + uint64(r.SrcCount)<<20 + uint64(r.Root)<<14) * call.NumberStride >> (64 - preparedBits)
}

// prepared is a short call with everything worked out but its addresses. Checking and routing take longer than
// a small message's journey, and programs repeat their calls.
type prepared struct {
	request Request
	shape   call.Packed
	hash    uint64
	bytes   int
	slots   *shm.Slots
	// The peers that the call sends to, those that it receives from, and both together.
	to, from, partners []shortPeer
	// The distances between the buffers' parts: zero in a buffer that has only one.
	srcStride, dstStride int
	dstBytes, srcBytes   uintptr
	// inPlace is how far the source lies after the destination in the one overlap that is allowed.
	inPlace uintptr
	kernel  *reduce.Kernel // nil unless this rank reduces
	divisor int
	// keepsOwn says that this rank's part is copied from its source to its destination.
	keepsOwn, oneWay bool
	// mutual says that the messages travel in spare slots.
	mutual bool
	route  *call.Route
	// multicast has steps if the call takes that form.
	multicast multicastCall
}

func (e *Engine) prepare(p *prepared, c *call.Call, r Request) {
	p.request, p.shape, p.bytes, p.route = r, c.Pack(), c.PartBytes(), c.Route
	p.hash, p.oneWay = p.shape.Hash(), c.Collective.Rooted()
	p.slots = e.short.peers[0].link.SlotsFor(&transport.Message{Bytes: p.bytes, Protocol: plan.Simple, OneWay: p.oneWay})
	if p.to, p.from = e.partners(c); p.from != nil {
		p.partners = p.from
	} else {
		p.partners = p.to
	}
	p.dstBytes, p.srcBytes = uintptr(c.Dst.Bytes), uintptr(c.Src.Bytes)
	p.dstStride, p.srcStride = strideOf(&c.Dst, p.bytes), strideOf(&c.Src, p.bytes)
	p.inPlace = uintptr(e.Rank * (p.dstStride - p.srcStride))
	p.kernel, p.divisor = nil, c.Divisor(e.Size)
	if c.Collective.Reduces() && p.from != nil && p.bytes > 0 {
		p.kernel = reduce.KernelFor(c.Type, c.Op)
	}
	p.keepsOwn = !c.Collective.Reduces() && c.Src.Bytes > 0 && c.Dst.Bytes > 0
	p.mutual = !p.oneWay && !p.slots.Inline()
	if p.multicast.steps = 0; e.canMulticast(c) {
		p.multicast, p.partners = e.describeMulticast(c), e.short.peers // any peer may be waiting for a slot
	}
}

func strideOf(buffer *call.Region, partBytes int) int {
	if buffer.Bytes > partBytes {
		return partBytes
	}
	return 0
}

// partners returns the peers that a call sends to, and those that it receives from.
func (e *Engine) partners(c *call.Call) (to, from []shortPeer) {
	peers := e.short.peers
	if !c.Collective.Rooted() {
		return peers, e.short.sameCPUFirst
	}
	sends := c.Collective == plan.Broadcast || c.Collective == plan.Scatter
	if after := int(c.Root) - e.Rank; after != 0 {
		if after < 0 {
			after += e.Size
		}
		peers, sends = peers[after-1:after], !sends
	}
	if sends {
		return peers, nil
	}
	return nil, peers
}

// allows reports whether the buffers are apart or in place.
func (p *prepared) allows(dst, src unsafe.Pointer) bool {
	distance := uintptr(src) - uintptr(dst)
	return distance >= p.dstBytes && -distance >= p.srcBytes || distance == p.inPlace
}

// call returns the call that was prepared, on other buffers.
func (p *prepared) call(dst, src unsafe.Pointer) call.Call {
	return call.Call{
		Shape: p.shape.Unpack(), Route: p.route,
		Dst: call.Region{Host: dst, Bytes: int(p.dstBytes)}, Src: call.Region{Host: src, Bytes: int(p.srcBytes)},
	}
}
