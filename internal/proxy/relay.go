package proxy

import (
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// relay is the proxy's end of one path. The counts wrap.
type relay struct {
	peer, channel        int
	link                 net.Link
	device               net.DeviceLink // nil while the slots are in host memory
	toKernel, fromKernel *kernels.Fifo
	inSlots, outSlots    uintptr
	slotBytes            int
	delivered, forwarded uint32
	message              transport.Message
}

func (r *relay) slot(slots uintptr, sequence uint32) uintptr {
	return slots + uintptr(int(sequence%plan.Depth)*r.slotBytes)
}

// forward sends what the kernel has published, and reports whether some of it is left.
func (r *relay) forward() (backlog bool) {
	for {
		signature, bytes, ok := r.fromKernel.Poll(r.forwarded)
		if !ok {
			break
		}
		r.message = transport.Message{Signature: signature, Bytes: bytes, Protocol: plan.Simple}
		if backlog = r.link.Reserve(&r.message) == nil; backlog {
			break
		}
		if slot := r.slot(r.outSlots, r.forwarded); r.device != nil {
			r.device.SendDevice(&r.message, slot)
		} else {
			r.link.Send(&r.message, memory.Pointer(slot))
		}
		r.forwarded++
	}
	released := r.forwarded
	if uint32(r.toKernel.Released.Load()) == released {
		return backlog
	}
	if r.device != nil {
		released = uint32(call.FirstCount + r.device.Sent())
	}
	r.toKernel.Released.Store(uint64(released))
	return backlog || released != r.forwarded
}

// deliver hands the kernel the message that it waits for, and any that have come behind that one.
func (r *relay) deliver() {
	if int32(uint32(r.fromKernel.Wanted.Load())-r.delivered) <= 0 {
		return
	}
	for r.delivered-uint32(r.fromKernel.Released.Load()) < plan.Depth {
		slot := r.slot(r.inSlots, r.delivered)
		var signature uint64
		var data []byte
		var ok bool
		if r.device != nil {
			signature, _, ok = r.device.PeekDevice(slot)
		} else if signature, data, ok = r.link.Peek(); ok {
			copy(unsafe.Slice((*byte)(memory.Pointer(slot)), r.slotBytes), data)
		}
		if !ok {
			return
		}
		r.toKernel.Post(r.delivered, signature)
		r.link.Release()
		r.delivered++
	}
}
