package rdma

import (
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/net/adapter"
	"github.com/shoal/shoal/internal/net/backend"
	"github.com/shoal/shoal/internal/net/frame"
	"github.com/shoal/shoal/internal/plan"
)

// outbox is the sending end. The frames from sent up to queued are under way.
type outbox struct {
	end
	handle       atomic.Pointer[adapter.Handle]
	queued, sent atomic.Uint32
	lengths      [plan.Depth]int

	wished bool
	sender adapter.Sender
	// reminded belongs to Settle.
	reminded time.Time
}

func (t *Transport) outbox(k key) *outbox {
	t.tables.Lock()
	defer t.tables.Unlock()
	if first := firstOf(t.reclaimed.sent, k); t.outboxes[k] == nil {
		o := new(outbox)
		if o.init(t, k, first); t.adapterFor != nil {
			o.adapter = t.adapterFor(k.peer)
		}
		o.queued.Store(first)
		o.sent.Store(first)
		t.outboxes[k], t.all = o, append(t.all, o)
	}
	return t.outboxes[k]
}

// SendThrough implements backend.Railed.
func (t *Transport) SendThrough(adapterFor func(peer int) int) {
	t.tables.Lock()
	defer t.tables.Unlock()
	t.adapterFor = adapterFor
}

// Outbox implements backend.Backend.
func (t *Transport) Outbox(peer, channel int, slots backend.Slots) backend.Outbox {
	o := t.outbox(key{peer, channel})
	t.attachLent(o, slots)
	return o
}

func (o *outbox) Send(signature uint64, bytes int) {
	number := o.queued.Load()
	frame.Header{Signature: signature, Bytes: bytes}.Put(o.header(number))
	o.lengths[number%plan.Depth] = bytes
	o.queued.Store(number + 1)
	o.t.rouse()
	o.t.drive(o, true)
}

func (o *outbox) Sent() uint32 {
	if o.sent.Load() != o.queued.Load() {
		o.t.drive(o, false)
	}
	return o.sent.Load()
}

func (o *outbox) settle() bool {
	switch {
	case o.Sent() == o.queued.Load() || o.broken.Load():
		return true
	case o.reminded.IsZero():
		o.reminded = time.Now()
	case o.t.oneThread && time.Since(o.reminded) > lastSweeps*sweepTime && !o.peerHasLeft():
		o.reminded = time.Now()
		o.t.post(&o.end, note{})
	}
	return false
}

func (o *outbox) needs() need {
	switch {
	case o.hasChores():
		return retry
	case o.broken.Load(), o.wished && o.handle.Load() == nil, o.sender != nil && o.slots.Load() == nil:
		return nothing
	case !o.registered || o.posted != 2*o.queued.Load():
		return retry
	case o.done != o.posted:
		return completion
	}
	return nothing
}

func (o *outbox) advance() (moved bool) {
	if moved = o.doChores(); o.broken.Load() || !o.connect() || !o.register() {
		return moved
	}
	before := o.posted + o.done
	for o.posted != 2*o.queued.Load() {
		region, address, isHeader := o.place()
		bytes := frame.HeaderBytes
		if !isHeader {
			bytes = o.lengths[o.posted/2%plan.Depth]
		}
		if o.broken.Load() || !o.started(o.sender.Send(region, address, bytes)) {
			break
		}
	}
	for _, ok := o.completed(); ok; _, ok = o.completed() {
		if o.done%2 == 0 {
			o.sent.Add(1)
		}
	}
	return moved || o.posted+o.done != before
}

// connect reports whether the connection is made.
func (o *outbox) connect() bool {
	if o.sender != nil {
		return true
	}
	if handle := o.handle.Load(); handle != nil {
		sender, err := o.t.network.Connect(o.adapter, handle)
		if o.check(err) && sender != nil {
			o.sender, o.conn = sender, sender
		}
	} else if !o.wished && o.slots.Load() != nil {
		o.wished = true
		o.t.post(&o.end, note{})
	}
	return o.sender != nil
}
