package backend

import "github.com/shoal/shoal/internal/net/adapter"

// Exposed is memory in which spans may lie.
type Exposed struct {
	adapter.Memory
	// NeedsFlush is as in Slots.
	NeedsFlush bool
}

// Span is where one message leaves from, or arrives.
type Span struct {
	// In may be nil unless the queue is a Registrar.
	In      *Exposed
	Address uintptr
	Bytes   int
}

// Registrar is an outbox or an inbox whose spans must lie in memory that it has registered. Neither method blocks, and
// each is called again until it reports true. Meanwhile the queue's backend does the work.
type Registrar interface {
	// Register reports an error, and true, if the adapter will not take the memory. The queue goes on working.
	Register(memory *Exposed) (answered bool, refusal error)
	// Deregister may follow when no message uses the memory, or without Register. If one does, as after its peer has
	// left, the queue stops for good.
	Deregister(memory *Exposed) (done bool)
}
