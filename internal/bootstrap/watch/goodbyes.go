package watch

import (
	"maps"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// In the end every rank says goodbye, and every goodbye crosses every link. So a link carries each distinct final
// status once, and a goodbye is no more than a rank in a list under that status's number.

// gatherTime is how long a rank of a large group collects goodbyes before it passes them on.
const gatherTime = 10 * time.Millisecond

type goodbyes struct {
	statuses [][]byte       // in the order in which this rank has passed them on
	numbers  map[string]int // their indices
	of       []goodbye      // by rank
	pending  []int          // the ranks whose goodbyes are yet to be passed on
}

type goodbye struct {
	status int32
	when   period
}

// period says whether a goodbye came before or after this rank's own. A rank must pass on those that came before.
type period uint8

const (
	unheard period = iota
	beforeOwn
	own
	afterOwn
)

// frames returns the goodbyes of some ranks, which are in ascending order.
func (g *goodbyes) frames(ranks []int) (frames []byte) {
	byStatus := map[int32][]int{}
	for len(ranks) > 0 {
		status, alike := g.of[ranks[0]].status, 1
		for alike < len(ranks) && g.of[ranks[alike]].status == status {
			alike++
		}
		byStatus[status], ranks = append(byStatus[status], ranks[:alike]...), ranks[alike:]
	}
	for _, status := range slices.Sorted(maps.Keys(byStatus)) {
		var e wire.Encoder
		e.Int(int(status))
		e.Ranks(byStatus[status])
		frames = append(frames, wire.Frame(goodbyeFrame, e)...)
	}
	return frames
}

// replay returns all goodbyes so far, for a new link.
func (g *goodbyes) replay() []byte {
	if len(g.statuses) == 0 {
		return nil
	}
	var ranks [afterOwn + 1][]int
	for rank, goodbye := range g.of {
		if goodbye.when != unheard {
			ranks[goodbye.when] = append(ranks[goodbye.when], rank)
		}
	}
	return slices.Concat(g.frames(ranks[beforeOwn]), g.frames(ranks[own]), g.frames(ranks[afterOwn]))
}

// numberOf passes on a final status if it is new.
func (m *Monitor) numberOf(status []byte) int {
	g := &m.goodbyes
	number, known := g.numbers[string(status)]
	if !known {
		number = len(g.statuses)
		g.numbers[string(status)], g.statuses = number, append(g.statuses, append([]byte(nil), status...))
		frame := wire.Frame(statusFrame, status)
		m.history.add(frame)
		m.send(frame, nil)
	}
	return number
}

func (m *Monitor) sayGoodbye(finalStatus []byte) {
	m.passOnGoodbyes()
	m.goodbyes.of[m.Rank] = goodbye{int32(m.numberOf(finalStatus)), own}
	m.send(m.goodbyes.frames([]int{m.Rank}), nil)
}

func (m *Monitor) receiveGoodbyes(l *link, body []byte) error {
	d := wire.NewDecoder(body)
	theirs, ranks := d.Int(len(l.statuses)-1), d.Ranks(m.size)
	if d.Err() != nil {
		return d.Err()
	}
	g, heard := &m.goodbyes, goodbye{int32(l.statuses[theirs]), beforeOwn}
	if m.state >= closing {
		heard.when = afterOwn
	}
	if _, echo := slices.BinarySearch(ranks, m.Rank); echo && m.state == closing {
		m.informed[l.peer] = !m.hasDeparted(l.peer)
		m.repair()
	}
	ranks = slices.DeleteFunc(ranks, func(rank int) bool { return rank == m.Rank || m.hasDeparted(rank) })
	if len(ranks) == 0 {
		return nil
	}
	urgent := !m.Large
	for _, rank := range ranks {
		g.of[rank], urgent = heard, urgent || m.neighbours[rank] != nil // which waits for the echo
		m.deliver(Departure{Rank: rank, Closed: true, FinalStatus: g.statuses[heard.status]})
	}
	waiting := len(g.pending) > 0
	if g.pending = append(g.pending, ranks...); urgent {
		m.passOnGoodbyes()
	} else if !waiting {
		time.AfterFunc(gatherTime, func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.passOnGoodbyes()
		})
	}
	for _, rank := range ranks {
		m.dismiss(rank)
	}
	m.repair()
	return nil
}

// passOnGoodbyes must precede any other news, which would otherwise overtake them.
func (m *Monitor) passOnGoodbyes() {
	if g := &m.goodbyes; len(g.pending) > 0 {
		slices.Sort(g.pending)
		m.send(g.frames(g.pending), nil)
		g.pending = g.pending[:0]
	}
}
