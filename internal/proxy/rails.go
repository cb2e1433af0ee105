package proxy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/device/driver"
	"github.com/shoal/shoal/internal/mem"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
)

// A message for a rank on another rail leaves through this host's adapter on that rail, as with NCCL's PXN. Its slots
// lie on the GPU beside that adapter, and the kernel writes them over the fabric:
//
//	sender                                 holder, the rank of that GPU
//	  Connect: ask for slots       ->      a goroutine allocates them, and exports a dma-buf
//	  map them for the kernel, and register the dma-buf with the holder's adapter
//
// The sender's own proxy then drives that adapter. So the holder has no part in any message, and may be busy, idle or
// gone. The receiver sees an ordinary connection.

// holderPatience bounds the wait for a holder, whose driver may be blocked until a kernel ends that waits for this rank.
const holderPatience = 2 * time.Second

// heldSlots is a holder's answer. The files are the offer's, and then the dma-buf.
type heldSlots struct {
	Offer  mem.Offer
	Offset uint64
}

// slotService takes a length.
const slotService = bootstrap.Service[int, heldSlots](3)

// usesRails needs dma-bufs, since a peer-memory module takes only the addresses of a process's own allocations. In a
// context that ranks share, all connect before any could answer.
func (p *Proxy) usesRails() bool {
	return p.placement.sends && p.placement.dmaBuf && !p.Config.PXNDisable && !p.Heap.SharedContext
}

// findRails comes before any rank connects.
func (p *Proxy) findRails() {
	if !p.placement.sends {
		p.Network.FollowRails()
	}
	railed, able := p.Network.Queues.(backend.Railed)
	if !able || len(p.Fabric) == 0 {
		return
	}
	if !p.usesRails() { // its peers may, since each goes by its own GPU and settings
		slotService.Serve(p.Group, func(context.Context, int, int, []*os.File) (heldSlots, []*os.File, error) {
			return heldSlots{}, nil, errors.New("it does not send from its GPU by dma-buf, or has NCCL_PXN_DISABLE set")
		})
		return
	}
	slotService.Serve(p.Group, p.holdSlots)
	p.rails = map[port]rail{}
	for _, holder := range p.Fabric {
		theirs := portOf(p.Network.Adapters[holder])
		index := slices.IndexFunc(p.Network.Traits().Adapters, func(a adapter.Properties) bool { return portOf(a) == theirs })
		if index >= 0 && index != p.Network.Traits().Index {
			p.rails[theirs] = rail{holder, index}
		}
	}
	railed.SendThrough(func(peer int) int {
		if r, other := p.railTo(peer); other {
			return r.adapter
		}
		return p.Network.Traits().Index
	})
}

// railTo returns the rail that a peer is on, if that is another than this rank's.
func (p *Proxy) railTo(peer int) (r rail, other bool) {
	if len(p.rails) == 0 || p.Group.Peers()[peer].Machine == p.Group.Peers()[p.Rank].Machine {
		return r, false
	}
	r, other = p.rails[portOf(p.Network.Adapters[peer])]
	return r, other
}

// port names a rail: adapters with one name are taken to hang on one switch.
type port struct {
	name   string
	number int
}

func portOf(a adapter.Properties) port { return port{a.Name, a.Port} }

// rail is another rank of the fabric, and the index of its adapter.
type rail struct{ holder, adapter int }

func (p *Proxy) holdSlots(ctx context.Context, sender, bytes int, _ []*os.File) (held heldSlots, files []*os.File, err error) {
	block, err := p.Heap.Alloc(mem.Scratch, call.RoundUp(bytes, devicePageBytes))
	if err != nil {
		return held, nil, err
	}
	p.memory.list(&p.memory.own, block)
	if held.Offer, err = block.Offer(!mem.SameProcess(p.Group, sender)); err != nil {
		return held, nil, err
	}
	buf, err := p.Heap.Device.ExportDmaBuf(block.Address, block.Bytes)
	if err != nil {
		return held, nil, err
	}
	context.AfterFunc(ctx, func() { _ = buf.File.Close() }) // nothing was written through it
	held.Offset = buf.Offset + uint64(block.Address-buf.Address)
	return held, append(slices.Clone(held.Offer.Handle.Files), buf.File), nil
}

// addQueuesOnRails takes the routes that send to another rail, and returns the rest.
func (p *Proxy) addQueuesOnRails(ctx context.Context, routes []Route) (rest []Route, err error) {
	byRail := map[rail][]Route{}
	for _, route := range routes {
		if r, other := p.railTo(route.Peer); other && route.Sends {
			byRail[r] = append(byRail[r], route)
		} else {
			rest = append(rest, route)
		}
	}
	for r, routes := range byRail {
		queues, err := p.queuesOf(ctx, r.holder, routes)
		if err != nil {
			if queues, err = p.queuesOnHost(r.holder, routes, err); err != nil {
				return nil, err
			}
		}
		p.attach(routes, queues)
	}
	return rest, nil
}

// queuesOnHost stands in for a holder's slots. They leave through the same adapter, which the receiver may have
// connected to already, and which is the only one that reaches it where rails are not joined.
func (p *Proxy) queuesOnHost(holder int, routes []Route, why error) ([]queue, error) {
	if !slices.Contains(p.failedHolders, holder) {
		p.failedHolders = append(p.failedHolders, holder)
		p.Config.Logger().Warn(fmt.Sprintf("rank %d sends on the rail of rank %d through host memory, which is slower than through "+
			"that rank's GPU: %v", p.Rank, holder, why), "subsystem", "NET")
	}
	return p.allocateIn(mem.Pinned, routes)
}

// queuesOf returns slots on a holder's GPU.
func (p *Proxy) queuesOf(ctx context.Context, holder int, routes []Route) (queues []queue, err error) {
	ctx, cancel := context.WithTimeout(ctx, holderPatience)
	defer cancel()
	held, files, err := slotService.Call(ctx, p.Group, holder, totalBytes(routes), nil)
	if err != nil {
		return nil, err
	}
	if len(files) == 0 {
		return nil, errors.New("its slots came without their dma-buf")
	}
	defer driver.Handle{Files: files}.Close()
	held.Offer.Handle.Files = files[:len(files)-1]
	block, err := p.Heap.Map(held.Offer, mem.SameProcess(p.Group, holder))
	if err != nil {
		return nil, err
	}
	p.memory.list(&p.memory.mapped, block)
	at := block.Address
	for _, route := range routes {
		fd, err := unix.FcntlInt(files[len(files)-1].Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			for _, q := range queues {
				_ = q.File.Close() // as above
			}
			return nil, os.NewSyscallError("duplicating a dma-buf", err)
		}
		q := queue{backend.HostSlots(at, int(route.Path.SlotBytes)), at}
		start, bytes := driver.WholePages(at, q.Memory.Bytes)
		q.File, q.Memory = os.NewFile(uintptr(fd), "dma-buf"), adapter.Memory{
			Address: start, Bytes: bytes, OnDevice: true, DmaBuf: &adapter.DmaBuf{FD: fd, Offset: held.Offset + uint64(start-block.Address)},
		}
		q.Instead = func(refusal error) (backend.Slots, error) {
			onHost, err := p.queuesOnHost(holder, []Route{route}, refusal)
			if err != nil {
				return backend.Slots{}, err
			}
			route.Path.OutSlots = onHost[0].forKernel // which no kernel has seen before Connect returns
			return onHost[0].Slots, nil
		}
		queues, at = append(queues, q), at+uintptr(queueBytes(route))
	}
	return queues, nil
}
