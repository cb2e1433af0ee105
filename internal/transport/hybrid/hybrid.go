// Package hybrid joins shared memory, for a rank's neighbours, with the network, for all other ranks.
package hybrid

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/poll"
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

// New takes the ranks of the segment in its order, this one too, and a non-blocking eventfd for each,
// which must stay open until the network is closed.
func New(network *net.Transport, shared *shm.Transport, rank int, ranks, doorbells []int) (*Transport, error) {
	t := &Transport{Transport: network, shared: shared, places: map[int]int{}}
	for place, neighbour := range ranks {
		t.places[neighbour] = place
	}
	// A full or an empty eventfd needs no more ringing or clearing.
	one, count := binary.NativeEndian.AppendUint64(nil, 1), make([]byte, 8)
	shared.WakeWith(func(place int) { _, _ = unix.Write(doorbells[place], one) })
	own, poller := doorbells[t.places[rank]], network.Poller()
	err := poller.Add(own, func() {
		_, _ = unix.Read(own, count)
		poller.Arm(own, poll.Readable)
	})
	poller.Arm(own, poll.Readable)
	return t, err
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
