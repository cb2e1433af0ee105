package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// Adapters register whole pages. A GPU's driver cuts smaller allocations than devicePageBytes out of shared ones.
	queueAlignment  = 4 << 10
	devicePageBytes = 2 << 20

	// rationedBytes holds the longest sends to and from 64 peers, or short ones with 256.
	rationedBytes = 256 << 20

	rehearsalTime  = 30 * time.Second
	rehearsalBytes = 512 << 10
)

// placement says where the slots lie, and how the network reaches them there.
type placement struct {
	// receives and sends say that those slots lie on the GPU. Otherwise they are pinned host memory, for that reason.
	receives, sends bool
	why             string

	dmaBuf, peerMemory, flush, fence bool
}

func (p placement) String() string {
	if !p.receives {
		return "GPU Direct RDMA Disabled, because " + p.why
	}
	way := "peer memory"
	if p.dmaBuf {
		way = "dma-buf"
	}
	return fmt.Sprintf("GPU Direct RDMA Enabled by %s, read %t, flush %t", way, p.sends, p.flush)
}

// OnDevice reports whether the slots of a direction lie on the GPU.
func (p *Proxy) OnDevice(sends bool) bool {
	return p.placement.receives && (!sends || p.placement.sends)
}

func (p *Options) place() placement {
	traits := p.Network.Traits()
	switch {
	case traits.CallsDriver:
		return placement{receives: true, sends: true, peerMemory: true}
	case traits.Adapter.Name == "":
		return placement{why: "the network is " + traits.Name}
	}
	gpu := p.Heap.Device.GPUDirect()
	if distance := p.Network.Distance(); distance > net.Farthest(p.Config, gpu) {
		return placement{why: fmt.Sprintf("the adapter is %v from the GPU, which is farther than %s=%s allows",
			distance, p.Config.Spelling("SHOAL_NET_GDR_LEVEL"), p.Config.GDRLevel)}
	}
	place := placement{
		flush: gpu.NeedsFlush || traits.Adapter.ForceFlush || p.Config.ForceFlush,
		fence: gpu.NeedsFence && !p.Network.Plugin(), // a plugin flushes in its own way
		why:   "the adapter and the GPU have neither dma-buf nor peer memory in common",
	}
	if gpu.DmaBuf && gpu.DmaBufOnRequest && !gpu.PeerMemory {
		place.why = "there is no peer memory, and Linux is not known to be fit for the GPU's dma-bufs; NCCL_DMABUF_ENABLE=1 tries them"
	}
	place.dmaBuf, place.peerMemory = net.GPUDirect(p.Config, traits.Adapter, gpu, p.Network.Plugin())
	place.receives = place.dmaBuf || place.peerMemory
	place.sends = place.receives && p.Config.GDRRead
	return place
}

// queue is the slots of one route.
type queue struct {
	backend.Slots
	forKernel driver.Ptr
}

func queueBytes(route Route) int {
	return call.RoundUp(plan.Depth*int(route.Path.SlotBytes), queueAlignment)
}

func totalBytes(routes []Route) (total int) {
	for _, route := range routes {
		total += queueBytes(route)
	}
	return total
}

// addQueuesBeyondBudget gives host memory to the rationed routes that no longer fit on GPUs, and returns the rest.
// Without that, an all-to-all among a thousand ranks would take gigabytes from the program.
func (p *Proxy) addQueuesBeyondBudget(routes []Route) (rest []Route, err error) {
	var beyond []Route
	for _, route := range routes {
		if p.byChannel[[2]int{route.Peer, route.Channel}].rationed && p.OnDevice(route.Sends) && !p.Network.Traits().CallsDriver {
			if p.rationed+queueBytes(route) > rationedBytes {
				beyond = append(beyond, route)
				continue
			}
			p.rationed += queueBytes(route)
		}
		rest = append(rest, route)
	}
	if beyond == nil {
		return rest, nil
	}
	p.Config.Logger().Info(fmt.Sprintf("%d more queues lie in host memory, since those for sends and all-to-alls take %d MiB of the GPU",
		len(beyond), p.rationed>>20), "subsystem", "NET")
	queues, err := p.allocateIn(mem.Pinned, beyond)
	p.attach(beyond, queues)
	return rest, err
}

