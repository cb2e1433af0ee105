package proxy

import (
	"sync"
	"sync/atomic"

	"github.com/shoal/shoal/internal/engine/gpu/kernels"
	"github.com/shoal/shoal/internal/net/backend"
)

const (
	// A message of bulkBytes takes longer to copy than a thread to wake, and more tend to follow it.
	bulkBytes = 32 << 10
	// eagerPolls is how often the network is asked in vain for the message after a bulky one, before the kernel wants it.
	eagerPolls = 16
)

// relay is the proxy's end of one path. The counts wrap.
type relay struct {
	toKernel, fromKernel *kernels.Fifo
	// rationed is that of its first route, and outlasts a suspension.
	rationed bool

	// mu is held by the thread that serves the relay. Any may read the counts, to see whether there is work.
	mu     sync.Mutex
	outbox backend.Outbox // nil until a call needs it, as is the inbox
	inbox  backend.Inbox
	// The outbox has the messages before forwarded, and the kernel those before delivered. The inbox knows that the
	// kernel has released those before returned.
	forwarded, delivered, returned atomic.Uint32
	eager                          atomic.Int32
	streaming                      bool // the last message that came was bulky
}

func newRelay(toKernel, fromKernel *kernels.Fifo) *relay {
	r, first := &relay{toKernel: toKernel, fromKernel: fromKernel}, backend.FirstCount()
	for _, count := range [...]*atomic.Uint64{&toKernel.Released, &fromKernel.Released, &fromKernel.Wanted} {
		count.Store(uint64(first))
	}
	for _, count := range [...]*atomic.Uint32{&r.forwarded, &r.delivered, &r.returned} {
		count.Store(first)
	}
	return r
}

// due reports whether the relay has anything to ask of the network. It reads only flags.
func (r *relay) due() bool {
	forwarded := r.forwarded.Load()
	_, _, posted := r.fromKernel.Poll(forwarded)
	return posted || uint32(r.toKernel.Released.Load()) != forwarded || r.receives()
}

func (r *relay) receives() bool {
	return int32(uint32(r.fromKernel.Wanted.Load())-r.delivered.Load()) > 0 ||
		uint32(r.fromKernel.Released.Load()) != r.returned.Load() || r.eager.Load() > 0
}

// progress is what serving has moved.
type progress uint8

const (
	none progress = iota
	little
	bulk
)

func progressOf(bytes int) progress {
	if bytes >= bulkBytes {
		return bulk
	}
	return little
}

// post queues what the kernel has published. It needs the lock.
func (r *relay) post() (moved progress) {
	for {
		signature, bytes, ok := r.fromKernel.Poll(r.forwarded.Load())
		if !ok {
			return moved
		}
		r.outbox.Send(signature, bytes)
		r.forwarded.Add(1)
		moved = max(moved, progressOf(bytes))
	}
}

// credit gives the kernel back the slots that have been sent. It needs the lock.
func (r *relay) credit() progress {
	released := uint32(r.toKernel.Released.Load())
	if released == r.forwarded.Load() {
		return none
	}
	sent := r.outbox.Sent()
	if sent == released {
		return none
	}
	r.toKernel.Released.Store(uint64(sent))
	return little
}

// deliver hands the kernel the message that it waits for, and any that stream in behind that one. It needs the lock.
func (r *relay) deliver() (moved progress) {
	for r.receives() {
		released := uint32(r.fromKernel.Released.Load())
		header, ok := r.inbox.Receive(released)
		if ok {
			r.toKernel.Post(r.delivered.Load(), header.Signature)
			r.delivered.Add(1)
			r.streaming, moved = header.Bytes >= bulkBytes, max(moved, progressOf(header.Bytes))
		}
		fresh := released != r.returned.Load()
		if fresh {
			r.returned.Store(released)
		}
		switch {
		case r.streaming && (ok || fresh):
			r.eager.Store(eagerPolls)
		case r.eager.Load() > 0:
			r.eager.Add(-1)
		}
		if !ok {
			break
		}
	}
	return moved
}
