package proxy

import (
	"time"

	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/poll"
)

// Nothing tells the host when a queued kernel starts, or a graph is replayed. So after its last work a thread spins,
// then takes short naps for about as long as a program computes between two calls, and then long ones. Once it has
// nothing under way it rests, and one timer watches for all the threads that do.
const (
	spinTime  = 2 * time.Millisecond
	shortNap  = 50 * time.Microsecond
	alertTime = 250 * time.Millisecond
	longNap   = 2 * time.Millisecond
	// restTime is only a limit, since a thread that rests is woken.
	restTime = time.Hour
)

// load is what a thread has to do, or to expect.
type load uint8

const (
	underWay load = iota
	// unannounced is no work, although a kernel may start without a call of Rouse. Under announced, none can.
	unannounced
	announced
)

// servant is what a thread serves kernels for. Its methods neither block nor call the driver.
type servant interface {
	load() load
	// asked reports whether a kernel has a request. Any goroutine may call it.
	asked() bool
	ended() bool
}

// pacer is the waiting of a thread that serves kernels.
type pacer struct {
	network *net.Transport
	roused  futex
	// unwatch is nil unless the thread rests.
	unwatch func()
}

// Rouse says that a kernel is about to need the thread.
func (p *pacer) Rouse() {
	if p.roused.raise() {
		p.network.Interrupt()
	}
}

// pace makes passes until the end. One that naps is followed by a pause if it finds no work, and one that sleeps must
// first prepare the network for that.
func (p *pacer) pace(spinner poll.Spinner, s servant, pass func(naps, sleeps bool) (busy bool)) {
	defer p.stopResting()
	for lastWork, current := time.Now(), underWay; !s.ended(); {
		idle := time.Since(lastWork)
		naps := idle > spinTime
		sleeps := idle > alertTime || naps && spinner.Crowded
		switch {
		case pass(naps, sleeps) || naps && p.roused.lower():
			lastWork, current = time.Now(), underWay
			p.stopResting()
		case sleeps:
			// It must hold twice in a row, because a kernel may be in the middle of recording its start.
			before := current
			if idle > alertTime {
				current = s.load()
			}
			if current == before && current != underWay {
				p.rest(s, current)
			} else {
				p.stopResting()
				p.network.Sleep(longNap)
			}
		case naps:
			p.roused.wait(shortNap)
		default:
			spinner.Rest()
		}
	}
}

func (p *pacer) rest(s servant, l load) {
	if p.unwatch == nil {
		p.unwatch = watch(l, func() {
			if s.asked() || s.ended() {
				p.Rouse()
			}
		})
	}
	p.network.Sleep(restTime)
}

func (p *pacer) stopResting() {
	if p.unwatch != nil {
		p.unwatch()
		p.unwatch = nil
	}
}