// allocate takes routes of one direction.
func (p *Proxy) allocate(routes []Route) ([]queue, error) {
	switch {
	case len(routes) == 0:
		return nil, nil
	case p.OnDevice(routes[0].Sends):
		return p.allocateIn(mem.Scratch, routes)
	}
	return p.allocateIn(mem.Pinned, routes)
}

func (p *Proxy) allocateIn(kind mem.Kind, routes []Route) (queues []queue, err error) {
	total, spare := totalBytes(routes), 0
	if kind == mem.Scratch {
		if p.placement.fence && !routes[0].Sends {
			spare = queueAlignment // after each queue
		}
		total = call.RoundUp(total+len(routes)*spare, devicePageBytes)
	}
	block, err := p.Heap.Alloc(kind, total)
	if err != nil {
		return nil, fmt.Errorf("rank %d cannot allocate %d bytes for the network's queues: %w", p.Rank, total, err)
	}
	p.memory.list(&p.memory.own, block)
	base, at := block.Address, uintptr(0)
	if block.Host != nil {
		base = uintptr(unsafe.Pointer(&block.Host[0]))
	}
	for _, route := range routes {
		q := queue{backend.HostSlots(base+at, int(route.Path.SlotBytes)), block.Address + at}
		if spare > 0 {
			q.Memory.Fence, q.Memory.Bytes = q.Address+uintptr(queueBytes(route)), queueBytes(route)+adapter.FenceBytes
		}
		if kind == mem.Scratch && !p.expose(&q.Slots) {
			// Freeing the block could wait for a kernel that waits for this rank, so it stays with the heap.
			rest, err := p.allocate(routes[len(queues):])
			return append(queues, rest...), err
		}
		queues, at = append(queues, q), at+uintptr(queueBytes(route)+spare)
	}
	return queues, nil
}

// expose describes slots on the GPU to the network. If it cannot, later slots lie on the host.
func (p *Proxy) expose(slots *backend.Slots) bool {
	place := &p.placement
	slots.Memory.OnDevice, slots.NeedsFlush = true, place.flush
	if !place.dmaBuf {
		return true
	}
	var err error
	if slots.File, err = exportDmaBuf(p.Heap.Device, &slots.Memory); err == nil {
		return true
	}
	if place.dmaBuf = false; !place.peerMemory {
		*place = placement{why: err.Error()}
		p.direct.Store(false)
		p.Config.Logger().Warn(fmt.Sprintf("the queues of rank %d lie in host memory, which is slower than GPUDirect: %v; "+
			"update the GPU's driver, or load its peer-memory module", p.Rank, err), "subsystem", "NET")
	}
	return place.peerMemory
}

// exportDmaBuf has a descriptor stand for the memory, unless it fails.
func exportDmaBuf(device driver.Device, m *adapter.Memory) (*os.File, error) {
	buf, err := device.ExportDmaBuf(m.Address, m.Bytes)
	if err != nil {
		return nil, err
	}
	m.Address, m.Bytes, m.DmaBuf = buf.Address, buf.Bytes, &adapter.DmaBuf{FD: int(buf.File.Fd()), Offset: buf.Offset}
	return buf.File, nil
}

// rehearse sends frames from device memory to device memory. What UCX sets up at its first use of the driver waits for
// every running kernel, and later one of those would be waiting for the proxy.
func (p *Proxy) rehearse() error {
	slotBytes := min(rehearsalBytes, p.Network.MaxBytes())
	block, err := p.Heap.Alloc(mem.Scratch, 2*plan.Depth*slotBytes)
	if err != nil {
		return err
	}
	unbind, err := p.Heap.Device.BindThread()
	if err != nil {
		return err
	}
	defer unbind()
	outbox := p.Network.Outbox(p.Rank, 0, backend.HostSlots(block.Address, slotBytes))
	inbox := p.Network.Inbox(p.Rank, 0, backend.HostSlots(block.Address+uintptr(plan.Depth*slotBytes), slotBytes))
	deadline, number := time.Now().Add(rehearsalTime), backend.FirstCount()
	for bytes := slotBytes; bytes > 0; bytes, number = bytes/8, number+1 {
		outbox.Send(0, bytes)
		for received := false; !received || outbox.Sent() == number; runtime.Gosched() {
			if !received {
				_, received = inbox.Receive(number)
			}
			if time.Now().After(deadline) {
				return cmp.Or(p.Monitor.Err(), errors.New("UCX does not move device memory here; unset SHOAL_UCX_DEVICE_MEMORY"))
			}
		}
	}
	return nil
}
