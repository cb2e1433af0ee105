package verbs

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/dl"
	"github.com/shoal/shoal/internal/net/poll"
)

// sharedDevice is an adapter that a process opens once for all its networks, so that a communicator holds no descriptor.
// One goroutine waits for its events, and hands each to the networks that it concerns.
type sharedDevice struct {
	*device
	poller *poll.Poller
	// dead says that the adapter has reported its end. Its descriptors may then be readable for good.
	dead atomic.Bool

	// mu guards what follows. No message takes it.
	mu    sync.Mutex
	frame *dl.Frame
	users []*network
	conns map[uintptr]*conn // by completion queue
}

var sharedDevices struct {
	sync.Mutex
	all []*sharedDevice
}

func (n *network) acquire(p Port) (*sharedDevice, error) {
	s := &sharedDevices
	s.Lock()
	defer s.Unlock()
	i := slices.IndexFunc(s.all, func(d *sharedDevice) bool { return d.name == p.Adapter && !d.dead.Load() })
	if i < 0 {
		opened, err := openDevice(p)
		if err != nil {
			return nil, err
		}
		d := &sharedDevice{device: opened, poller: poll.New(), frame: dl.NewFrame(), conns: map[uintptr]*conn{}}
		if err := errors.Join(d.watch(at[verbsContext](d.context).asyncFD, d.readEvents),
			d.watch(at[completionChannel](d.channel).fd, d.readCompletionEvents)); err != nil {
			return nil, errors.Join(p.refused("watch it", err), d.end())
		}
		i, s.all = len(s.all), append(s.all, d)
	}
	d := s.all[i]
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users = append(d.users, n)
	return d, nil
}

func (n *network) release(d *sharedDevice) error {
	s := &sharedDevices
	s.Lock()
	defer s.Unlock()
	d.mu.Lock()
	d.users = slices.DeleteFunc(d.users, func(user *network) bool { return user == n })
	unused := len(d.users) == 0
	if d.mu.Unlock(); !unused {
		return nil
	}
	s.all = slices.DeleteFunc(s.all, func(other *sharedDevice) bool { return other == d })
	return d.end()
}

func (d *sharedDevice) end() error {
	defer d.frame.Release()
	return errors.Join(d.poller.Close(), d.close())
}

func (d *sharedDevice) watch(descriptor int32, read func()) error {
	fd := int(descriptor)
	err := errors.Join(unix.SetNonblock(fd, true), d.poller.Add(fd, func() {
		if read(); !d.dead.Load() {
			d.poller.Arm(fd, poll.Readable)
		}
	}))
	if err == nil {
		d.poller.Arm(fd, poll.Readable)
	}
	return err
}

func (d *sharedDevice) add(c *conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.conns[c.cq] = c
}

// remove comes before the completion queue is destroyed, after which another may get its address.
func (d *sharedDevice) remove(c *conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.conns, c.cq)
}

func (d *sharedDevice) readCompletionEvents() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for f := d.frame; int32(f.Call(api.getCQEvent, d.channel, f.Out(0), f.Out(1))) == 0; {
		cq := f.Word(0)
		if c := d.conns[cq]; c != nil {
			c.armed.Store(false)
			c.network.ring()
		}
		f.Call(api.ackCQEvents, cq, 1)
	}
}

// readEvents acknowledges each event last, since that keeps its subject from being destroyed.
func (d *sharedDevice) readEvents() {
	d.mu.Lock()
	defer d.mu.Unlock()
	f := d.frame
	for place := f.Out(0); int32(f.Call(api.getEvent, d.context, place)) == 0; f.Call(api.ackEvent, place) {
		e := event{asyncEvent: *at[asyncEvent](place), device: d}
		switch e.kind {
		case eventCQError:
			e.conn = d.conns[e.subject]
		case eventQPFatal, eventQPRequest, eventQPAccess:
			e.conn = d.conns[at[queuePair](e.subject).cq]
		case eventDeviceFatal:
			d.dead.Store(true)
			fallthrough
		case eventPortDown, eventPortActive:
			for _, n := range d.users {
				n.hear(e)
			}
		}
		if e.conn != nil {
			e.conn.network.hear(e)
		}
	}
}
