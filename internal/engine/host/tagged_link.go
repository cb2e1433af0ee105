package host

import (
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/transport"
)

// Tagged messages travel on the link for sends, each behind an envelope:
//
//	sender                                 receiver
//	short:  eager, and its data     ->     copies it to its receive, or keeps it until that is posted
//	long:   offer                   ->     notes it
//	                                <-     request, once a receive has taken the offer
//	        payload, and its slices ->     copies them to that receive
//
// So a receiver can always read past a message that it does not want yet. A rank reads a link for as long as it has
// a task that needs something from that peer, and the slices of a payload have such a task, so none blocks the link
// for good. Payloads come in the order of their requests.
//
// Every envelope says how much eager data its sender's receives have taken. A sender that is eagerBudget ahead of
// that offers even short messages, which bounds what a receiver keeps.

const (
	eagerBudget   = 1 << 20
	maxEagerBytes = 64 << 10
	// No untagged send has these signatures, since no element type has that number.
	envelopeSignature = 0xff << 56
	dataSignature     = 0xfe << 56
)

// eagerCost counts a message's record too, so that empty ones cannot pile up.
func eagerCost(bytes int) uint64 { return uint64(bytes) + 128 }

type envelopeKind uint32

const (
	eager envelopeKind = 1 + iota
	offer
	request
	payload
)

// envelope fits the cache line of a message's header.
type envelope struct {
	kind   envelopeKind
	tag    int32
	bytes  int
	number uint64 // the sender's for the task, in an offer and its request
	taken  uint64
}

var envelopeMessage = transport.Message{Signature: envelopeSignature, Bytes: int(unsafe.Sizeof(envelope{})), Protocol: plan.Simple}

// outgoing is an envelope to write, and the task whose data follows it, if any does.
type outgoing struct {
	envelope
	task *Task
}

// taggedLink is the state of the tagged messages to and from one peer.
type taggedLink struct {
	matcher *matcher
	rank    int
	link    transport.Link
	message transport.Message // here, because links would move a local one to the heap

	out []outgoing
	// announced says that the first envelope of out has gone, and written how much of its data has.
	announced bool
	written   int
	// in has no kind between messages.
	in       envelope
	received int

	// posted counts the receives that name the peer and have no message yet.
	posted int
	// offered holds the sends that wait for a request, and requested the receives that wait for a payload.
	offered, requested []*Task
	// The cost of the eager messages that this rank has sent, that the peer has taken, and that this rank has.
	sent, peerTook, taken uint64
}

func (l *taggedLink) send(t *Task) {
	bytes := t.tagged.bytes
	next := outgoing{envelope{kind: eager, tag: t.Tag, bytes: bytes, number: t.number}, t}
	if bytes <= min(maxEagerBytes, t.engine.SliceBytes[plan.Simple]) && l.sent-l.peerTook+eagerCost(bytes) <= eagerBudget {
		l.sent += eagerCost(bytes)
	} else {
		next.kind, next.task, l.offered = offer, nil, append(l.offered, t)
	}
	l.out = append(l.out, next)
	l.write()
}

func (l *taggedLink) request(t *Task, number uint64) {
	l.requested = append(l.requested, t)
	l.out = append(l.out, outgoing{envelope: envelope{kind: request, number: number}})
}

// slice describes the next message of some data.
func (l *taggedLink) slice(total, offset int) *transport.Message {
	bytes := min(total-offset, l.matcher.engine.SliceBytes[plan.Simple])
	l.message = transport.Message{Signature: dataSignature | uint64(total), Bytes: bytes, Protocol: plan.Simple}
	return &l.message
}

func (l *taggedLink) write() {
	for turn := 0; turn < burst && len(l.out) > 0 && l.writeNext(&l.out[0]); turn++ {
		l.matcher.engine.moved++
		if first := l.out[0]; first.task == nil || l.written == first.bytes {
			l.out, l.announced, l.written = slices.Delete(l.out, 0, 1), false, 0
			if first.task != nil {
				l.matcher.end(first.task)
			}
		}
	}
}

func (l *taggedLink) writeNext(o *outgoing) (wrote bool) {
	if !l.announced {
		if l.announced = l.link.Reserve(&envelopeMessage) != nil; l.announced {
			o.taken = l.taken
			l.link.Send(&envelopeMessage, unsafe.Pointer(&o.envelope))
		}
		return l.announced
	}
	m := l.slice(o.bytes, l.written)
	if l.link.Reserve(m) == nil {
		return false
	}
	o.task.send(l.rank, l.link, m, at(&o.task.Src, l.written, m.Bytes))
	l.written += m.Bytes
	o.task.progress++
	return true
}

func (l *taggedLink) expectsSomething() bool {
	return l.posted+l.matcher.fromAnyRank+len(l.offered)+len(l.requested) > 0
}

func (l *taggedLink) read() {
	for turn := 0; turn < burst && l.expectsSomething() && l.readNext(); turn++ {
		l.matcher.engine.moved++
	}
}

func (l *taggedLink) readNext() (moved bool) {
	switch l.in.kind {
	case eager:
		a := arrival{envelope: l.in, from: l}
		if a.bytes > 0 {
			data := l.receive(l.slice(a.bytes, 0))
			if data == nil {
				return false
			}
			defer l.link.Release()
			a.data = unsafe.Slice((*byte)(data), a.bytes)
		}
		l.matcher.arrive(a)
	case payload:
		t := l.requested[0]
		if l.received < t.tagged.bytes {
			if moved = l.readSlice(t); l.received < t.tagged.bytes {
				return moved
			}
		}
		l.requested, l.received = slices.Delete(l.requested, 0, 1), 0
		l.matcher.end(t)
	default:
		return l.readEnvelope()
	}
	l.in.kind = 0
	return true
}

func (l *taggedLink) readEnvelope() bool {
	data := l.receive(&envelopeMessage)
	if data == nil {
		return false
	}
	in := *(*envelope)(data)
	l.link.Release()
	switch l.peerTook = in.taken; in.kind {
	case offer:
		l.matcher.arrive(arrival{envelope: in, from: l})
	case request:
		i := slices.IndexFunc(l.offered, func(t *Task) bool { return t.number == in.number })
		t := l.offered[i]
		l.offered = slices.Delete(l.offered, i, i+1)
		l.out = append(l.out, outgoing{envelope{kind: payload, bytes: t.tagged.bytes}, t})
	default:
		l.in = in
	}
	return true
}

func (l *taggedLink) readSlice(t *Task) bool {
	m := l.slice(t.tagged.bytes, l.received)
	dst := at(&t.Dst, l.received, m.Bytes)
	if direct, ok := l.link.(transport.DirectLink); ok && m.Bytes >= directBytes {
		if complete, err := direct.ReceiveInto(m, dst); !complete {
			l.reject(err)
			return false
		}
	} else if data := l.receive(m); data != nil {
		t.deliver(dst, data, m.Bytes)
	} else {
		return false
	}
	l.link.Release()
	l.received += m.Bytes
	t.progress++
	return true
}

func (l *taggedLink) receive(m *transport.Message) unsafe.Pointer {
	data, err := l.link.Receive(m)
	l.reject(err)
	return data
}

func (l *taggedLink) reject(err error) {
	if err != nil {
		l.matcher.fail("it uses tags, but rank %d sent without one; give a tag to all sends and receives, or to none", l.rank)
	}
}
