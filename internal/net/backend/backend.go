// Package backend is the contract between package net and what carries its frames: TCP, UCX or a network of adapters.
//
// The host engine uses links, which own their memory. The proxy uses outboxes and inboxes, which work in the kernels'
// slots. Both carry the same frames, so the two ends of a channel need not be of one kind.
package backend

import (
	"context"
	"os"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/net/poll"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// Options describes a rank to its backend.
type Options struct {
	Group  *bootstrap.Group
	Config *config.Config
	Poller *poll.Poller
	// FirstTag starts the range of the group's tags that the backend may use: two for each channel.
	FirstTag uint64
	// Channels is the number of channels to each peer, and MaxBytes the most data in a link's frame.
	Channels, MaxBytes int
	// Proxied says that the rank uses no links, and Crowded that it has no processor to spare for spinning.
	Proxied, Crowded bool
	// Broken is told of each connection that stops working, even if the peer has merely left. Failed is told of a
	// fault that is this rank's alone. Neither blocks.
	Broken func(peer int, err error)
	Failed func(err error)
}

// Traits is what a backend says of itself.
type Traits struct {
	// Name is what NCCL's log would call it.
	Name string
	// Adapter is the one in use, and Index its place among the network's. They are zero where the backend chooses.
	Adapter adapter.Properties
	Index   int
	// Adapters lists all of the network's.
	Adapters []adapter.Properties
	// Parallel says that different channels may be served by different goroutines at once.
	Parallel bool
	// CallsDriver says that it takes a GPU's addresses as they are, and calls the driver while it moves data.
	CallsDriver bool
	// KernelCopies says that only system calls touch a span, so a span in memory that has been freed is an error and not a
	// crash.
	KernelCopies bool
}

// Queues is the part of a backend that the proxy uses. It may call these while it serves earlier queues.
type Queues interface {
	Traits() Traits
	// Outbox and Inbox start to connect one direction of a channel. Call each once for it. The slots are in use until
	// Close.
	Outbox(peer, channel int, slots Slots) Outbox
	Inbox(peer, channel int, slots Slots) Inbox
	// Connected returns once no more calls to a GPU's driver are needed to connect those. It may wait for the peers'
	// processes, but not for their calls.
	Connected(ctx context.Context) error
	// Run calls the proxy's loop on the thread that suits the backend. The loop must keep calling Flush.
	Run(loop func())
}

// Railed is a backend that can send through other adapters than its own.
type Railed interface {
	// SendThrough takes the index of the adapter for each peer. It holds for the connections that have yet to be begun,
	// which a peer may do before this rank has any slots for them.
	SendThrough(adapterFor func(peer int) int)
}

// Driven is a backend that may move data only during the proxy's calls of Flush.
type Driven interface {
	// NeedsFlush reports whether those must go on. When that becomes true, the poller is interrupted.
	NeedsFlush() bool
}

// Backend is used by one goroutine at a time, apart from its Queues and Bytes.
type Backend interface {
	Queues
	// Link returns a link that costs nothing until it is used. Call it once for a peer and channel.
	Link(peer, channel int) transport.Link
	// Bytes returns the memory that the backend holds for the links in use.
	Bytes() int
	// Flush and PrepareSleep are those of transport.Transport.
	Flush()
	PrepareSleep()
	// Settle is a step towards closing. It returns the peers that do not yet have all that was sent, and drops what
	// they send, since they may be closing too.
	Settle() (waiting []int)
	// Stop ends all work in the background. The poller is closed next, and then the backend.
	Stop()
	Close() error
}

// FirstCount returns the number of the first message of an outbox or inbox. The numbers wrap.
func FirstCount() uint32 { return uint32(call.FirstCount) }

// Slots is the memory of plan.Depth messages.
type Slots struct {
	Address   uintptr
	SlotBytes int
	// Memory contains them. File is nil unless it holds Memory's descriptor, and the backend closes it.
	Memory adapter.Memory
	File   *os.File
	// NeedsFlush says that a GPU may not see what an adapter has received until that is flushed.
	NeedsFlush bool
	// Instead may be nil. Connected calls it for other slots, if the adapter has refused to register these.
	Instead func(refusal error) (Slots, error)
	// Spans, unless nil, replaces the fixed slots: each message has a place of its own, which is set before it is sent or
	// its slot released. An inbox then starts with no slot, as if plan.Depth messages before the first were still held.
	Spans *[plan.Depth]Span
}

// HostSlots describes slots in host memory outside the Go heap.
func HostSlots(address uintptr, slotBytes int) Slots {
	return Slots{Address: address, SlotBytes: slotBytes, Memory: adapter.Memory{Address: address, Bytes: plan.Depth * slotBytes}}
}

// At returns the slot of a message.
func (s *Slots) At(number uint32) uintptr {
	if s.Spans != nil {
		return s.Span(number).Address
	}
	return s.Address + uintptr(int(number%plan.Depth)*s.SlotBytes)
}

// Room returns the length of that slot.
func (s *Slots) Room(number uint32) int {
	if s.Spans != nil {
		return s.Span(number).Bytes
	}
	return s.SlotBytes
}

// Span returns the span of a message.
func (s *Slots) Span(number uint32) *Span { return &s.Spans[number%plan.Depth] }

// Outbox sends messages from their slots. No method blocks.
type Outbox interface {
	// Send queues the next message, whose slot stays the outbox's until Sent is past it.
	Send(signature uint64, bytes int)
	// Sent moves what it can, and returns the number of the first message that has not left its slot.
	Sent() uint32
}

// Inbox receives messages into their slots.
type Inbox interface {
	// Receive takes back the slots of the messages before released. It then returns the next message, if all of it is
	// there. It does not block.
	Receive(released uint32) (header frame.Header, ok bool)
}
