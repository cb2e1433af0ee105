package verbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// events is what other goroutines tell a network.
type events struct {
	// wake is set by the first Arm, and sleeping says that the next news is to call it.
	wake     func()
	sleeping atomic.Bool

	hearing sync.Mutex
	heard   []event
}

// event is one of an adapter's. It has a connection if it is about a queue.
type event struct {
	asyncEvent
	device *sharedDevice
	conn   *conn
}

func (e event) String() string { return "it reports a " + text(api.eventName, uintptr(e.kind)) }

func (e *events) ring() {
	if e.sleeping.Swap(false) {
		e.wake()
	}
}

func (e *events) hear(news event) {
	e.hearing.Lock()
	e.heard = append(e.heard, news)
	e.hearing.Unlock()
	e.ring()
}

// Arm implements adapter.Sleeper. The end of a handshake is an event too, so call Connect and Accept once more.
func (n *network) Arm(wake func()) error {
	if n.wake == nil {
		n.wake = wake
	}
	n.sleeping.Store(true)
	for _, c := range n.conns {
		if !c.armed.Swap(true) {
			if err := asError(n.frame.Call(c.port.device.notifyCQ, c.cq, 0)); err != nil {
				return c.port.refused("ask for a completion event", err)
			}
		}
	}
	return n.Check()
}

func (n *network) Check() error {
	for _, d := range n.devices {
		d.readEvents()
	}
	n.heedEvents()
	n.checkSilences()
	for _, p := range n.ports {
		switch {
		case p.device == nil:
		case p.fatal != nil:
			return p.failure(p.fatal, checkDriver)
		case !p.downSince.IsZero() && time.Since(p.downSince) >= n.longestOutage():
			return p.failure(fmt.Errorf("the port has been down for %v", time.Since(p.downSince).Round(100*time.Millisecond)), checkPort)
		}
	}
	return nil
}

// longestOutage is how long a port may be down. Links flap, and queue pairs survive that for as long as they retry.
func (n *network) longestOutage() time.Duration {
	return min(retryTime(n.timeout, n.config.IBRetries), n.config.Timeout/2)
}

func (n *network) heedEvents() {
	n.hearing.Lock()
	heard := n.heard
	n.heard = nil
	n.hearing.Unlock()
	for _, e := range heard {
		switch e.kind {
		case eventDeviceFatal, eventCQError:
			for _, p := range n.ports {
				if p.device == e.device {
					p.fatal = errors.New(e.String())
				}
			}
		case eventPortDown, eventPortActive:
			n.notePort(e.device, int(int32(e.subject)), e.kind == eventPortDown)
		default:
			n.noteQueuePair(e)
		}
	}
}

// noteQueuePair fails one connection, and not the adapter: a queue pair also stops because its peer has merely left.
func (n *network) noteQueuePair(e event) {
	// A connection that has started no message is closed, or may still belong to its handshake. Its first request will fail.
	if c := e.conn; c.started > 0 {
		if c.poll(); c.err == nil { // a completion says more
			c.err = c.broke(e.String(), checkDriver)
		}
		n.ring()
	}
}

func (n *network) notePort(d *sharedDevice, number int, down bool) {
	for _, p := range n.ports {
		if p.device != d || p.Number != number || down != p.downSince.IsZero() {
			continue
		}
		if !down {
			p.endOutage()
			n.log.Warn(fmt.Sprintf("NET/IB: %v is active again", p.Port))
			continue
		}
		p.downSince, p.alarm = time.Now(), time.AfterFunc(n.longestOutage(), n.ring)
		n.log.Warn(fmt.Sprintf("NET/IB: %v went down, and has %v to come back", p.Port, n.longestOutage().Round(100*time.Millisecond)))
	}
}

func (p *port) endOutage() {
	if p.downSince = (time.Time{}); p.alarm != nil {
		p.alarm.Stop()
	}
}
