package proxy

import (
	"time"

	"github.com/shoal/shoal/internal/net"
	"github.com/shoal/shoal/internal/net/poll"
)

// Nothing tells the host when a queued kernel starts, or a graph is replayed. So after its last work a thread spins,
// then takes short naps for about as long as a program computes between two calls, and then long ones.
const (
	spinTime  = 2 * time.Millisecond
	shortNap  = 50 * time.Microsecond
	alertTime = 250 * time.Millisecond
	longNap   = 2 * time.Millisecond
	// dormantNap is for a thread that no kernel can need before the next launch.
	dormantNap = time.Second
)

// pacer is the waiting of a thread that serves kernels.
type pacer struct {
	network *net.Transport
	roused  futex
	// dormant may be set at the start, and holds until the first work.
	dormant bool
	// unneeded, if set, reports whether the thread may be dormant after all.
	unneeded func() bool
}

// Rouse says that a kernel is about to need the thread.
func (p *pacer) Rouse() {
	if p.roused.raise() {
		p.network.Interrupt()
	}
}

// pace makes passes until the end. One that naps is followed by a pause if it finds no work, and one that sleeps must
// first prepare the network for that.
func (p *pacer) pace(spinner poll.Spinner, ended func() bool, pass func(naps, sleeps bool) (busy bool)) {
	for lastWork, unneeded := time.Now(), false; !ended(); {
		idle := time.Since(lastWork)
		naps := idle > spinTime
		sleeps := idle > alertTime || naps && spinner.Crowded
		switch {
		case pass(naps, sleeps) || naps && p.roused.lower():
			lastWork, p.dormant, unneeded = time.Now(), false, false
		case sleeps && p.dormant:
			p.network.Sleep(dormantNap)
		case sleeps:
			// It must hold twice in a row, because a kernel may be in the middle of recording its start.
			was := unneeded
			unneeded = idle > alertTime && p.unneeded != nil && p.unneeded()
			p.dormant = was && unneeded
			p.network.Sleep(longNap)
		case naps:
			p.roused.wait(shortNap)
		default:
			spinner.Rest()
		}
	}
}
