// Package net links ranks that share no memory, over a net plugin, verbs, UCX or TCP.
package net

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/net/tcp"
	"github.com/shoal/shoal/internal/topo"
	"github.com/shoal/shoal/internal/transport"
)

// Options describes a transport. Tag, Channels and MaxBytes must be the same on every rank.
type Options struct {
	// Tag tells apart the transports of one group. Links join those with equal tags.
	Tag uint16
	// Channels is the number of links to each peer, and MaxBytes the most data in a link's frame.
	Channels, MaxBytes int
	// Failed is called at most once, from another goroutine, if an adapter fails or a link breaks although its peer is
	// still in the group. It must not call Close. Otherwise a broken link just never becomes ready.
	Failed func(error)

	// Proxied says that the rank uses only the Queues, and Processors how many it can count on.
	Proxied    bool
	Processors int
	// Bind gives the calling thread the context of the rank's GPU. It is nil without one.
	Bind func() (unbind func(), err error)
	// Choose picks one of a network's adapters, and says how far it is from the rank's GPU. Nil takes the first.
	Choose func(adapter.Network) (index int, distance topo.Distance)
}

// Transport implements transport.Transport, and has its rules: one goroutine at a time uses it and its links, except for
// Sleep and Interrupt. Frames that were sent keep flowing while no goroutine uses it.
type Transport struct {
	backend.Queues
	// Adapters has every rank's. They are zero over TCP and UCX.
	Adapters []adapter.Properties

	options  Options
	group    *bootstrap.Group
	config   *config.Config
	poller   *poll.Poller
	backend  backend.Backend
	kind     kind
	rdma     bool
	distance topo.Distance
	label    string
	links    map[int]transport.Link

	open      context.Context
	cancel    context.CancelFunc
	inquiries inquiries
	closing   sync.Once
}

// The transport's tags for Dial and Accept, counted from firstTag.
const (
	probeTag = iota
	trialTag
	ownersTag
	carrierTags
)

func (t *Transport) firstTag() uint64 { return 1<<48 | uint64(t.options.Tag)<<32 }

// OwnersTag returns a tag for the group's Dial that the transport never uses, for its caller's own connections.
func (t *Transport) OwnersTag() uint64 { return t.firstTag() + ownersTag }

// Broken reports that such a connection has broken. The transport treats that as it would one of its own.
func (t *Transport) Broken(peer int, cause error) { t.broken(peer, cause) }

// LinkBytes returns the memory of a link over TCP or UCX, from its first use. One over RDMA holds up to 1.6 times that.
func LinkBytes(maxBytes int) int { return tcp.LinkBytes(maxBytes) }

// Bytes returns the memory of the links that are in use.
func (t *Transport) Bytes() int { return t.backend.Bytes() }

// MaxBytes returns the most data in a link's frame.
func (t *Transport) MaxBytes() int { return t.options.MaxBytes }

// RDMA reports whether adapters move the data, and not the kernel's TCP. It is the same on every rank.
func (t *Transport) RDMA() bool { return t.rdma }

// Plugin reports whether the network is a plugin's.
func (t *Transport) Plugin() bool { return t.kind == overPlugin }

// Distance returns how far the adapter is from the rank's GPU.
func (t *Transport) Distance() topo.Distance { return t.distance }

// Processors returns how many the rank can count on.
func (t *Transport) Processors() int { return t.options.Processors }

// String names the network and the adapter, such as "IB mlx5_0:1".
func (t *Transport) String() string { return t.label }

func labelOf(traits backend.Traits) string {
	if traits.Adapter.Name == "" {
		return traits.Name
	}
	return fmt.Sprintf("%s %s:%d", traits.Name, traits.Adapter.Name, traits.Adapter.Port)
}

// Link implements transport.Transport.
func (t *Transport) Link(peer, channel int) transport.Link {
	key := peer*t.options.Channels + channel
	if t.links[key] == nil {
		t.links[key] = t.backend.Link(peer, channel)
	}
	return t.links[key]
}

// Flush implements transport.Transport. It costs nothing unless frames are waiting to leave.
func (t *Transport) Flush() { t.backend.Flush() }

// PrepareSleep implements transport.Transport. Sleep will wake for the links that are found not ready between now and the
// next Send or Release, so after either of those, prepare again before sleeping.
func (t *Transport) PrepareSleep() {
	t.poller.PrepareSleep()
	t.backend.PrepareSleep()
}

// Sleep implements transport.Transport.
func (t *Transport) Sleep(limit time.Duration) { t.poller.Sleep(limit) }

// Interrupt implements transport.Transport.
func (t *Transport) Interrupt() { t.poller.Interrupt() }

// Poller returns what wakes Sleep, so that other sources of news can be added to it.
func (t *Transport) Poller() *poll.Poller { return t.poller }

// Close drops whatever Drain has not delivered. Call it once the group is closed, or just before:
// peers take a link that ends while this rank stays in the group for a failure.
func (t *Transport) Close() (err error) {
	t.closing.Do(func() {
		t.cancel()
		if t.backend != nil {
			t.backend.Stop()
		}
		if t.poller != nil {
			err = t.poller.Close()
		}
		if t.backend != nil {
			err = errors.Join(err, t.backend.Close())
		}
		t.inquiries.wait()
	})
	return err
}
