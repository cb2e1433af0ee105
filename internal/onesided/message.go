package onesided

import (
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/plan"
)

// An origin has two channels to each target. Messages go over the first. One that announces more than inlineBytes is
// paired with the next frame of the second, which goes from the origin's memory straight into the window.
const (
	messageChannel = iota
	dataChannel
	// Channels and PieceBytes are for the options of an agent's network.
	Channels
	PieceBytes = 512 << 10

	// Up to inlineBytes, two copies cost less than a second frame.
	inlineBytes = 16 << 10
	// messageRoom keeps the data behind a message aligned.
	messageRoom = 64
	slotBytes   = messageRoom + inlineBytes
)

// NoCounter is the counter of a put that has no signal.
const NoCounter = -1

// message is one piece of a put. Every supported machine is little-endian.
type message struct {
	Window, Offset, Bytes int64
	// Counter is signalled once the data has landed.
	Counter int32
	Flags   uint32
	// Confirmed, unless zero, makes the message an answer to so many that asked for one. It then says nothing else.
	Confirmed uint64
}

// The bits of message.Flags.
const (
	// apart says that the data comes over the data channel.
	apart = 1 << iota
	// confirm asks for an answer once the data has landed.
	confirm
)

func messageAt(slot uintptr) *message { return (*message)(memory.Pointer(slot)) }

func addressOf(mapped []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(mapped))) }

// lane is one end of a data channel. The frames from finished up to posted are under way.
type lane struct {
	slots            backend.Slots
	posted, finished uint32
	// registrar is nil where the network takes any memory.
	registrar backend.Registrar
	// bounce has a piece for each span, for memory that the network cannot reach. It is mapped at its first use.
	bounce backend.Exposed
	// users has the window that each span lies in, or is bound for. It may be nil.
	users [plan.Depth]*exposure
}

func newLane() lane {
	first := backend.FirstCount()
	return lane{slots: backend.Slots{Spans: new([plan.Depth]backend.Span)}, posted: first, finished: first}
}

func (l *lane) full() bool { return l.posted-l.finished == plan.Depth }

// reaches reports whether the network moves data straight from or to a window. It may not know yet.
func (l *lane) reaches(a *Agent, e *exposure) (reaches, known bool) {
	if e == nil || e.Exposed == nil || l.registrar == nil {
		return e != nil && e.Exposed != nil, true
	}
	known, refusal := l.registrar.Register(e.Exposed)
	if refusal != nil && !e.refused {
		e.refused = true
		a.Log.Warn("puts on a window are copied, which is slower, because the adapter cannot register it: " + refusal.Error())
	}
	return known && refusal == nil, known
}

// nextBounce returns the room for the next frame, unless the network is not yet ready for it.
func (l *lane) nextBounce(a *Agent, bytes int) (_ backend.Span, ready bool) {
	if l.bounce.Address == 0 {
		if l.bounce.Address, l.bounce.Bytes = a.allocate(plan.Depth*PieceBytes), plan.Depth*PieceBytes; l.bounce.Address == 0 {
			return backend.Span{}, false
		}
	}
	if l.registrar != nil {
		known, refusal := l.registrar.Register(&l.bounce)
		if refusal != nil {
			a.fail(refusal)
		}
		if !known || refusal != nil {
			return backend.Span{}, false
		}
	}
	return backend.Span{In: &l.bounce, Address: l.bounce.Address + uintptr(l.posted%plan.Depth)*PieceBytes, Bytes: bytes}, true
}

func (l *lane) post(span backend.Span, user *exposure) {
	*l.slots.Span(l.posted), l.users[l.posted%plan.Depth] = span, user
	l.posted++
}

// holds reports whether a frame that is under way needs the window.
func (l *lane) holds(e *exposure) bool {
	for number := l.finished; number != l.posted; number++ {
		if l.users[number%plan.Depth] == e {
			return true
		}
	}
	return false
}

func (l *lane) deregister(e *exposure) (done bool) {
	return l.registrar == nil || e.Exposed == nil || l.registrar.Deregister(e.Exposed)
}
