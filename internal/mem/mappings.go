package mem

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/device/driver"
)

// unmapTime is how long a busy peer holds up Deregister, for one registration or for many in a row. Its kernels may be
// waiting for the owner's next call, and the memory is then released when they have ended.
const unmapTime = 500 * time.Millisecond

// maxRequests bounds those under way to one peer. Each takes a socket in both processes, and a rank that closes
// withdraws all its registrations at once.
const maxRequests = 8

var errNotVirtual = errors.New("it is not virtual memory; allocate it with ncclMemAlloc, or set NCCL_LEGACY_CUDA_REGISTER=1")

// mapRequest without an offer withdraws the row.
type mapRequest struct {
	Row   int
	Offer *Offer
	// CompanionOf is the row of the window that an offer goes with.
	CompanionOf *int
	// Closed goes the other way: a peer tells the owner that it has closed the window of that row.
	Closed bool
}

// mapService answers with the address of the mapping.
const mapService = bootstrap.Service[mapRequest, driver.Ptr](1)

// SameProcess reports whether a peer uses this rank's own addresses.
func SameProcess(group *bootstrap.Group, peer int) bool {
	return group.Peers()[peer].Process == group.Peers()[group.Rank()].Process
}

// ask sends a request to a peer, once fewer than maxRequests are under way there. Those end when the registry closes.
func (r *Registry) ask(peer int, request mapRequest, files []*os.File) (driver.Ptr, error) {
	r.requests[peer] <- struct{}{}
	defer func() { <-r.requests[peer] }()
	address, _, err := mapService.Call(r.open, r.group, peer, request, files)
	return address, err
}

// mapOnPeers returns the registration's row, and why some peers did not map it.
func (r *Registry) mapOnPeers(g *Registration) (shifts []uint64, err error) {
	offer := &Offer{Address: g.start, Bytes: max(1, int(g.end-g.start))}
	shifts, peers := r.privateRow(), g.peers
	shifts[slices.Index(r.machine, r.group.Rank())] = 0
	elsewhere := func(peer int) bool { return !SameProcess(r.group, peer) }
	if slices.ContainsFunc(peers, elsewhere) {
		offer.Handle, err = r.heap.Device.Share(offer.Address, offer.Bytes)
		if err == nil && g.onlyVirtual && len(offer.Handle.Segments) == 0 {
			err = errNotVirtual
		}
		if err != nil {
			peers = slices.DeleteFunc(slices.Clone(peers), elsewhere)
		}
		defer offer.Handle.Close()
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, peer := range peers {
		asking.Go(func() {
			address, refused := r.ask(peer, mapRequest{Row: g.row, Offer: offer, CompanionOf: g.companionOf}, offer.Handle.Files)
			mu.Lock()
			defer mu.Unlock()
			if err = errors.Join(err, refused); refused == nil {
				shifts[slices.Index(r.machine, peer)], g.mappers = uint64(address-g.start), append(g.mappers, peer)
			}
		})
	}
	asking.Wait()
	return shifts, err
}

func (r *Registry) unmapOnPeers(g *Registration) {
	var asking sync.WaitGroup
	for _, peer := range g.mappers {
		// A peer that has gone has unmapped everything.
		asking.Go(func() { _, _ = r.ask(peer, mapRequest{Row: g.row}, nil) })
	}
	asking.Wait()
}

// mappings holds what this rank has mapped of its peers' registrations.
type mappings struct{ all sync.Map }

type mappingKey struct{ owner, row int }

func (r *Registry) serve(ctx context.Context, peer int, request mapRequest, files []*os.File) (driver.Ptr, []*os.File, error) {
	key := mappingKey{peer, request.Row}
	switch {
	case request.Closed:
		return 0, nil, r.endCompanion(ctx, request.Row)
	case request.Offer == nil:
		return 0, nil, r.mappings.unmap(ctx, key)
	}
	request.Offer.Handle.Files = files
	block, err := r.heap.Map(*request.Offer, SameProcess(r.group, peer))
	if err != nil {
		return 0, nil, err
	}
	m := &Mapping{heap: r.heap, block: block}
	if row := request.CompanionOf; row != nil {
		if window, ok := r.mappings.all.Load(mappingKey{peer, *row}); ok {
			// This takes no turn, since the owner's answer waits for a request of its own. An owner that has gone needs no telling.
			window.(*Mapping).tie(m, func() { _, _, _ = mapService.Call(r.open, r.group, peer, mapRequest{Row: *row, Closed: true}, nil) })
		}
	}
	r.mappings.all.Store(key, m)
	return block.Address, nil, nil
}

func (m *mappings) unmap(ctx context.Context, key mappingKey) error {
	if found, ok := m.all.LoadAndDelete(key); ok {
		return found.(*Mapping).withdraw(ctx)
	}
	return nil
}
