package tcp

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/plan"
)

const noSocket = -1

// Link implements transport.Link on one stream.
type Link struct {
	transport *Transport
	peer      int
	tag       uint64
	// name is that of the latest connection, once there is one.
	name atomic.Pointer[string]

	// These belong to the goroutine that polls.
	started bool
	memory  []byte // the backlog's slots, then the decoder's
	in      frame.Decoder
	heard   bool // the peer has sent something
	listed  bool // in Transport.backlogged
	// readable is the socket while it is open and has not ended, and otherwise noSocket. Whoever reads it holds reading,
	// which comes after mu.
	readable atomic.Int32
	reading  sync.Mutex
	// These count bytes over all of the link's connections.
	sent, received atomic.Uint64
	idleness

	mu    sync.Mutex
	phase phase
	// generation counts the connections that were closed while idle.
	generation uint64
	socket     int
	sockets    []int // all that have yet to be closed
	local      bool  // the socket is a Unix socket
	interest   uint32
	out        backlog
	// parting says that this rank has dialled out of turn, and mute that writes have failed.
	parting, mute, stopped bool
}

// ready reports whether the link has its memory. The first call starts the connection.
func (l *Link) ready() bool {
	if !l.started {
		l.start()
	}
	return l.memory != nil
}

func (l *Link) start() {
	t := l.transport
	l.started = true
	mapped, err := memory.MapPrivate(LinkBytes(t.MaxBytes))
	if err != nil {
		t.Broken(l.peer, err)
		return
	}
	l.memory, l.in = mapped, frame.NewDecoder(frame.Slot(mapped, plan.Depth, t.MaxBytes))
	for i := range l.out.slots {
		l.out.slots[i] = frame.Slot(mapped, i, t.MaxBytes)
	}
	t.bytes.Add(int64(len(mapped)))
	t.links = append(t.links, l)
	t.connecting.Go(l.connect)
}

func (l *Link) broken(cause error) {
	if name := l.name.Load(); name != nil {
		cause = fmt.Errorf("the connection %s: %w", *name, cause)
	}
	l.transport.Broken(l.peer, cause)
}

// watch needs the lock.
func (l *Link) watch(events uint32) {
	if l.phase == open && l.interest&events != events {
		l.interest |= events
		l.transport.Poller.Arm(l.socket, l.interest)
	}
}

// serve is the poller's handler. The doorbell follows it, so a sleeper will ask again for what it needs.
func (l *Link) serve() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.interest = 0
	l.write()
}

func (l *Link) watchForData() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watch(poll.Readable)
}
