// Package tcp carries frames over the bootstrap's authenticated streams, one for each peer and channel.
//
// The goroutine that polls a link makes its system calls. Others only make connections, and write
// what a socket had no room for. A process with many idle connections closes them, until they are needed again.
package tcp

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// pageBytes is not the system's, because ranks must agree on what it implies.
const pageBytes = 4096

// Transport implements backend.Backend.
type Transport struct {
	backend.Options
	// Streams is how many a channel of queues has. It must be the same on all ranks, and one if any uses links.
	Streams int
	links   []*Link // those in use
	streams map[[2]int][]*Link
	// backlogged holds the links that may have frames to write.
	backlogged []*Link
	// drowsy is set from PrepareSleep until a frame moves. Meanwhile a link that has to wait is watched.
	drowsy atomic.Bool
	// waste takes what arrives during Close.
	waste []byte
	bytes atomic.Int64

	// tables guards byName, which has the links that have begun to connect.
	tables sync.Mutex
	byName map[linkName]*Link
	// These belong to the survey. No link has moved a byte for idleTicks.
	idle      []*Link
	idleTicks int
	// closing says that a goroutine is proposing to close some.
	closing atomic.Bool

	open       context.Context
	cancel     context.CancelFunc
	connecting sync.WaitGroup
}

// New returns a transport with no connections. The context must have a deadline, however distant, or
// the group would give up on a peer that is merely late.
func New(ctx context.Context, options backend.Options) *Transport {
	t := &Transport{Options: options, Streams: 1, streams: map[[2]int][]*Link{}, byName: map[linkName]*Link{}}
	t.open, t.cancel = context.WithCancel(ctx)
	return t
}

// LinkBytes returns the memory of a link that is in use.
func LinkBytes(maxBytes int) int {
	return call.RoundUp((plan.Depth+1)*frame.SlotBytes(maxBytes), pageBytes)
}

// Traits implements backend.Backend.
func (t *Transport) Traits() backend.Traits {
	return backend.Traits{Name: "Socket", Parallel: true, KernelCopies: true}
}

// Bytes implements backend.Backend.
func (t *Transport) Bytes() int { return int(t.bytes.Load()) }

// Link implements backend.Backend.
func (t *Transport) Link(peer, channel int) transport.Link { return t.newLink(peer, channel) }

func (t *Transport) newLink(peer, channel int) *Link {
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
func (t *Transport) PrepareSleep() { t.drowsy.Store(true) }

func (t *Transport) rouse() {
	if t.drowsy.Load() {
		t.drowsy.Store(false)
	}
}

// Settle implements backend.Backend.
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
		if l.memory != nil {
			err = errors.Join(err, memory.Unmap(l.memory))
		}
	}
	t.links = nil
	return err
}
