package tcp

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/pulse"
)

const (
	// keptDescriptors is what a process's idle connections may hold. A job with few communicators closes none.
	keptDescriptors = 128
	surveyTick      = time.Second
)

// connected has the process's transports that have made a connection.
var connected struct {
	// joining orders the starts and stops of the survey, which cannot happen under mu.
	joining sync.Mutex
	pulse   pulse.Set
	stop    func()

	mu  sync.Mutex
	all []*Transport
}

// idleness is what the survey remembers of a link.
type idleness struct {
	// moved is the bytes that had crossed at the last survey, and ticks how many surveys have found no more.
	moved uint64
	ticks int
	// tries counts the attempts to close it since bytes last crossed. Each doubles the wait for the next, since data
	// that nobody receives defeats them all.
	tries int
}

func (t *Transport) joinSurvey() {
	c := &connected
	c.joining.Lock()
	defer c.joining.Unlock()
	if c.stop == nil {
		c.stop = c.pulse.Every(surveyTick, survey)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.all = append(c.all, t)
}

func (t *Transport) leaveSurvey() {
	c := &connected
	c.joining.Lock()
	defer c.joining.Unlock()
	c.mu.Lock()
	c.all = slices.DeleteFunc(c.all, func(other *Transport) bool { return other == t })
	last := len(c.all) == 0
	if c.mu.Unlock(); last && c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

// survey keeps the idle connections of the transports that were used last, and starts to close the others.
func survey() {
	c := &connected
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.all {
		t.findIdle()
	}
	slices.SortStableFunc(c.all, func(a, b *Transport) int { return cmp.Compare(a.idleTicks, b.idleTicks) })
	room := keptDescriptors
	for _, t := range c.all {
		if len(t.idle) == 0 {
			continue
		}
		if room -= len(t.idle) + 1; room < 0 { // the poller has one too
			t.startClosing()
		}
	}
}

// findIdle takes no link's lock, which a rank that is at work would notice.
func (t *Transport) findIdle() {
	t.tables.Lock()
	defer t.tables.Unlock()
	t.idle, t.idleTicks = t.idle[:0], t.idleTicks+1
	for _, l := range t.byName {
		if l.ticks++; l.moved != l.sent.Load()+l.received.Load() {
			l.idleness, t.idleTicks = idleness{moved: l.sent.Load() + l.received.Load()}, 0
		}
		if l.readable.Load() != noSocket && t.isIdle(l.ticks) {
			t.idle = append(t.idle, l)
		}
	}
}

func (t *Transport) isIdle(ticks int) bool {
	return t.Config.SocketIdleTime > 0 && time.Duration(ticks)*surveyTick >= t.Config.SocketIdleTime
}

func (t *Transport) startClosing() {
	if t.closing.Load() {
		return
	}
	byPeer := map[int][]*Link{}
	for _, l := range t.idle {
		if t.isIdle(l.ticks >> l.tries) {
			byPeer[l.peer], l.tries = append(byPeer[l.peer], l), l.tries+1
		}
	}
	if len(byPeer) == 0 {
		return
	}
	t.closing.Store(true)
	t.connecting.Go(func() {
		defer t.closing.Store(false)
		for peer, links := range byPeer {
			t.proposeClosing(peer, links)
		}
	})
}
