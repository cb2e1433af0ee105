package watch

import (
	"context"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// successors is how many of the next ranks each rank links to. Four link a group of nine completely.
const successors = 4

const (
	redialPause = 100 * time.Millisecond
	// exitTime is how far the signs of a process's end may trail the end of its links.
	exitTime = 500 * time.Millisecond
)

// neighbour is a rank that this one is linked to, or is dialling.
type neighbour struct {
	ctx     context.Context // ends when it departs
	cancel  context.CancelFunc
	links   []*link // two if both ranks dialled
	dialing bool

	// broken names a link that has ended, until another works or the reason is known.
	broken string

	process *followed // if this process can see it
	// Otherwise it has a lifeline, whose first try is under way, or which has worked at some time.
	lifelinePending, lifelineMade bool
	exited                        bool   // the lifeline has ended as it does when its process ends
	dropLifeline                  func() // so that it is made again
	dropStaleLifeline             func() // the one of the time when a link broke
	unreachable                   bool   // its host has not answered the lifeline's last try

	quiet      time.Duration
	unanswered time.Duration
	pinged     bool
}

func (n *neighbour) heard() { n.quiet, n.unanswered, n.pinged = 0, 0, false }

func (n *neighbour) ping() {
	for _, l := range n.links {
		l.out.Send(ping)
	}
}

// showsLife reports whether the end of the neighbour's process would be seen, and has not been.
func (n *neighbour) showsLife() bool {
	return n.ctx.Err() == nil && (n.process != nil && !n.process.ended() || n.lifelineMade && !n.exited)
}

func (n *neighbour) settled() bool {
	return !n.dialing && !n.lifelinePending && !slices.ContainsFunc(n.links, func(l *link) bool { return !l.current })
}

// Neighbours returns the ranks that a rank dials while none has departed.
func Neighbours(rank, size int) []int {
	return neighboursAmong(rank, size, func(int) bool { return true })
}

func neighboursAmong(rank, size int, remains func(rank int) bool) []int {
	var ranks []int
	distance := 1
	for ; distance < size && len(ranks) < successors; distance++ {
		if next := (rank + distance) % size; remains(next) {
			ranks = append(ranks, next)
		}
	}
	// Shortcuts only make news travel faster, so lost ones are not replaced.
	for jump := 2 * successors; jump <= size/2; jump *= 2 {
		if next := (rank + jump) % size; jump >= distance && remains(next) {
			ranks = append(ranks, next)
		}
	}
	return ranks
}

// wanted returns the ranks that this one needs a link to.
func (m *Monitor) wanted() []int {
	remains := func(rank int) bool { return !m.hasDeparted(rank) && !m.refused[rank] }
	if m.state == watching {
		return neighboursAmong(m.Rank, m.size, remains)
	}
	for distance := 1; m.state == closing && distance < m.size; distance++ {
		if before := (m.Rank + m.size - distance) % m.size; m.informed[before] {
			break
		} else if remains(before) {
			return []int{before}
		}
	}
	return nil
}

// repair judges the ranks that this one is responsible for, and dials the links that it lacks.
func (m *Monitor) repair() {
	for distance := 1; m.state == watching && distance < m.size; distance++ {
		next := (m.Rank + distance) % m.size
		if n := m.neighbours[next]; m.refused[next] && (n == nil || len(n.links) == 0) {
			m.conclude(Departure{Rank: next})
		}
		if !m.hasDeparted(next) {
			break
		}
	}
	wanted := m.wanted()
	for rank, n := range m.neighbours {
		if n.broken != "" && m.state == watching && !m.refused[rank] {
			wanted = append(wanted, rank)
		}
	}
	for _, rank := range wanted {
		if n := m.neighbour(rank); len(n.links) == 0 && !n.dialing {
			n.dialing = true
			m.running.Go(func() { m.dial(rank, n) })
		}
	}
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// neighbour starts to watch a rank, unless it is watched already.
func (m *Monitor) neighbour(rank int) *neighbour {
	if n := m.neighbours[rank]; n != nil {
		return n
	}
	n := &neighbour{dropLifeline: func() {}}
	n.ctx, n.cancel = context.WithCancel(m.ctx)
	m.neighbours[rank] = n
	// A forked child keeps its parent's sockets open, so the end of a process needs a sign of its own.
	switch process := &m.Processes[rank]; {
	case m.state >= closing || m.hasDeparted(rank) || *process == m.Processes[m.Rank]:
	case process.visible(m.Processes[m.Rank]):
		n.process = process.follow()
		m.running.Go(func() {
			if process.awaitEnd(n.ctx) {
				m.update(func() { m.ended(rank, n) })
			}
		})
	default:
		n.lifelinePending = true
		m.running.Go(func() { m.followLifeline(rank, n) })
	}
	return n
}

// dial leaves it to the heartbeat to give up on a rank that neither answers nor refuses.
func (m *Monitor) dial(rank int, n *neighbour) {
	for n.ctx.Err() == nil {
		conn, err := m.DialLink(n.ctx, rank)
		if err == nil {
			m.ServeLink(conn, rank)
			break
		}
		if socket.Refused(err) && n.ctx.Err() == nil {
			m.noteRefusal(rank, n)
			break
		}
		if socket.OutOfDescriptors(err) { // not the peer's fault
			m.update(n.heard)
		}
		sleep(n.ctx, redialPause)
	}
	m.update(func() { n.dialing = false })
}

// noteRefusal blames the connection if a link has ended, but the process is not seen to end soon afterwards.
func (m *Monitor) noteRefusal(rank int, n *neighbour) {
	m.mu.Lock()
	broken := n.broken
	m.mu.Unlock()
	if broken != "" && sleep(n.ctx, exitTime) {
		m.update(func() {
			if !n.showsLife() {
				broken = ""
			}
			m.conclude(Departure{Rank: rank, Connection: broken})
		})
	}
	m.update(func() { m.refused[rank] = true })
}

// sleep reports false if the context ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// dismiss stops watching a rank, once it has been sent what is queued for it.
func (m *Monitor) dismiss(rank int) {
	if release := m.lifelines[rank]; release != nil {
		release()
		delete(m.lifelines, rank)
	}
	n := m.neighbours[rank]
	if n == nil {
		return
	}
	delete(m.neighbours, rank)
	n.cancel()
	for _, l := range n.links {
		l.finish()
	}
}

// ended notes that a neighbour's process is gone. Its links are read to their end first, for a goodbye.
func (m *Monitor) ended(rank int, n *neighbour) {
	m.refused[rank] = true
	n.process = nil
	n.cancel()
	for _, l := range n.links {
		wire.StopReading(l.conn)
	}
	if n.broken != "" && len(n.links) == 0 {
		m.conclude(Departure{Rank: rank})
	}
}
