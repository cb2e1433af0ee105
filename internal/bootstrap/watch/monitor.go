// Package watch notices that a rank is gone and tells the others.
//
// Each rank keeps links to the next few ranks that remain, and to those 8, 16, 32... places on. News floods the links, and a
// new link first repeats all old news, so whoever hears something has heard all that its sender knew before. All ranks may
// say goodbye, or announce a fault, at once. So goodbyes are passed on in batches, and only the first few announcements of a
// topic are passed on.
//
// A link is a stream in a trunk. So whatever the number of groups, a process pings another once, looks at it once, and holds
// one lifeline to it.
//
// A neighbour is gone when its process ends, or when it leaves a ping unanswered for too long and its host does not answer
// either. A TCP link that ends by itself may have been reset on the way, so it is made again. A rank that refuses a new link
// is harder to judge: it may have said a goodbye that is still on its way. So a rank that closes keeps listening until the
// nearest remaining rank before it has heard the goodbye, and only that rank may read a refusal as a death.
package watch

import (
	"container/list"
	"context"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/trunk"
)

// flushTime bounds the wait for a link whose peer has stopped reading.
const flushTime = 200 * time.Millisecond

// Options describe a group to a Monitor.
type Options struct {
	Rank        int
	Processes   []Process     // by rank; the zero value for a rank on another machine
	PeerTimeout time.Duration // 0 means never
	// GivesUpStopped applies PeerTimeout to a rank whose host still answers.
	GivesUpStopped bool
	// Large delays goodbyes a little, to pass on many at a time.
	Large bool
	Log   *slog.Logger
	// DialLink and DialLifeline reach the peer's ServeLink and ServeLifeline.
	DialLink     func(ctx context.Context, peer int) (*trunk.Stream, error)
	DialLifeline func(ctx context.Context, peer int, number uint64) (net.Conn, error)
	// StationOf is the same for the ranks of one process, in any group with the same secret.
	StationOf func(rank int) string
}

// Monitor is one rank's part in watching a group.
type Monitor struct {
	Options
	size          int
	departures    chan Departure
	announcements chan []byte
	changed       chan struct{} // wakes Start and Close
	ctx           context.Context
	cancel        context.CancelFunc
	running       sync.WaitGroup
	stopHeartbeat func()

	mu         sync.Mutex
	state      state
	neighbours map[int]*neighbour
	departed   []bool                // by rank, like refused
	refused    []bool                // ranks that no longer listen, for a reason not yet known
	informed   map[int]bool          // ranks that have heard this rank's goodbye
	waiters    map[int]chan struct{} // see Gone
	lifelines  map[int]func()        // each lets go of the lifeline that a rank holds to this one
	announced  map[int]uint64        // the last number from each origin
	topics     map[int]int           // how many announcements have been passed on
	listeners  list.List             // of func(rank int); see Notify
	history    history
	goodbyes   goodbyes
	gossip     []byte // the latest
	gossipFrom int
}

type state int

const (
	starting state = iota // accepts links but makes none
	watching
	closing
	stopped // closed, or given up by the others
)

// New returns a monitor that accepts links. Start makes it dial its own.
func New(options Options) *Monitor {
	size := len(options.Processes)
	m := &Monitor{
		Options: options, size: size, stopHeartbeat: func() {},
		departures: make(chan Departure, size), announcements: make(chan []byte, 2*keptAnnouncements),
		changed:    make(chan struct{}, 1),
		neighbours: map[int]*neighbour{}, departed: make([]bool, size), refused: make([]bool, size), informed: map[int]bool{},
		waiters: map[int]chan struct{}{}, lifelines: map[int]func(){}, announced: map[int]uint64{}, topics: map[int]int{},
		goodbyes: goodbyes{numbers: map[string]int{}, of: make([]goodbye, size)},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Start links this rank to its neighbours. It waits for them only while they are prompt.
func (m *Monitor) Start() {
	m.update(func() {
		if m.state == starting {
			m.state = watching
		}
	})
	if interval := m.heartbeatInterval(); interval > 0 {
		m.stopHeartbeat = heartbeats.Every(interval, func() { m.heartbeat(interval) })
	}
	m.settle(func() bool {
		for _, n := range m.neighbours {
			if !n.settled() {
				return false
			}
		}
		return true
	})
}

// Departures delivers each departure once. Close closes it.
func (m *Monitor) Departures() <-chan Departure { return m.departures }

// Announcements delivers other ranks' announcements, and drops them when it is full. Close closes it.
func (m *Monitor) Announcements() <-chan []byte { return m.announcements }

// Announce sends a message of up to MaxMessage bytes to the other ranks. Each gets only the first few of a topic.
func (m *Monitor) Announce(topic int, message []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state < closing {
		m.passOn(announcement{m.Rank, m.announced[m.Rank] + 1, topic, string(message)}, nil)
	}
}

// passOn reports whether the announcement is news.
func (m *Monitor) passOn(a announcement, from *link) bool {
	if a.number <= m.announced[a.origin] || m.topics[a.topic] >= mostOfATopic {
		return false
	}
	m.announced[a.origin] = a.number
	m.topics[a.topic]++
	m.flood(a.frame(), from)
	return true
}

// Flush waits until the news so far would outlive this process, or for flushTime.
func (m *Monitor) Flush() {
	var pending []<-chan struct{}
	m.mu.Lock()
	m.passOnGoodbyes()
	for _, n := range m.neighbours {
		for _, l := range n.links {
			pending = append(pending, l.out.Flushed())
		}
	}
	m.mu.Unlock()
	overdue := time.After(flushTime)
	for _, flushed := range pending {
		select {
		case <-flushed:
		case <-overdue:
			return
		}
	}
}

// Gossip sends a message to the next rank that remains. It reports false if the link is not ready.
func (m *Monitor) Gossip(message []byte) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for distance := 1; distance < m.size; distance++ {
		if next := (m.Rank + distance) % m.size; !m.hasDeparted(next) {
			n := m.neighbours[next]
			return n != nil && len(n.links) > 0 && n.links[0].out.Offer(gossipFrame, message)
		}
	}
	return true
}

// HasGossip reports whether TakeGossip has anything to take.
func (m *Monitor) HasGossip() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.gossip) > 0
}

