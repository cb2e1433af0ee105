package host

import (
	"context"
	"fmt"
	"slices"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
)

// matcher pairs tagged sends with receives. As in MPI, a message goes to the earliest posted receive that it fits,
// and a receive takes the earliest unexpected message that fits it. tagged_link.go has the protocol.
type matcher struct {
	engine *Engine
	peers  map[int]*taggedLink
	// linked lists the same links, and turn is the one to poll first, so that no peer can starve the others.
	linked []*taggedLink
	turn   int
	// open holds the tasks that have not ended, and posted those of the receives that have no message yet.
	open, posted []*Task
	fromAnyRank  int // how many of posted
	unexpected   []arrival
	spare        [][]byte
}

// taggedRun is a tagged send or receive.
type taggedRun struct {
	place int // in matcher.open
	// peer is call.AnyRank until a receive has its message, and bytes that message's length.
	peer, bytes int
	// waiters counts the goroutines that wait for the task, and deadlines those of them that have one.
	waiters, deadlines int
}

// arrival is a message that has come, or been offered.
type arrival struct {
	envelope
	from *taggedLink // nil if this rank sent it
	data []byte      // of an eager message
	send *Task       // if this rank sent it
}

// maxSpareBuffers bounds the buffers that are kept for later unexpected messages.
const maxSpareBuffers = 16

func (m *matcher) link(peer int) *taggedLink {
	if m.peers[peer] == nil {
		if m.peers == nil {
			m.peers = map[int]*taggedLink{}
		}
		m.peers[peer] = &taggedLink{matcher: m, rank: peer, link: m.engine.Transport.Link(peer, transferChannel)}
		m.linked = append(m.linked, m.peers[peer])
	}
	return m.peers[peer]
}

// start does what it can at once, so that a short send needs nobody to wait for it.
func (m *matcher) start(t *Task) {
	e := m.engine
	t.tagged = taggedRun{place: len(m.open), peer: int(t.Root), bytes: t.PartBytes()}
	m.open = append(m.open, t)
	switch {
	case e.Monitor.Err() != nil: // the links may be gone
	case t.Collective == plan.Recv:
		m.post(t)
	case t.tagged.peer == e.Rank:
		m.arrive(arrival{envelope: envelope{tag: t.Tag, bytes: t.tagged.bytes}, send: t})
	default:
		m.link(t.tagged.peer).send(t)
		e.Transport.Flush()
	}
}

func (m *matcher) post(t *Task) {
	if i := slices.IndexFunc(m.unexpected, func(a arrival) bool { return m.fits(&a, t) }); i >= 0 {
		a := m.unexpected[i]
		m.unexpected = slices.Delete(m.unexpected, i, i+1)
		if m.accept(t, &a); a.data != nil && len(m.spare) < maxSpareBuffers {
			m.spare = append(m.spare, a.data)
		}
		return
	}
	m.posted = append(m.posted, t)
	m.countPosted(t, 1)
}

func (m *matcher) countPosted(t *Task, change int) {
	switch e := m.engine; t.tagged.peer {
	case e.Rank:
	case call.AnyRank:
		m.fromAnyRank += change
		for peer := 0; len(m.linked) < e.Size-1; peer++ {
			if peer != e.Rank {
				m.link(peer)
			}
		}
	default:
		m.link(t.tagged.peer).posted += change
	}
}

func (m *matcher) sender(a *arrival) int {
	if a.from == nil {
		return m.engine.Rank
	}
	return a.from.rank
}

func (m *matcher) fits(a *arrival, t *Task) bool {
	return t.Tag == a.tag && (t.tagged.peer == call.AnyRank || t.tagged.peer == m.sender(a))
}

// arrive copies the data of a message that it has to keep.
func (m *matcher) arrive(a arrival) {
	if i := slices.IndexFunc(m.posted, func(t *Task) bool { return m.fits(&a, t) }); i >= 0 {
		t := m.posted[i]
		m.posted = slices.Delete(m.posted, i, i+1)
		m.countPosted(t, -1)
		m.accept(t, &a)
		return
	}
	if a.data != nil {
		var room []byte
		if last := len(m.spare) - 1; last >= 0 {
			room, m.spare = m.spare[last][:0], m.spare[:last]
		}
		a.data = append(room, a.data...)
	}
	m.unexpected = append(m.unexpected, a)
}

func (m *matcher) accept(t *Task, a *arrival) {
	room := t.tagged.bytes
	t.tagged.peer, t.tagged.bytes = m.sender(a), a.bytes
	switch {
	case a.bytes > room:
		m.fail("rank %d sent it %d bytes with tag %d, but its receive has room for %d; give both the same length",
			t.tagged.peer, a.bytes, a.tag, room)
	case a.send != nil:
		copy(bytesOf(&t.Dst), bytesOf(&a.send.Src))
		m.end(a.send)
		m.end(t)
	case a.kind == offer:
		a.from.request(t, a.number)
	default:
		reduce.Copy(at(&t.Dst, 0, a.bytes), unsafe.Pointer(unsafe.SliceData(a.data)), a.bytes)
		a.from.taken += eagerCost(a.bytes)
		m.end(t)
	}
}

func (m *matcher) fail(format string, arguments ...any) {
	_ = m.engine.Monitor.Fail(&fault.Error{Kind: fault.Mismatch, Detail: fmt.Sprintf(format, arguments...)})
}

func (m *matcher) end(t *Task) {
	if t.Source != nil {
		*t.Source = int32(t.tagged.peer)
	}
	last := len(m.open) - 1
	m.open[last].tagged.place = t.tagged.place
	m.open[t.tagged.place], m.open = m.open[last], m.open[:last]
	t.end()
}

func (m *matcher) advance() {
	before := m.engine.moved
	for i := range m.linked {
		l := m.linked[(m.turn+i)%len(m.linked)]
		l.read()
		l.write()
	}
	if m.engine.moved != before {
		m.turn = (m.turn + 1) % len(m.linked)
	}
}

// countWaiter is called with 1 as a wait begins, and with -1 as it ends.
func (r *taggedRun) countWaiter(ctx context.Context, change int) {
	r.waiters += change
	if _, has := ctx.Deadline(); has {
		r.deadlines += change
	}
}

// appendWaits leaves out the tasks that nobody waits for: a program may keep a receive posted for its whole life.
func (m *matcher) appendWaits(waits []health.Wait) []health.Wait {
	e := m.engine
	for _, t := range m.open {
		if t.tagged.waiters == 0 {
			continue
		}
		wait := health.Wait{
			Track: e.tracks()[1], Number: t.number, Shape: t.Pack(), Tag: t.Tag, Peer: t.tagged.peer, Progress: t.progress,
			HasDeadline: t.tagged.deadlines > 0,
		}
		if wait.Peer != call.AnyRank {
			waits = append(waits, wait)
			continue
		}
		// Any rank that is still there would do. If none is, one that has left takes the blame.
		before := len(waits)
		for wait.Peer = 0; wait.Peer < e.Size && len(waits)-before < health.MostAwaited; wait.Peer++ {
			if wait.Peer != e.Rank && !e.Monitor.Departed(wait.Peer) {
				waits = append(waits, wait)
			}
		}
		if wait.Peer = (e.Rank + 1) % e.Size; len(waits) == before {
			waits = append(waits, wait)
		}
	}
	return waits
}
