package rdma

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/shoal/shoal/internal/memory"
	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// lineBytes keeps headers, and slots, on cache lines of their own.
	lineBytes = 64
	// mostRequests is a header and the data for each slot.
	mostRequests = 2 * plan.Depth

	checkFabric = "check that the adapters of both hosts reach each other, and look at the other rank's log"
)

// queue is an outbox or an inbox.
type queue interface {
	base() *end
	// advance and needs are called under the transport's mu.
	advance() (moved bool)
	needs() need
	// settle reports whether nothing is left to deliver.
	settle() bool
}

// end is what both ends of a connection have.
type end struct {
	key
	t *Transport
	// adapter is an index into the network's.
	adapter    int
	generation uint32
	// gone is closed when the peer has left.
	gone <-chan struct{}
	// slots is set after the fields of its group, and again only if the adapter declines the first. An end that its
	// peer has asked for may never get any.
	slots        atomic.Pointer[backend.Slots]
	attaching    sync.Once
	headers, own []byte

	listed, broken atomic.Bool
	// settled is closed when the end is registered or broken. Refusal is set before, if this rank is at fault.
	settled  chan struct{}
	settling sync.Once
	refusal  error
	// declined passes Connected a function that makes other slots, if the adapter has refused these.
	declined chan func() (backend.Slots, error)

	listener   adapter.Listener
	conn       adapter.Conn
	registered bool
	// regions has the headers' and the data's. A frame's header is an even message, and its data the next.
	regions      [2]adapter.Region
	regionCount  int
	requests     [mostRequests]adapter.Request
	posted, done uint32
	idlePasses   int
	exposed      registrations
}

func (e *end) base() *end { return e }

func (e *end) init(t *Transport, k key, first uint32) {
	e.adapter, e.generation = t.traits.Index, t.reclaimed.generation.Load()
	e.t, e.key, e.gone, e.settled = t, k, t.Group.Gone(k.peer), make(chan struct{})
	e.declined = make(chan func() (backend.Slots, error), 1)
	e.posted, e.done = 2*first, 2*first
}

func (e *end) peerHasLeft() bool {
	select {
	case <-e.gone:
		return true
	default:
		return false
	}
}

// attach gives a queue its slots, unless it has some.
func (t *Transport) attach(q queue, slots func(*end) (backend.Slots, error)) {
	e := q.base()
	e.attaching.Do(func() {
		s, err := slots(e)
		if err == nil {
			e.headers, err = memory.MapPrivate(plan.Depth * lineBytes)
		}
		if err != nil {
			e.refuse(err)
			return
		}
		e.slots.Store(&s)
		t.prod(q)
	})
}

// attachOwn maps the slots of a link.
func (t *Transport) attachOwn(q queue) {
	t.attach(q, func(e *end) (_ backend.Slots, err error) {
		if e.own, err = memory.MapPrivate(plan.Depth * slotBytes(t.MaxBytes)); err != nil {
			return backend.Slots{}, err
		}
		t.bytes.Add(int64(len(e.own)))
		return backend.HostSlots(addressOf(e.own), slotBytes(t.MaxBytes)), nil
	})
}

// attachLent takes the slots of a kernel.
func (t *Transport) attachLent(q queue, slots backend.Slots) {
	t.attach(q, func(*end) (backend.Slots, error) { return slots, nil })
	t.tables.Lock()
	defer t.tables.Unlock()
	t.attached = append(t.attached, q)
}

func slotBytes(maxBytes int) int { return (maxBytes + lineBytes - 1) &^ (lineBytes - 1) }

func addressOf(mapped []byte) uintptr { return uintptr(unsafe.Pointer(&mapped[0])) }

func (e *end) header(number uint32) []byte {
	return e.headers[number%plan.Depth*lineBytes:][:frame.HeaderBytes]
}

// register reports whether the end can move data. It must be connected.
func (e *end) register() bool {
	slots := e.slots.Load()
	if e.registered || slots == nil {
		return e.registered
	}
	for i, m := range [...]adapter.Memory{{Address: addressOf(e.headers), Bytes: len(e.headers)}, slots.Memory} {
		if i < e.regionCount || i > 0 && slots.Spans != nil {
			continue
		}
		var err error
		if e.regions[i], err = e.conn.Register(m); err != nil {
			if m.OnDevice && slots.Instead != nil {
				e.closeFile()
				e.slots.Store(nil)
				e.declined <- func() (backend.Slots, error) { return slots.Instead(err) }
				return false
			}
			advice := "raise ulimit -l, or in a container add --ulimit memlock=-1"
			if m.OnDevice {
				advice = "set NCCL_NET_GDR_LEVEL=LOC to keep the queues in host memory"
			}
			e.refuse(e.blame(err, advice))
			return false
		}
		e.regionCount++
	}
	e.closeFile()
	e.registered = true
	e.settling.Do(func() { close(e.settled) })
	return true
}

// place returns where the next message to be posted lies.
func (e *end) place() (region adapter.Region, address uintptr, isHeader bool) {
	if e.posted%2 == 0 {
		return e.regions[0], addressOf(e.header(e.posted / 2)), true
	}
	slots := e.slots.Load()
	region, _ = e.regionOf(slots, e.posted/2)
	return region, slots.At(e.posted / 2), false
}

// started takes the result of posting that message, and reports whether the network took it.
func (e *end) started(request adapter.Request, err error) bool {
	if !e.check(err) || request == 0 {
		return false
	}
	e.requests[e.posted%mostRequests] = request
	e.posted++
	return true
}

// completed counts the oldest request as done if it is.
func (e *end) completed() (bytes int, ok bool) {
	if e.done == e.posted || e.broken.Load() {
		return 0, false
	}
	done, bytes, err := e.conn.Test(e.requests[e.done%mostRequests])
	if !e.check(err) || !done {
		return 0, false
	}
	e.done++
	return bytes, true
}

func (e *end) blame(err error, advice string) error {
	return blame(e.t.traits.Adapters[e.adapter], err, advice)
}

// check breaks the end if there is an error.
func (e *end) check(err error) bool {
	if err != nil {
		e.abandon(e.blame(err, checkFabric))
	}
	return err == nil
}

// abandon is for a failure that the peer's departure would explain.
func (e *end) abandon(err error) {
	if !e.broken.Swap(true) {
		e.settling.Do(func() { close(e.settled) })
		e.t.Broken(e.peer, err)
	}
}

// refuse is for a failure of this rank's own.
func (e *end) refuse(err error) {
	e.broken.Store(true)
	e.t.Failed(err)
	e.settling.Do(func() {
		e.refusal = err
		close(e.settled)
	})
}

func (e *end) closeFile() {
	if slots := e.slots.Load(); slots != nil && slots.File != nil && !e.registered {
		_ = slots.File.Close() // nothing was written through it
	}
}

func (e *end) disconnect() (err error) {
	if e.conn != nil {
		err = e.conn.Close()
	}
	if e.listener != nil {
		err = errors.Join(err, e.listener.Close())
	}
	e.broken.Store(true)
	return err
}

func (e *end) free() (err error) {
	e.closeFile()
	for _, mapped := range [...][]byte{e.headers, e.own} {
		if mapped != nil {
			err = errors.Join(err, memory.Unmap(mapped))
		}
	}
	return err
}
