// Package hybrid joins shared memory, for a rank's neighbours, with the network, for all other ranks.
package hybrid

import (
	"context"

	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/transport"
	"github.com/shoal/shoal/internal/transport/shm"
)

// Transport implements transport.Transport. It sleeps as the network does. No call waits for a futex
// and for sockets at once, so neighbours wake it through an eventfd.
type Transport struct {
	*net.Transport
	shared *shm.Transport
	// places holds each neighbour's number in the segment.
	places map[int]int
}

// New takes the ranks of the segment in its order, this one too.
func New(ctx context.Context, network *net.Transport, shared *shm.Transport, ranks []int, bells *Bells) (*Transport, error) {
	if bells.failure != nil {
		return nil, bells.failure
	}
	t, byPlace := &Transport{Transport: network, shared: shared, places: map[int]int{}}, make([]*bell, len(ranks))
	for place, neighbour := range ranks {
		var err error
		if byPlace[place], err = bells.fetch(ctx, neighbour); err != nil {
			return nil, err
		}
		t.places[neighbour] = place
	}
	shared.WakeWith(func(place int) { byPlace[place].ring() })
	bells.wake(&network.Poller().Doorbell)
	return t, nil
}

// Link implements transport.Transport.
func (t *Transport) Link(peer, channel int) transport.Link {
	if place, local := t.places[peer]; local {
		return t.shared.Link(place, channel)
	}
	return t.Transport.Link(peer, channel)
}

// Wake is that of shm.Transport, and takes a place in the segment too.
func (t *Transport) Wake(place int) { t.shared.Wake(place) }

// Flush implements transport.Transport.
func (t *Transport) Flush() {
	t.shared.Flush()
	t.Transport.Flush()
}

// PrepareSleep implements transport.Transport. The network comes first, since it is what a neighbour rings.
func (t *Transport) PrepareSleep() {
	t.Transport.PrepareSleep()
	t.shared.PrepareSleep()
}
