// Package transport is the contract between the host engine and whatever moves its bytes.
package transport

import (
	"fmt"
	"time"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
)

// Message describes the next message of a link. Both ends work it out from their own arguments.
type Message struct {
	Signature uint64
	Bytes     int
	Protocol  plan.Protocol
	// OneWay says that the sender may wait for no answer, and so gains from a deeper queue.
	OneWay bool
	// Mutual says that the peer is likely to send as much in return, so that the two gain from sharing slots. It matters
	// only to the sender.
	Mutual bool
}

// Link is a pair of first-in, first-out queues to and from one peer, each of at least plan.Depth
// messages. No method blocks. The engine calls them under its lock.
type Link interface {
	// Reserve returns where the next message may be built, or nil while the queue is full. It may be
	// called again before Send, with the same result.
	Reserve(m *Message) unsafe.Pointer
	// Send queues a message after a successful Reserve. The data is what Reserve returned or any other
	// memory, which is the caller's again when Send returns.
	Send(m *Message, data unsafe.Pointer)
	// Receive returns the next message's data, or nil until it is all there. It may be called again
	// before Release, with the same result. A message with another signature is left in the queue, and
	// reported as a *SignatureError.
	Receive(m *Message) (unsafe.Pointer, error)
	// Release drops the message that Receive returned.
	Release()
}

// DirectLink is a Link that spares copies: it sends straight from any memory, and can receive into it.
type DirectLink interface {
	Link
	// ReceiveInto is Receive straight into the caller's memory, which it writes only during the call. It
	// reports whether the data is all there, and must be given the same dst until Release.
	ReceiveInto(m *Message, dst unsafe.Pointer) (bool, error)
}

// Transport holds a rank's links. Only Interrupt and Sleep may be called without the engine's lock.
type Transport interface {
	// Link returns one of the independent links to a peer.
	Link(peer, channel int) Link
	// Flush makes sure that peers notice everything sent and released so far.
	Flush()
	// PrepareSleep starts watching for news. The caller must poll its links once more before Sleep,
	// and start over if any of them moves.
	PrepareSleep()
	// Sleep returns when a link may have changed since PrepareSleep, on Interrupt, or after the limit.
	Sleep(limit time.Duration)
	// Interrupt ends every Sleep.
	Interrupt()
}

// SignatureError reports a message that belongs to another call than the receiver's.
type SignatureError struct{ Got, Want uint64 }

func (e *SignatureError) Error() string {
	return fmt.Sprintf("message has signature %#x, not %#x", e.Got, e.Want)
}