// TakeGossip moves the latest gossip into the buffer. It reports false if none has come since it last did.
func (m *Monitor) TakeGossip(into []byte) (from int, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	ok = copy(into, m.gossip) > 0
	m.gossip = m.gossip[:0]
	return m.gossipFrom, ok
}

// Gone returns a channel that is closed once the rank has departed.
func (m *Monitor) Gone(rank int) <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiters[rank] == nil {
		m.waiters[rank] = make(chan struct{})
		if m.hasDeparted(rank) {
			close(m.waiters[rank])
		}
	}
	return m.waiters[rank]
}

// Notify calls a function for each rank that has departed or does so, until stop is called. The function must not block
// or use the monitor.
func (m *Monitor) Notify(listener func(rank int)) (stop func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for rank, departed := range m.departed {
		if departed {
			listener(rank)
		}
	}
	entry := m.listeners.PushBack(listener)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.listeners.Remove(entry)
	}
}

// Close says goodbye and frees everything. It must be called once, while links are still being accepted.
func (m *Monitor) Close(finalStatus []byte) {
	m.update(func() {
		if m.state < closing {
			m.state = closing
			m.sayGoodbye(finalStatus)
		}
	})
	// Neighbours hang up once they have read the goodbye. Closing sooner could reset it out of the network.
	m.settle(func() bool {
		for _, n := range m.neighbours {
			if len(n.links) > 0 {
				return m.state == stopped
			}
		}
		return len(m.wanted()) == 0
	})
	m.mu.Lock()
	m.state = stopped
	for _, release := range m.lifelines {
		release()
	}
	clear(m.lifelines)
	m.mu.Unlock()
	m.cancel()
	m.stopHeartbeat()
	m.running.Wait()
	close(m.departures)
	close(m.announcements)
}

// settle waits until done holds, or until nothing has changed for half a second. Time counts for a tenth while
// this process is itself kept waiting for a core, because then the others probably are too.
func (m *Monitor) settle(done func() bool) {
	const quietTime, step, prompt = 500 * time.Millisecond, 50 * time.Millisecond, 5 * time.Millisecond
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	// Dials that fail again and again are changes too, so only a limit on the whole makes sure of an end.
	const limit = 10 * time.Second
	start := time.Now()
	for idle := time.Duration(0); idle < quietTime && time.Since(start) < limit; {
		m.mu.Lock()
		finished := done()
		m.mu.Unlock()
		if finished {
			return
		}
		select {
		case <-m.changed:
			idle = 0
		case due := <-ticker.C:
			runtime.Gosched() // a timer's goroutine jumps the queue
			if time.Since(due) < prompt {
				idle += step
			} else {
				idle += step / 10
			}
		}
	}
}

// update makes a change under the lock, and then draws the consequences.
func (m *Monitor) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	m.repair()
}

func (m *Monitor) hasDeparted(rank int) bool { return m.departed[rank] }

// conclude records a departure on this rank's own evidence. Links end for other reasons once it is closing.
func (m *Monitor) conclude(d Departure) {
	if m.state < closing {
		m.record(d, nil)
	}
}

// record delivers and passes on a departure without a goodbye, unless it is old news.
func (m *Monitor) record(d Departure, from *link) {
	if m.hasDeparted(d.Rank) {
		return
	}
	m.flood(d.frame(), from)
	m.deliver(d)
	if d.Rank == m.Rank {
		m.state = stopped
		for rank := range m.neighbours {
			m.dismiss(rank)
		}
	}
	m.dismiss(d.Rank)
}

func (m *Monitor) deliver(d Departure) {
	m.departed[d.Rank] = true
	m.departures <- d
	if waiter := m.waiters[d.Rank]; waiter != nil {
		close(waiter)
	}
	for entry := m.listeners.Front(); entry != nil; entry = entry.Next() {
		entry.Value.(func(int))(d.Rank)
	}
}

func (m *Monitor) flood(frame []byte, except *link) {
	m.passOnGoodbyes()
	m.history.add(frame)
	m.send(frame, except)
}

func (m *Monitor) send(frame []byte, except *link) {
	for _, n := range m.neighbours {
		for _, l := range n.links {
			if l != except {
				l.out.Send(frame)
			}
		}
	}
}
