package verbs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/net/poll"
)

// events gathers what can wake a sleeper behind one descriptor.
type events struct {
	epoll int
	// doorbell is for other goroutines. As a file, it can safely be rung after it is closed.
	doorbell   *os.File
	doorbellFD int
	scratch    [8]byte
}

func (e *events) openEvents() (err error) {
	if e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return poll.Explain("create an epoll set", err)
	}
	if e.doorbellFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return errors.Join(poll.Explain("create a doorbell", err), unix.Close(e.epoll))
	}
	e.doorbell = os.NewFile(uintptr(e.doorbellFD), "doorbell")
	if err := e.add(e.doorbellFD); err != nil {
		return errors.Join(poll.Explain("watch a doorbell", err), e.close())
	}
	return nil
}

func (e *events) add(fd int) error {
	return errors.Join(unix.SetNonblock(fd, true), unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
}

func (e *events) watch(d *device) error {
	return errors.Join(e.add(int(at[verbsContext](d.context).asyncFD)), e.add(int(at[completionChannel](d.channel).fd)))
}

func (e *events) ring() { _, _ = e.doorbell.Write([]byte{1, 7: 0}) } // it fails only once nobody listens

func (e *events) close() error { return errors.Join(e.doorbell.Close(), unix.Close(e.epoll)) }

// Arm implements adapter.Sleeper. The end of a handshake is an event too, so call Connect and Accept once more.
func (n *network) Arm() (int, error) {
	_, _ = unix.Read(n.doorbellFD, n.scratch[:]) // it fails unless it has been rung
	f := n.frame
	for _, d := range n.devices {
		for int32(f.Call(api.getCQEvent, d.channel, f.Out(0), f.Out(1))) == 0 {
			n.conns[f.Word(0)].armed = false
			f.Call(api.ackCQEvents, f.Word(0), 1)
		}
	}
	for _, c := range n.conns {
		if !c.armed {
			if err := asError(f.Call(c.port.device.notifyCQ, c.cq, 0)); err != nil {
				return -1, c.port.refused("ask for a completion event", err)
			}
			c.armed = true
		}
	}
	return n.epoll, n.Check()
}

func (n *network) Check() error {
	for _, d := range n.devices {
		n.readEvents(d)
	}
	now := time.Now()
	for _, c := range n.conns {
		c.checkSilence(now)
	}
	for _, p := range n.ports {
		switch {
		case p.device == nil:
		case p.device.fatal != nil:
			return p.failure(p.device.fatal, checkDriver)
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

func (n *network) readEvents(d *device) {
	f := n.frame
	for place := f.Out(0); int32(f.Call(api.getEvent, d.context, place)) == 0; {
		event := *at[asyncEvent](place)
		f.Call(api.ackEvent, place)
		switch event.kind {
		case eventDeviceFatal, eventCQError:
			d.fatal = errors.New("it reports a " + text(api.eventName, uintptr(event.kind)))
		case eventQPFatal, eventQPRequest, eventQPAccess:
			n.noteQueuePair(event)
		case eventPortDown, eventPortActive:
			n.notePort(d, int(int32(event.subject)), event.kind == eventPortDown)
		}
	}
}

// noteQueuePair fails one connection, and not the adapter: a queue pair also stops because its peer has merely left.
func (n *network) noteQueuePair(event asyncEvent) {
	for _, c := range n.conns {
		// A connection that has started no message may still belong to its handshake. Its first request will fail.
		if c.started == 0 || c.loopback != event.subject && !slices.Contains(c.queuePairs, event.subject) {
			continue
		}
		if c.poll(); c.err == nil { // a completion says more
			c.err = c.broke("it reports a "+text(api.eventName, uintptr(event.kind)), checkDriver)
		}
		n.ring()
	}
}

func (n *network) notePort(d *device, number int, down bool) {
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
