package gpu

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

const (
	// proxySpinTime is how long the proxy polls after its last work.
	proxySpinTime = time.Millisecond
	// proxyNap bounds its sleep, because nothing tells the host that a graph is being replayed.
	proxyNap      = 2 * time.Millisecond
	rehearsalTime = 30 * time.Second
)

// proxy plays the far end of each link with a peer whose memory kernels cannot reach. It forwards
// messages between mailboxes in pinned memory and the network, knowing nothing of calls or plans. So a
// call is still one kernel, ordered on its stream and fit for a graph.
type proxy struct {
	engine  *Engine
	network *net.Transport
	pinned  *allocation
	// mirror is device memory with the layout of pinned. It holds the slots if the network can reach it.
	mirror *allocation
	relays []*relay

	roused  atomic.Bool
	stopBy  atomic.Pointer[time.Time]
	running sync.WaitGroup
}

// relay is the proxy's end of one link. The counts wrap.
type relay struct {
	peer                 int
	link                 net.Link
	device               net.DeviceLink // nil while the slots are in host memory
	toKernel, fromKernel *kernels.Mailbox
	inSlots, outSlots    uintptr
	slotBytes            int
	delivered, forwarded uint32
	message              transport.Message
}

func newProxy(e *Engine, frames *net.Transport) (p *proxy, err error) {
	p = &proxy{engine: e, network: frames}
	bytes := e.geometry.proxiedBytes()
	if p.pinned, err = process.allocate(e.device.Device, bytes, true); err != nil {
		return p, err
	}
	clear(p.pinned.pinned)
	if frames.DeviceMemory() {
		if p.mirror, err = process.allocate(e.device.Device, bytes, false); err == nil {
			err = p.rehearse()
		}
	}
	return p, err
}

// bindThread gives the goroutine a thread with the device's context, in which the network copies device memory.
func (p *proxy) bindThread() (unbind func()) {
	runtime.LockOSThread()
	_, _, _ = p.engine.device.Allocation(p.mirror.address)
	return runtime.UnlockOSThread
}

// rehearse sends frames from the mirror to the mirror. What the network sets up at its first use of the driver
// waits for every running kernel, and later one of those would be waiting for the proxy.
func (p *proxy) rehearse() error {
	defer p.bindThread()()
	link, most := p.network.Frames(p.engine.rank, 0).(net.DeviceLink), p.engine.geometry.slotBytes
	deadline := time.Now().Add(rehearsalTime)
	for bytes := most; bytes > 0; bytes /= 8 {
		message := transport.Message{Bytes: bytes, Protocol: plan.Simple}
		for sent, received := false, false; !received; runtime.Gosched() {
			if !sent && link.Reserve(&message) != nil {
				link.SendDevice(&message, p.mirror.address)
				sent = true
			}
			if _, _, received = link.PeekDevice(p.mirror.address + uintptr(most)); !received && time.Now().After(deadline) {
				return errors.New("UCX does not move device memory here; unset SHOAL_UCX_DEVICE_MEMORY")
			}
		}
		link.Release()
	}
	return nil
}

// connect gives a kernel's link the next two mailboxes.
func (p *proxy) connect(link *kernels.Link, peer, channel int) {
	g := &p.engine.geometry
	size := g.mailboxBytes(collectiveLinks)
	in, out := 2*len(p.relays)*size, (2*len(p.relays)+1)*size
	link.In, link.Out, link.Proxied = p.pinned.address+driver.Ptr(in), p.pinned.address+driver.Ptr(out), 1

	first := uint32(call.FirstCount)
	r := &relay{
		peer: peer, link: p.network.Frames(peer, channel), delivered: first, forwarded: first,
		toKernel: memory.At[kernels.Mailbox](p.pinned.pinned, in), fromKernel: memory.At[kernels.Mailbox](p.pinned.pinned, out),
	}
	r.toKernel.Released.Store(uint64(first))
	r.fromKernel.Released.Store(uint64(first))
	r.fromKernel.Wanted.Store(uint64(first))
	base := uintptr(unsafe.Pointer(&p.pinned.pinned[0]))
	if device, ok := r.link.(net.DeviceLink); ok && p.mirror != nil {
		r.device, base = device, p.mirror.address
		link.Shift = int64(p.mirror.address - p.pinned.address)
	}
	slotsAt, slotBytes := g.slots(plan.Simple)
	r.inSlots, r.outSlots, r.slotBytes = base+uintptr(in+slotsAt), base+uintptr(out+slotsAt), slotBytes
	p.relays = append(p.relays, r)
}

func (p *proxy) start() { p.running.Go(p.run) }

// rouse says that a kernel is about to need the proxy.
func (p *proxy) rouse() {
	if !p.roused.Swap(true) {
		p.network.Interrupt()
	}
}

func (p *proxy) stop(limit time.Duration) {
	p.stopBy.Store(new(time.Now().Add(limit)))
	p.network.Interrupt()
	p.running.Wait()
}

func (p *proxy) free() (err error) {
	for _, a := range []*allocation{p.pinned, p.mirror} {
		if a != nil {
			err = errors.Join(err, process.drop(a, false))
		}
	}
	return err
}

func (p *proxy) run() {
	if p.mirror != nil {
		defer p.bindThread()()
	}
	lastWork := time.Now()
	for p.engine.monitor.Err() == nil {
		stopBy, now := p.stopBy.Load(), time.Now()
		sleepy := now.Sub(lastWork) > proxySpinTime
		if sleepy {
			p.network.PrepareSleep()
		}
		worked, backlog := p.pump()
		switch {
		case stopBy != nil && (!backlog || now.After(*stopBy)):
			return
		case worked || sleepy && p.roused.Swap(false):
			lastWork = now
		case sleepy:
			p.network.Sleep(proxyNap)
		default:
			runtime.Gosched()
		}
	}
}

// pump reports whether it moved anything, and whether a kernel's message has yet to leave for a peer
// that can still take it.
func (p *proxy) pump() (worked, backlog bool) {
	for _, r := range p.relays {
		before := r.delivered + r.forwarded
		backlog = r.forward() && !p.engine.monitor.Departed(r.peer) || backlog
		r.deliver()
		worked = worked || r.delivered+r.forwarded != before
	}
	p.network.Flush()
	return worked, backlog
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
