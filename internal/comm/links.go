package comm

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/algo"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/engine/host"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/hybrid"
	"github.com/shoal/shoal/internal/transport/shm"
)

// hostNetworkTag keeps the connections of the host engines' network apart from the group's other ones.
const hostNetworkTag = 0

// links is what the host engine's transport is made of.
type links struct {
	segment []byte
	network *net.Transport // nil where there is one domain
	bells   *hybrid.Bells  // nil unless the rank also has neighbours
}

// openLinks is collective.
func (r *Rank) openLinks(ctx context.Context, frameBytes int) (transport.Transport, error) {
	rank, domains := r.Group.Rank(), r.layout.domains
	neighbours := r.ranksWhere(func(other int) bool { return domains[other] == domains[rank] })
	shared, err := r.openSegment(ctx, neighbours)
	if err != nil || len(neighbours) == len(domains) {
		return shared, err
	}

	if len(neighbours) > 1 {
		r.links.bells = hybrid.OfferBell(r.Group)
	}
	options := r.networkOptions(hostNetworkTag, host.Channels, frameBytes)
	options.Proxied = r.mixed && r.devices[rank] != nil
	if r.links.network, err = net.Open(ctx, r.Group, r.config, options); err != nil {
		return nil, err
	}
	var all transport.Transport = r.links.network
	if len(neighbours) > 1 {
		all, err = hybrid.New(ctx, r.links.network, shared, neighbours, r.links.bells)
	}
	return all, agree.Succeeded(ctx, r.Group, err)
}

func (r *Rank) networkOptions(tag uint16, channels, frameBytes int) net.Options {
	return net.Options{
		Tag: tag, Channels: channels, MaxBytes: frameBytes, Failed: r.failLink,
		Processors: r.topology.processors, Bind: r.bindGPU, Choose: r.chooseAdapter,
	}
}

// failLink fails the communicator for a broken link. It serves as net.Options.Failed.
func (r *Rank) failLink(err error) {
	_ = r.Monitor.Fail(&fault.Error{Kind: fault.RankLost, Detail: err.Error(), Cause: err})
}

func (r *Rank) hostRanks() []int {
	peers := r.Group.Peers()
	return r.ranksWhere(func(rank int) bool { return peers[rank].Host == peers[r.Group.Rank()].Host })
}

// openSegment maps one file on each Host, in which its domains follow each other.
func (r *Rank) openSegment(ctx context.Context, neighbours []int) (_ *shm.Transport, err error) {
	start, total, sizes := 0, 0, r.layout.sizes()
	for _, rank := range r.hostRanks() {
		if rank == neighbours[0] {
			start = total
		}
		if domain := r.layout.domains[rank]; sizes[domain] > 0 {
			geometry := r.layout.geometry(sizes[domain])
			total += call.RoundUp(geometry.Bytes(), os.Getpagesize())
			delete(sizes, domain)
		}
	}
	if r.links.segment, err = r.shareMemory(ctx, total); err != nil {
		return nil, err
	}
	return shm.New(r.layout.geometry(len(neighbours)), r.links.segment[start:], slices.Index(neighbours, r.Group.Rank())), nil
}

// drain delivers what the rank has sent. The engine must be closed, and the group still open.
func (l *links) drain(ctx context.Context) error {
	if l.network == nil {
		return nil
	}
	return l.network.Drain(ctx)
}

// adapters describes a network's adapters for the cost model.
func (r *Rank) adapters(network *net.Transport) algo.Adapters {
	if network == nil {
		return algo.Adapters{}
	}
	var hostOf []int
	for _, peer := range r.Group.Peers() {
		hostOf = append(hostOf, peer.Host)
	}
	return algo.AdaptersOf(hostOf, network.Adapters, network.RDMA())
}

// bytes returns the memory of the network's links that are in use.
func (l *links) bytes() int {
	if l.network == nil {
		return 0
	}
	return l.network.Bytes()
}

// disconnect must come before the memory that the network was lent is freed.
func (l *links) disconnect() error {
	if l.network == nil {
		return nil
	}
	return l.network.Close()
}

// free releases the doorbells and the shared memory. Call it after disconnect.
func (l *links) free() (err error) {
	err = l.bells.Close()
	if l.segment != nil {
		err = errors.Join(err, memory.Unmap(l.segment))
	}
	return err
}
