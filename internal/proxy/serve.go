package proxy

import (
	"sync"
	"time"

	"github.com/shoal/shoal/internal/net/poll"
)

const (
	// scanWidth is how many relays a spinning thread looks at in a pass, besides those that were active lately.
	scanWidth = 64
	// lingerPasses is how long an idle relay counts as active.
	lingerPasses = 1024
)

// server is one thread's view of the relays. Threads share them all: each serves any that is due and not taken.
type server struct {
	*Proxy
	// active has the indices of the relays whose linger is not zero.
	active []int
	linger []uint16
	cursor int
}

// pass serves the active relays, and looks for more among so many others.
func (s *server) pass(width int) (moved progress) {
	relays := *s.relays.Load()
	if len(s.linger) < len(relays) {
		s.linger = append(s.linger, make([]uint16, len(relays)-len(s.linger))...)
		s.active = append(make([]int, 0, len(relays)), s.active...)
	}
	for range min(width, len(relays)) {
		if s.cursor++; s.cursor >= len(relays) {
			s.cursor = 0
		}
		if s.linger[s.cursor] == 0 && relays[s.cursor].due() {
			s.linger[s.cursor], s.active = lingerPasses, append(s.active, s.cursor)
		}
	}
	kept := s.active[:0]
	for _, i := range s.active {
		if s.linger[i]--; relays[i].due() {
			s.linger[i], moved = lingerPasses, max(moved, s.serve(relays[i]))
		}
		if s.linger[i] > 0 {
			kept = append(kept, i)
		}
	}
	s.active = kept
	return moved
}

func (s *server) serve(r *relay) (moved progress) {
	if !r.mu.TryLock() {
		return none
	}
	defer r.mu.Unlock()
	// Help is called before the copy, which is when the other relays would wait.
	if moved = r.post(); moved == bulk {
		s.summon()
	}
	moved = max(moved, r.credit())
	delivered := r.deliver()
	if delivered == bulk {
		s.summon()
	}
	return max(moved, delivered)
}

// summon wakes helpers until there is a thread for each active relay.
func (s *server) summon() {
	for int(s.helping.Load())+1 < min(s.threads, len(s.active)) {
		select {
		case s.summons <- struct{}{}:
			s.helping.Add(1)
		default:
			return
		}
	}
}

func (p *Proxy) ended() bool { return p.stopping.Load() || p.Monitor.Err() != nil }

func (p *Proxy) spinner() poll.Spinner {
	return poll.Spinner{Crowded: p.Network.Processors() <= p.threads}
}

// help is a helper's thread. It is awake only while bulky messages flow.
func (p *Proxy) help(dismissed <-chan struct{}) {
	s, spinner := server{Proxy: p}, p.spinner()
	for {
		select {
		case <-p.summons:
		case <-dismissed:
			return
		}
		for lastWork := time.Now(); time.Since(lastWork) < spinTime && !p.ended(); {
			switch s.pass(scanWidth) {
			case bulk:
				lastWork = time.Now()
			case none:
				spinner.Rest()
			}
		}
		p.helping.Add(-1)
	}
}

// lead is the proxy's first thread, and over RDMA its only one.
func (p *Proxy) lead() {
	if p.Network.Traits().CallsDriver {
		unbind, err := p.Heap.Device.BindThread()
		if err != nil {
			_ = p.Monitor.Fail(err)
			return
		}
		defer unbind()
	}
	var helpers sync.WaitGroup
	dismissed := make(chan struct{})
	for range p.threads - 1 {
		helpers.Go(func() { p.help(dismissed) })
	}
	p.serveUntilEnd()
	close(dismissed)
	if helpers.Wait(); p.Monitor.Err() == nil {
		for _, r := range *p.relays.Load() {
			r.mu.Lock()
			r.post()
			r.credit()
			r.mu.Unlock()
		}
	}
}

func (p *Proxy) serveUntilEnd() {
	s := server{Proxy: p}
	p.pace(p.spinner(), p, func(naps, sleeps bool) bool {
		width := scanWidth
		if naps {
			width = len(*p.relays.Load())
		}
		if sleeps {
			p.Network.PrepareSleep()
		}
		moved := s.pass(width)
		p.Network.Flush()
		return moved != none || naps && p.helping.Load() > 0
	})
}
