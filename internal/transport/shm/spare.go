package shm

// Filling a slot that the peer has read takes each of its cache lines back from the peer, so a line crosses between
// cores twice for every message. Two ranks that both send can halve that with spare slots, which travel with their
// messages: the receiver takes the lines over as it reads them, and writes a later message of its own there.
//
// The invariant is that each spare is held by one rank, or carries one message that has not been dropped. Only its
// holder writes to it. The header names the spare, so a sender decides alone, and uses the queue's own slot when it
// holds no spare. Headers and flow control are the same either way.
//
//	one rank                                  its peer
//	UseSpare, fills it, Post: gives it up  -> Open, reads it, Drop: holds it
//	Open, reads it, Drop: holds it again   <- UseSpare, fills it, Post

import "unsafe"

// sparesPerQueue lets a rank send one message ahead of the one that it waits for.
const sparesPerQueue = 2

// spares is a rank's view of a link's spare slots. They are numbered from one, and zero stands for none.
type spares struct {
	slots [1 + 2*sparesPerQueue]unsafe.Pointer
	// held is a stack, whose top is the most likely to be in this core's cache.
	held  [2 * sparesPerQueue]uint8
	count uint8
	// outgoing is the spare of the next message to leave, and incoming that of the message which has been opened.
	outgoing, incoming uint8
}

// place numbers the spares alike on both ranks, and gives each rank those that lie in its outgoing queue.
func (s *spares) place(g *Geometry, out, in *queue, lowerRank bool) {
	own, other := uint8(1), uint8(1+sparesPerQueue)
	if !lowerRank {
		own, other = other, own
	}
	for i := range uint8(g.spares) {
		s.slots[own+i], s.slots[other+i] = unsafe.Add(out.spares, int(i)*g.slotBytes), unsafe.Add(in.spares, int(i)*g.slotBytes)
		s.keep(own + i)
	}
}

func (s *spares) keep(spare uint8) {
	s.held[s.count] = spare
	s.count++
}

// UseSpare puts the next message in a spare slot, if this rank holds one. That message must not be inline.
func (l *Link) UseSpare() {
	if s := &l.spares; s.outgoing == 0 && s.count > 0 {
		s.count--
		s.outgoing = s.held[s.count]
	}
}

// InSpare reports whether the message that has been opened lies in a spare slot, which its reader will write next.
func (l *Link) InSpare() bool { return l.spares.incoming != 0 }
