// Package proxy plays the far end of each path to a peer across the network. It forwards messages between slots that
// kernels use and the network, knowing nothing of calls or plans. So a call is still one kernel, ordered on its stream
// and fit for a graph.
package proxy

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

const (
	// spinTime is how long the proxy polls after its last work.
	spinTime = time.Millisecond
	// nap bounds its sleep, because nothing tells the host that a graph is being replayed.
	nap           = 2 * time.Millisecond
	rehearsalTime = 30 * time.Second

	fifoBytes = int(unsafe.Sizeof(kernels.Fifo{}))
)

// Proxy is the goroutine that serves one rank's kernels. Only it uses the network.
type Proxy struct {
	heap      *mem.Heap
	monitor   *health.Monitor
	network   *net.Transport
	slotBytes int
	// relays is replaced whenever it grows.
	relays atomic.Pointer[[]*relay]

	roused  atomic.Bool
	stopBy  atomic.Pointer[time.Time]
	running sync.WaitGroup
}

// New returns a proxy with no relays, for messages of at most slotBytes.
func New(heap *mem.Heap, monitor *health.Monitor, network *net.Transport, rank, slotBytes int) (*Proxy, error) {
	p := &Proxy{heap: heap, monitor: monitor, network: network, slotBytes: slotBytes}
	p.relays.Store(new([]*relay))
	if network.DeviceMemory() {
		return p, p.rehearse(rank)
	}
	return p, nil
}

// rehearse sends frames from device memory to device memory. What the network sets up at its first use of the driver
// waits for every running kernel, and later one of those would be waiting for the proxy.
func (p *Proxy) rehearse(rank int) error {
	slots, err := p.heap.Alloc(mem.Scratch, 2*p.slotBytes)
	if err != nil {
		return err
	}
	unbind, err := p.heap.Device.BindThread()
	if err != nil {
		return err
	}
	defer unbind()
	link, deadline := p.network.Frames(rank, 0).(net.DeviceLink), time.Now().Add(rehearsalTime)
	for bytes := p.slotBytes; bytes > 0; bytes /= 8 {
		message := transport.Message{Bytes: bytes, Protocol: plan.Simple}
		for sent, received := false, false; !received; runtime.Gosched() {
			if !sent && link.Reserve(&message) != nil {
				link.SendDevice(&message, slots.Address)
				sent = true
			}
			if _, _, received = link.PeekDevice(slots.Address + uintptr(p.slotBytes)); !received && time.Now().After(deadline) {
				return errors.New("UCX does not move device memory here; unset SHOAL_UCX_DEVICE_MEMORY")
			}
		}
		link.Release()
	}
	return nil
}

// Route is a kernel's path, and the link of the network that carries it.
type Route struct {
	Peer, Channel int
	Path          *kernels.Path
}

// Connect gives each path its flags and slots, and starts to serve them. One goroutine at a time may call it.
func (p *Proxy) Connect(routes []Route) error {
	queueBytes, kind := plan.Depth*p.slotBytes, mem.Pinned
	if p.network.DeviceMemory() {
		kind = mem.Scratch
	}
	fifos, err := p.heap.Alloc(mem.Pinned, 2*len(routes)*fifoBytes)
	if err != nil {
		return err
	}
	slots, err := p.heap.Alloc(kind, 2*len(routes)*queueBytes)
	if err != nil {
		return err
	}
	base := slots.Address
	if slots.Host != nil {
		base = uintptr(unsafe.Pointer(&slots.Host[0]))
	}
	relays, first := slices.Clone(*p.relays.Load()), uint32(call.FirstCount)
	for i, route := range routes {
		in, out := 2*i, 2*i+1
		route.Path.In, route.Path.Out = fifos.Address+uintptr(in*fifoBytes), fifos.Address+uintptr(out*fifoBytes)
		route.Path.InSlots, route.Path.OutSlots = slots.Address+uintptr(in*queueBytes), slots.Address+uintptr(out*queueBytes)
		r := &relay{
			peer: route.Peer, channel: route.Channel, delivered: first, forwarded: first, slotBytes: p.slotBytes,
			toKernel: memory.At[kernels.Fifo](fifos.Host, in*fifoBytes), fromKernel: memory.At[kernels.Fifo](fifos.Host, out*fifoBytes),
			inSlots: base + uintptr(in*queueBytes), outSlots: base + uintptr(out*queueBytes),
		}
		r.toKernel.Released.Store(uint64(first))
		r.fromKernel.Released.Store(uint64(first))
		r.fromKernel.Wanted.Store(uint64(first))
		relays = append(relays, r)
	}
	p.relays.Store(&relays)
	return nil
}

// NetworkBytes returns the most that the network holds for the relays.
func (p *Proxy) NetworkBytes() int { return len(*p.relays.Load()) * net.LinkBytes(p.slotBytes) }

// Start starts the goroutine. It ends at Stop, or when the communicator fails.
func (p *Proxy) Start() { p.running.Go(p.run) }

// Rouse says that a kernel is about to need the proxy.
func (p *Proxy) Rouse() {
	if !p.roused.Swap(true) {
		p.network.Interrupt()
	}
}

// Stop returns when all that finished kernels sent has been handed to the network, the communicator has failed, or the
// limit has passed. The proxy does not use the network afterwards.
func (p *Proxy) Stop(limit time.Duration) {
	p.stopBy.Store(new(time.Now().Add(limit)))
	p.network.Interrupt()
	p.running.Wait()
}

func (p *Proxy) open(r *relay) {
	if r.link = p.network.Frames(r.peer, r.channel); p.network.DeviceMemory() {
		r.device = r.link.(net.DeviceLink)
	}
}

func (p *Proxy) run() {
	// The network copies device memory in the thread's context.
	if p.network.DeviceMemory() {
		unbind, err := p.heap.Device.BindThread()
		if err != nil {
			_ = p.monitor.Fail(err)
			return
		}
		defer unbind()
	}
	lastWork := time.Now()
	for p.monitor.Err() == nil {
		stopBy, now := p.stopBy.Load(), time.Now()
		sleepy := now.Sub(lastWork) > spinTime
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
			p.network.Sleep(nap)
		default:
			runtime.Gosched()
		}
	}
}

// pump reports whether it moved anything, and whether a kernel's message has yet to leave for a peer
// that can still take it.
func (p *Proxy) pump() (worked, backlog bool) {
	for _, r := range *p.relays.Load() {
		if r.link == nil {
			p.open(r)
		}
		before := r.delivered + r.forwarded
		backlog = r.forward() && !p.monitor.Departed(r.peer) || backlog
		r.deliver()
		worked = worked || r.delivered+r.forwarded != before
	}
	p.network.Flush()
	return worked, backlog
}
