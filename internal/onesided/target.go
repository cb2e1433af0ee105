package onesided

import (
	"fmt"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/plan"
)

// target is this rank's end of one peer's puts. It finishes the messages in their order.
type target struct {
	*Agent
	peer int

	slots    backend.Slots
	messages backend.Inbox
	// released is the number of the next message, and holding says that it has come.
	released uint32
	holding  bool
	heard    bool // any message

	lane lane
	data backend.Inbox // nil until a long put needs it
	// announced has the message of each frame of the lane, of which those before received have come.
	announced [plan.Depth]message
	received  uint32

	// mark follows the peer's latest write to the sink, and questions counts the answers that wait for it.
	mark, questions uint64
	// signalled says that the latest turn has counted a signal.
	signalled bool
	// abandoned says that a window was closed under a put, after the peer had left.
	abandoned bool
}

func (a *Agent) addTarget(peer int) {
	for _, t := range a.targets {
		if t.peer == peer {
			return
		}
	}
	if address := a.allocate(plan.Depth * slotBytes); address != 0 {
		t := &target{Agent: a, peer: peer, slots: backend.HostSlots(address, slotBytes), lane: newLane()}
		t.released, t.received = backend.FirstCount(), backend.FirstCount()
		t.messages, a.targets = a.Network.Inbox(peer, messageChannel, t.slots), append(a.targets, t)
	}
}

// burst bounds the messages of one turn, so that other peers get theirs.
const burst = 16

func (t *target) advance() (moved bool) {
	for turn := 0; turn < burst && !t.abandoned; turn++ {
		t.signalled = false
		finished := t.finishFrame()
		if !t.takeMessage() && !finished {
			break
		}
		if moved = true; t.signalled { // a waiter should not pay for one more look
			break
		}
	}
	if t.questions > 0 && t.Sink.Landed(t.mark) {
		if o := t.originTo(t.peer); o != nil {
			o.owed, t.questions, moved = o.owed+t.questions, 0, true
			o.list()
		}
	}
	return moved
}

func (t *target) takeMessage() bool {
	slot := t.slots.At(t.released)
	if !t.holding {
		header, ok := t.messages.Receive(t.released)
		if !ok || !t.admit(messageAt(slot), header.Bytes) {
			return false
		}
		t.holding, t.heard = true, true
	}
	switch m := messageAt(slot); {
	case m.Confirmed > 0:
		if o := t.origins[t.peer]; o != nil {
			o.answered += m.Confirmed
		}
	case m.Flags&apart != 0:
		if !t.expect(m) {
			return false
		}
	case t.lane.finished != t.lane.posted || !t.land(m, slot+messageRoom):
		return false
	}
	t.released, t.holding = t.released+1, false
	return true
}

func (t *target) admit(m *message, frameBytes int) bool {
	if err := m.check(frameBytes, t.windowOf(m), t.latest); err != nil {
		t.fail(&fault.Error{Kind: fault.Mismatch, Detail: fmt.Sprintf("rank %d sent it %v; nothing was written", t.peer, err)})
		return false
	}
	return true
}

// check takes the window, which is nil once it has been closed, and the number of the latest.
func (m *message) check(frameBytes int, window *exposure, latest int) error {
	inline := m.Bytes
	if m.Flags&apart != 0 {
		inline = 0
	}
	switch {
	case m.Bytes < 0 || m.Bytes > PieceBytes || int64(frameBytes) != messageRoom+inline || m.Flags&apart != 0 && m.Bytes == 0:
		return fmt.Errorf("a put of %d bytes in a frame of %d", m.Bytes, frameBytes)
	case m.Counter < NoCounter || m.Counter >= call.Counters:
		return fmt.Errorf("a signal for counter %d of %d", m.Counter, call.Counters)
	case m.Bytes == 0:
	case m.Window < 1 || m.Window > int64(latest):
		return fmt.Errorf("a put to window %d of %d", m.Window, latest)
	case window != nil && (m.Offset < 0 || m.Offset > int64(window.Bytes)-m.Bytes):
		return fmt.Errorf("a put of %d bytes at byte %d of a window of %d", m.Bytes, m.Offset, window.Bytes)
	}
	return nil
}

func (t *target) windowOf(m *message) *exposure { return t.windows[int(m.Window)] }

// land gives the sink a message's data, unless there is none or its window is closed, and then its signal.
func (t *target) land(m *message, from uintptr) bool {
	if window := t.windowOf(m); window != nil && from != 0 && m.Bytes > 0 {
		if !t.Sink.Write(window.Address+uintptr(m.Offset), from, int(m.Bytes)) {
			return false
		}
		t.mark = t.Sink.Mark()
	}
	if m.Counter != NoCounter {
		t.Sink.Signal(t.peer, int(m.Counter))
		t.signalled = true
	}
	if m.Flags&confirm != 0 {
		t.questions++
	}
	return true
}

// expect gives the network a place for the data of a message: the window itself, if it can.
func (t *target) expect(m *message) bool {
	l, window := &t.lane, t.windowOf(m)
	if t.data == nil {
		t.data = t.Network.Inbox(t.peer, dataChannel, l.slots)
		l.registrar, _ = t.data.(backend.Registrar)
	}
	if l.full() || t.overlapsEarlier(m) {
		return false
	}
	reaches, known := l.reaches(t.Agent, window)
	if reaches && !t.Sink.Landed(t.mark) { // the adapter could overtake an earlier write
		reaches, known = false, t.Sink.Stalled()
	}
	var span backend.Span
	if reaches {
		span = backend.Span{In: window.Exposed, Address: window.Address + uintptr(m.Offset), Bytes: int(m.Bytes)}
	} else if known {
		span, known = l.nextBounce(t.Agent, int(m.Bytes))
		window = nil
	}
	if known {
		t.announced[l.posted%plan.Depth] = *m
		l.post(span, window)
	}
	return known
}

// overlapsEarlier reports whether a frame under way may write the same bytes. Frames that use several queue pairs land
// in any order, and windows may overlap.
func (t *target) overlapsEarlier(m *message) bool {
	for number := t.lane.finished; number != t.lane.posted; number++ {
		if e := &t.announced[number%plan.Depth]; e.Window != m.Window || e.Offset < m.Offset+m.Bytes && m.Offset < e.Offset+e.Bytes {
			return true
		}
	}
	return false
}

func (t *target) finishFrame() (moved bool) {
	l := &t.lane
	if t.received != l.posted {
		if header, ok := t.data.Receive(l.posted - plan.Depth); ok {
			if want := l.slots.Span(t.received).Bytes; header.Bytes != want {
				t.fail(&fault.Error{Kind: fault.Mismatch, Detail: fmt.Sprintf("rank %d announced %d bytes, but sent %d", t.peer, want, header.Bytes)})
				return false
			}
			t.received, moved = t.received+1, true
		}
	}
	if l.finished == t.received {
		return moved
	}
	var bounced uintptr
	if span := l.slots.Span(l.finished); span.In == &l.bounce {
		bounced = span.Address
	}
	if !t.land(&t.announced[l.finished%plan.Depth], bounced) {
		return moved
	}
	l.finished++
	return true
}
