// Package tcp carries frames over the bootstrap's authenticated streams, one for each peer and channel.
//
// The goroutine that polls a link makes its system calls. Others only make connections, and write
// what a socket had no room for.
package tcp

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/plan"
)

// pageBytes is not the system's, because ranks must agree on what it implies.
const pageBytes = 4096

// Options describes a transport.
type Options struct {
	Group  *bootstrap.Group
	Poller *poll.Poller
	// FirstTag starts the range of the group's tags that the transport uses: two for each channel.
	FirstTag uint64
	MaxBytes int
	// Broken is told of each link that stops working, even if the peer has merely left. It must not block.
	Broken func(peer int, err error)
}

// Transport holds a rank's streams.
type Transport struct {
	Options
	links []*Link // those in use
	// backlogged holds the links that may have frames to write.
	backlogged []*Link
	// drowsy is set from PrepareSleep until a frame moves. Meanwhile a link that has to wait is watched.
	drowsy bool

	open       context.Context
	cancel     context.CancelFunc
	connecting sync.WaitGroup
}

// New returns a transport with no connections. The context must have a deadline, however distant, or
// the group would give up on a peer that is merely late.
func New(ctx context.Context, options Options) *Transport {
	t := &Transport{Options: options}
	t.open, t.cancel = context.WithCancel(ctx)
	return t
}

// LinkBytes returns the memory of a link that is in use.
func LinkBytes(maxBytes int) int {
	return call.RoundUp((plan.Depth+1)*frame.SlotBytes(maxBytes), pageBytes)
}

// NewLink returns a link that costs nothing until it is used. Call it once for a peer and channel.
func (t *Transport) NewLink(peer, channel int) *Link {
	l := &Link{transport: t, peer: peer, tag: t.FirstTag + 2*uint64(channel), socket: noSocket}
	l.readable.Store(noSocket)
	return l
}

// Flush writes what it can of the frames that wait.
func (t *Transport) Flush() {
	kept := t.backlogged[:0]
	for _, l := range t.backlogged {
		if l.listed = l.push() > 0; l.listed {
			kept = append(kept, l)
		}
	}
	t.backlogged = kept
}

// PrepareSleep has the poller watch the links that are polled in vain from now on.
func (t *Transport) PrepareSleep() { t.drowsy = true }

// Settle is a step towards closing. It returns the peers that do not yet have all that was sent, and
// drops what they send, since they may be closing too.
func (t *Transport) Settle() (waiting []int) {
	for _, l := range t.links {
		if !l.settle() {
			waiting = append(waiting, l.peer)
		}
	}
	return waiting
}

// Stop ends the making of connections. The poller may be closed afterwards.
func (t *Transport) Stop() {
	t.cancel()
	for _, l := range t.links {
		l.mu.Lock()
		l.stopped = true
		l.mu.Unlock()
	}
	t.connecting.Wait()
}

// Close frees everything, after Stop and the poller's Close.
func (t *Transport) Close() (err error) {
	for _, l := range t.links {
		for _, socket := range l.sockets {
			err = errors.Join(err, unix.Close(socket))
		}
		err = errors.Join(err, memory.Unmap(l.memory))
	}
	t.links = nil
	return err
}
