package shm

import (
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/transport"
)

// Transport is one rank's view of its host's segment. Ranks are numbered within the host.
type Transport struct {
	geometry Geometry
	places
	multicast *Multicast

	links    []Link
	doorbell *doorbell
	// stale holds the peers that have not been told of the latest changes.
	stale   []*neighbour
	barrier atomic.Uint32
	wake    func(peer int)
}

type neighbour struct {
	rank     int
	doorbell *doorbell
	stale    bool
}

// New lays a rank's links over a mapped segment that starts as zeros.
func New(geometry Geometry, segment []byte, rank int) *Transport {
	t := &Transport{
		geometry: geometry,
		links:    make([]Link, geometry.Ranks*geometry.Channels),
		doorbell: geometry.doorbell(segment, rank),
		stale:    make([]*neighbour, 0, geometry.Ranks),
	}
	t.place(&geometry)
	first := call.FirstCount
	for peer := range geometry.Ranks {
		if peer == rank {
			continue
		}
		to := &neighbour{rank: peer, doorbell: geometry.doorbell(segment, peer)}
		for channel := range geometry.Channels {
			t.links[peer*geometry.Channels+channel] = Link{
				transport: t,
				peer:      to,
				doorbell:  to.doorbell,
				out:       geometry.queue(segment, rank, peer, channel),
				in:        geometry.queue(segment, peer, rank, channel),
				sent:      first, credited: first, released: first,
				flagged: flaggedState{llSent: uint32(first), llReleased: uint32(first)},
			}
			l := &t.links[peer*geometry.Channels+channel]
			l.spares.place(&geometry, &l.out, &l.in, rank < peer)
		}
	}
	if geometry.multicast {
		t.multicast = newMulticast(t, segment, rank)
	}
	return t
}

// Link implements transport.Transport. The result is a *Link.
func (t *Transport) Link(peer, channel int) transport.Link {
	return &t.links[peer*t.geometry.Channels+channel]
}

// Flush implements transport.Transport.
func (t *Transport) Flush() {
	if len(t.stale) == 0 {
		return
	}
	t.Fence()
	for _, peer := range t.stale {
		peer.stale = false
		t.ring(peer)
	}
	t.stale = t.stale[:0]
}

// Fence makes sure that a peer that is falling asleep sees this rank's stores, or else this rank its armed doorbell.
func (t *Transport) Fence() { t.barrier.Add(1) }

// Wake is Flush for news that has gone to a peer past the links.
func (t *Transport) Wake(peer int) {
	if to := t.links[peer*t.geometry.Channels].peer; to != nil {
		t.Fence()
		t.ring(to)
	}
}

func (t *Transport) ring(peer *neighbour) {
	if t.wake == nil {
		peer.doorbell.ring()
	} else if peer.doorbell.disarm() {
		t.wake(peer.rank)
	}
}

// WakeWith is for ranks that call PrepareSleep, but then sleep elsewhere: Flush calls wake to end that.
func (t *Transport) WakeWith(wake func(peer int)) { t.wake = wake }

// PrepareSleep implements transport.Transport.
func (t *Transport) PrepareSleep() { t.doorbell.arm() }

// Sleep implements transport.Transport.
func (t *Transport) Sleep(limit time.Duration) { t.doorbell.wait(limit) }

// Interrupt implements transport.Transport.
func (t *Transport) Interrupt() { t.doorbell.ring() }

func (t *Transport) changed(peer *neighbour) {
	if !peer.stale {
		peer.stale = true
		t.stale = append(t.stale, peer)
	}
}
