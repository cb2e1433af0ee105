package rdma

import (
	"time"

	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/poll"
)

// A network moves data only while it is called. The rank calls it when it polls, and the pump, a goroutine, when the
// rank does not. A OneThread network is called by the pump alone, and the rank just changes the queues' counts. The
// proxy borrows that pump's thread, so that only one thread spins.
const (
	spinTime    = 2 * time.Millisecond
	shortestNap = 50 * time.Microsecond
	tickTime    = time.Millisecond
	// sweepTime is how often the adapter is checked, and the queues for which nobody waits are served.
	sweepTime = 20 * time.Millisecond
	// The pump sleeps until it is stirred once so many sweeps in a row have found no work.
	lastSweeps = 25
	// lingerPasses keeps an idle queue listed, since it tends to be needed again.
	lingerPasses = 256
)

// need is what a queue needs of the pump.
type need uint8

const (
	nothing need = iota
	// A Sleeper wakes the pump for a completion. A retry needs polling, since nothing says when the network will accept it.
	completion
	retry
)

type pump struct {
	active  []queue
	swept   time.Time
	failed  bool
	sleeper adapter.Sleeper // may be nil
	wake    func()
}

// drive follows a poll by the rank. Changed says that the queue has new work.
func (t *Transport) drive(q queue, changed bool) {
	if !t.oneThread {
		t.mu.Lock()
		q.advance()
		t.mu.Unlock()
		if !t.polled.Load() {
			t.polled.Store(true)
		}
	}
	if changed {
		if t.list(q); t.dozing.Load() {
			t.stir()
		}
	}
}

// list has the pump serve a queue for as long as it needs something.
func (t *Transport) list(q queue) {
	if listed := &q.base().listed; !listed.Load() && !listed.Swap(true) {
		t.tables.Lock()
		t.news = append(t.news, q)
		t.tables.Unlock()
	}
}

// prod is list for any goroutine, when a queue can take a step towards its connection.
func (t *Transport) prod(q queue) {
	t.list(q)
	t.stir()
	t.Poller.Interrupt() // the proxy may be asleep on the pump's thread
}

func (t *Transport) stir() {
	t.keepSweeping()
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

func (t *Transport) keepSweeping() {
	if t.sweepsLeft.Load() != lastSweeps {
		t.sweepsLeft.Store(lastSweeps)
	}
}

// NeedsFlush implements backend.Driven. It leaves out completions: the proxy knows which of those a kernel waits for.
func (t *Transport) NeedsFlush() bool { return t.lent.Load() && t.sweepsLeft.Load() > 0 }

func (t *Transport) rouse() {
	if t.drowsy.Load() {
		t.drowsy.Store(false)
	}
}

// PrepareSleep implements backend.Backend.
func (t *Transport) PrepareSleep() {
	if t.drowsy.Store(true); !t.oneThread && !t.dozing.Load() {
		t.stir()
	}
}

// Flush implements backend.Backend.
func (t *Transport) Flush() {
	if t.lent.Load() {
		t.pass()
	}
}

// Run implements backend.Backend.
func (t *Transport) Run(loop func()) {
	if !t.oneThread {
		loop()
		return
	}
	done := make(chan struct{})
	t.loops <- func() {
		defer close(done)
		t.dozing.Store(false)
		t.lent.Store(true)
		defer t.lent.Store(false)
		loop()
	}
	<-done
}

// serve is the pump's loop.
func (t *Transport) serve() {
	spinner, timer := poll.Spinner{Crowded: t.Crowded}, time.NewTimer(tickTime)
	defer timer.Stop()
	var lastWork time.Time
	for nap := shortestNap; t.open.Err() == nil; t.dozing.Store(false) {
		spins := t.oneThread && time.Since(lastWork) < spinTime
		dozes, armed := !spins && (t.oneThread || !t.polled.Swap(false) || t.drowsy.Load()), false
		if dozes {
			t.dozing.Store(true)
			armed = t.arm()
		}
		moved, most := t.pass()
		switch {
		case moved:
			lastWork, nap = time.Now(), shortestNap
			continue
		case spins:
			spinner.Rest()
			continue
		case !dozes:
			timer.Reset(tickTime)
		case most == retry || most == completion && !armed:
			timer.Reset(nap)
			nap = min(2*nap, tickTime)
		case t.sweepsLeft.Load() > 0:
			timer.Reset(sweepTime)
		default:
			timer.Stop()
		}
		select {
		case <-t.wake:
			lastWork, nap = time.Now(), shortestNap
		case loop := <-t.loops:
			loop()
		case <-timer.C:
		case <-t.open.Done():
		}
	}
}

// arm reports whether the next completion will wake the pump.
func (t *Transport) arm() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &t.pump
	if p.sleeper == nil || p.failed {
		return false
	}
	if err := p.sleeper.Arm(p.wake); err != nil {
		t.failAdapter(err)
		return false
	}
	return true
}

func (t *Transport) failAdapter(err error) {
	t.pump.failed = true
	t.Failed(t.blame(err, "check its port, its cable and the kernel's log"))
}

// pass serves the listed queues, and returns the most that one of them needs.
func (t *Transport) pass() (moved bool, most need) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &t.pump
	t.tables.Lock()
	p.active, t.news = append(p.active, t.news...), t.news[:0]
	closing := t.reclaimed.closing
	t.reclaimed.closing = nil
	t.tables.Unlock()
	if closing != nil {
		closing <- t.closeHalted()
	}
	if time.Since(p.swept) >= sweepTime {
		moved = t.sweep()
	}
	kept := p.active[:0]
	for _, q := range p.active {
		e := q.base()
		if q.needs() != nothing {
			moved, e.idlePasses = q.advance() || moved, 0
		} else if e.idlePasses++; e.idlePasses > lingerPasses {
			// The rank adds work first and looks at the flag second, so one of the two lists the queue again.
			if e.listed.Store(false); q.needs() == nothing || e.listed.Swap(true) {
				continue
			}
		}
		most, kept = max(most, q.needs()), append(kept, q)
	}
	if p.active = kept; moved {
		t.Poller.Interrupt()
	}
	if moved || most == retry {
		t.keepSweeping()
	}
	return moved, most
}

func (t *Transport) sweep() (moved bool) {
	all := t.queues()
	if len(all) > 0 && !t.pump.failed {
		if err := t.network.Check(); err != nil {
			t.failAdapter(err)
		}
	}
	for _, q := range all {
		if moved = q.advance() || moved; q.needs() != nothing {
			t.list(q)
		}
	}
	if t.pump.swept = time.Now(); t.sweepsLeft.Load() > 0 {
		t.sweepsLeft.Add(-1)
	}
	return moved
}
