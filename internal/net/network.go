// Package net links ranks that share no memory, over TCP or UCX as the settings say.
package net

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/agree"
	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/net/tcp"
	"github.com/shoal/shoal/internal/net/ucx"
	"github.com/shoal/shoal/internal/transport"
)

// Options describes a transport. All but Failed are the same on every rank.
type Options struct {
	// Tag tells apart the transports of one group. Links join those with equal tags.
	Tag uint16
	// Channels is the number of links to each peer, and MaxBytes the most data in a frame.
	Channels, MaxBytes int
	// Failed is called at most once, from another goroutine, if a link breaks although its peer is still
	// in the group. It must not call Close. Otherwise a broken link just never becomes ready.
	Failed func(error)
}

// backend is what TCP and UCX have in common.
type backend interface {
	Flush()
	PrepareSleep()
	Settle() (waiting []int)
	Stop()
	Close() error
}

// Transport implements transport.Transport, and has its rules: one goroutine at a time uses it and its
// links, but for Sleep and Interrupt. Frames that were sent keep flowing when nobody does.
type Transport struct {
	options Options
	group   *bootstrap.Group
	config  *config.Config
	poller  *poll.Poller
	backend backend
	newLink func(peer, channel int) Link
	links   map[int]Link

	deviceMemory bool

	open      context.Context
	cancel    context.CancelFunc
	inquiries inquiries
	closing   sync.Once
}

// Open is collective. It makes no connection and no buffer: a link does so when it is first used.
func Open(ctx context.Context, group *bootstrap.Group, cfg *config.Config, options Options) (*Transport, error) {
	if cfg.Net == config.TCP {
		if hca := cfg.Spelling("SHOAL_IB_HCA"); cfg.IBHCA != "" && group.Rank() == 0 {
			fellBack.Do(func() {
				cfg.Logger().Warn(hca + " names RDMA adapters, but hosts will talk over TCP; set NCCL_NET=IB to use them")
			})
		}
		return openOver(ctx, group, cfg, options, (*Transport).openTCP)
	}
	t, withoutUCX := openOver(ctx, group, cfg, options, (*Transport).openUCX)
	if withoutUCX == nil || cfg.Net == config.UCX {
		return t, withoutUCX
	}
	t, err := openOver(ctx, group, cfg, options, (*Transport).openTCP)
	if err == nil && group.Rank() == 0 {
		fellBack.Do(func() {
			cfg.Logger().Warn(cfg.Spelling("SHOAL_NET") + " asks for RDMA, but hosts will talk over TCP: " + withoutUCX.Error())
		})
	}
	return t, err
}

var fellBack sync.Once

func openOver(ctx context.Context, group *bootstrap.Group, cfg *config.Config, options Options,
	open func(*Transport, context.Context, error) error,
) (*Transport, error) {
	t := &Transport{options: options, group: group, config: cfg, links: map[int]Link{}}
	// A deadline keeps the group from applying its own timeout: a call's deadline is its caller's business.
	t.open, t.cancel = context.WithTimeout(context.Background(), config.Forever)
	var failure error
	t.poller, failure = poll.New()
	if err := open(t, ctx, failure); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *Transport) openTCP(ctx context.Context, failure error) error {
	streams := tcp.New(t.open, tcp.Options{
		Group: t.group, Poller: t.poller, FirstTag: t.firstTag() + carrierTags, MaxBytes: t.options.MaxBytes, Broken: t.broken,
	})
	t.backend, t.newLink = streams, func(peer, channel int) Link { return streams.NewLink(peer, channel) }
	return agree.Succeeded(ctx, t.group, failure)
}

func (t *Transport) openUCX(ctx context.Context, failure error) error {
	var worker *ucx.Transport
	if failure == nil {
		worker, failure = ucx.New(ucx.Options{
			Config: t.config, Poller: t.poller, Rank: t.group.Rank(), Channels: t.options.Channels, MaxBytes: t.options.MaxBytes,
			Broken: t.broken,
		})
	}
	if failure != nil {
		return agree.Succeeded(ctx, t.group, failure)
	}
	t.backend, t.newLink = worker, func(peer, channel int) Link { return worker.NewLink(peer, channel) }
	t.deviceMemory = worker.Self.DeviceMemory
	worker.Peers, failure = agree.Exchange(ctx, t.group, worker.Self, nil)
	return failure
}

// The transport's tags for Dial and Accept, counted from firstTag.
const (
	probeTag = iota
	carrierTags
)

func (t *Transport) firstTag() uint64 { return 1<<48 | uint64(t.options.Tag)<<32 }

// LinkBytes returns the most memory that a link holds, from its first use, on either backend.
func LinkBytes(maxBytes int) int { return tcp.LinkBytes(maxBytes) }

// Name returns the backend's name as NCCL's log would have it.
func (t *Transport) Name() string {
	if _, ok := t.backend.(*ucx.Transport); ok {
		return "UCX"
	}
	return "Socket"
}

// DeviceMemory reports whether this rank's links are DeviceLinks that take a GPU's addresses.
func (t *Transport) DeviceMemory() bool { return t.deviceMemory }

// Frames returns one of the links to a peer.
func (t *Transport) Frames(peer, channel int) Link {
	key := peer*t.options.Channels + channel
	if t.links[key] == nil {
		t.links[key] = t.newLink(peer, channel)
	}
	return t.links[key]
}

// Link implements transport.Transport. It is Frames.
func (t *Transport) Link(peer, channel int) transport.Link { return t.Frames(peer, channel) }

// Flush implements transport.Transport. It costs nothing unless frames are waiting to leave.
func (t *Transport) Flush() { t.backend.Flush() }

// PrepareSleep implements transport.Transport. It covers the links that are polled in vain between now
// and the next Send or Release, so after either of those, do not Sleep without preparing again.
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
