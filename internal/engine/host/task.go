package host

import (
	"context"
	"errors"
	"unsafe"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/reduce"
	"github.com/shoal/shoal/internal/transport"
)

// burst bounds the slices that a task handles in one turn, so that others get theirs.
const burst = 64

// Task is a call in progress.
type Task struct {
	call.Call
	layout    call.Layout // a copy, so that the caller may reuse its own
	engine    *Engine
	ctx       context.Context
	number    uint64
	signature uint64
	started   uint64 // in ticks
	kernel    *reduce.Kernel
	message   transport.Message // here, because links would move a local one to the heap
	next      *Task
	done      bool
	onEnd     func()

	// How the task runs, and the state of each way.
	runner     runner
	plan       planRun
	exchange   exchangeRun
	multicast  multicastRun
	transfer   transferRun
	compressed compressedRun
	tagged     taggedRun
	oneSided   oneSidedRun
	epilogue   epilogueRun

	// What the task last had to wait for, one entry per worker, and how far it has come.
	obstacles [Workers]obstacle
	progress  uint64
}

// runner is resumable: it does what it can without blocking, and reports whether the task is complete.
type runner interface {
	advance(t *Task) bool
}

type obstacle struct {
	present  bool
	peer     int
	rejected *transport.SignatureError // counts for good, whatever present says
}

type queue struct{ head, tail *Task }

// number counts a call on one of the two tracks and returns its signature.
func (e *Engine) number(track int, c *call.Call) uint64 {
	e.calls[track]++
	if !health.Checked {
		return 0
	}
	if e.meter.count(c.Pack(), c.PartBytes()); e.history != nil && track == 0 {
		e.history.Record(e.calls[track], c.Pack())
	}
	signature := e.recorders[track].Record(e.calls[track], c.Pack())
	if track == 0 {
		return e.seal(signature)
	}
	return signature
}

// seal returns what the messages of the latest collective carry, given its signature.
//
// Ranks that both take themselves for a root wait for nobody, and leave messages unread. On links alone, the next call
// meets those. With multicast queues too it may look elsewhere, so there a hash of the earlier calls is added.
func (e *Engine) seal(signature uint64) uint64 {
	if signature += e.past; e.multicast != nil {
		e.past = signature * call.NumberStride
	}
	return signature
}

func trackOf(c *call.Call) int {
	if c.IsTransfer() || c.IsOneSided() {
		return 1
	}
	return 0
}

func (e *Engine) submit(ctx context.Context, c *call.Call) *Task {
	return e.enqueue(ctx, c, e.number(trackOf(c), c))
}

// newTask makes a task of the call that was numbered last.
func (e *Engine) newTask(ctx context.Context, c *call.Call, signature uint64) *Task {
	t := e.spare
	if t == nil {
		t = &Task{engine: e}
	}
	e.spare, t.next = t.next, nil
	t.Call, t.ctx, t.done, t.obstacles = *c, ctx, false, [Workers]obstacle{}
	if c.Layout != nil {
		for place, parts := range c.Layout.Parts {
			t.layout.Parts[place] = append(t.layout.Parts[place][:0], parts...)
		}
		t.Layout = &t.layout
	}

	t.number, t.signature = e.calls[trackOf(c)], signature
	t.stampStart()
	return t
}

// enqueue starts the call that was numbered last.
func (e *Engine) enqueue(ctx context.Context, c *call.Call, signature uint64) *Task {
	t := e.newTask(ctx, c, signature)
	q := &e.collectives
	switch {
	case c.Form&call.Tagged != 0:
		e.matcher.start(t)
		return t
	case c.IsTransfer():
		q, t.runner = e.transferQueue(c.Collective, int(c.Root)), t.transfer.start(t)
	case c.Compressed() && !c.CompressedBetweenHosts():
		t.runner = t.compressed.start(t)
	case e.canMulticast(c):
		t.runner = t.multicast.start(t)
	case e.canExchange(c):
		t.runner = t.exchange.start(t)
	default:
		t.runner = t.plan.start(t)
	}
	if c.Epilogue != 0 {
		t.runner = t.epilogue.start(t.runner)
	}
	e.push(q, t)
	return t
}

func (e *Engine) push(q *queue, t *Task) {
	if q.head == nil {
		q.head, e.active = t, append(e.active, q)
	} else {
		q.tail.next = t
	}
	q.tail = t
}

func (e *Engine) transferQueue(direction plan.Collective, peer int) *queue {
	key := 2*peer + int(direction-plan.Send)
	if e.transfers[key] == nil {
		e.transfers[key] = &queue{}
	}
	return e.transfers[key]
}

// advance gives the first task of every queue a turn.
func (e *Engine) advance() {
	if len(e.matcher.open) > 0 {
		e.matcher.advance()
	}
	if e.oneSided.polling > 0 && e.oneSided.Poll() {
		e.moved++
	}
	for i := 0; i < len(e.active); {
		q := e.active[i]
		for q.head != nil && q.head.runner.advance(q.head) {
			q.head.end()
			q.head = q.head.next
		}
		if q.head != nil {
			i++
			continue
		}
		last := len(e.active) - 1
		e.active[i], e.active = e.active[last], e.active[:last]
	}
}

func (t *Task) end() {
	t.stampEnd()
	t.done = true
	t.engine.moved++
	t.announceEnd()
}

func (t *Task) announceEnd() {
	if ended := t.onEnd; ended != nil {
		t.onEnd = nil
		ended()
	}
}

// recycle drops the task's references, so that it keeps no caller's buffer alive.
func (e *Engine) recycle(t *Task) {
	t.epilogue.sums, t.multicast.dst, t.multicast.src = nil, nil, nil
	t.ctx, t.Src.Host, t.Dst.Host, t.Source, t.Operands = nil, nil, nil, nil, call.Operands{}
	t.next, e.spare = e.spare, t
}

func (t *Task) advanced() {
	t.progress++
	t.engine.moved++
}

// reserve is Link.Reserve, noting a full queue as the worker's obstacle.
func (t *Task) reserve(worker, peer int, link transport.Link, m *transport.Message) unsafe.Pointer {
	slot := link.Reserve(m)
	if slot == nil {
		t.obstacles[worker] = obstacle{present: true, peer: peer}
	}
	return slot
}

// receive is Link.Receive, noting an empty queue as the worker's obstacle. A message of another call
// is an obstacle for good: the monitor explains it and ends the wait.
func (t *Task) receive(worker, peer int, link transport.Link, m *transport.Message) unsafe.Pointer {
	if t.obstacles[worker].rejected != nil {
		return nil
	}
	data, err := link.Receive(m)
	if data == nil {
		t.awaitMessage(worker, peer, err)
	}
	return data
}

// directBytes is the size from which a copy costs more than reading a message's header by itself.
const directBytes = 16 << 10

// receiveInto is receive for a link that puts the data in its place. It returns dst, or nil.
func (t *Task) receiveInto(worker, peer int, link transport.DirectLink, m *transport.Message, dst unsafe.Pointer) unsafe.Pointer {
	if t.obstacles[worker].rejected != nil {
		return nil
	}
	if complete, err := link.ReceiveInto(m, dst); !complete {
		t.awaitMessage(worker, peer, err)
		return nil
	}
	return dst
}

func (t *Task) awaitMessage(worker, peer int, err error) {
	t.obstacles[worker] = obstacle{present: true, peer: peer}
	if err != nil && errors.As(err, &t.obstacles[worker].rejected) {
		t.engine.Monitor.Alert()
	}
}

func (t *Task) send(peer int, link transport.Link, m *transport.Message, data unsafe.Pointer) {
	link.Send(m, data)
	t.engine.traffic[peer] += uint64(m.Bytes)
}

func (t *Task) appendWaits(waits []health.Wait) []health.Wait {
	for _, o := range t.obstacles {
		if !o.present && o.rejected == nil {
			continue
		}
		wait := health.Wait{Number: t.number, Shape: t.Pack(), Peer: o.peer, Progress: t.progress}
		_, wait.HasDeadline = t.ctx.Deadline()
		wait.Track = t.engine.tracks()[trackOf(&t.Call)]
		if o.rejected != nil {
			var past uint64 // the monitor knows only the call's own signature
			if trackOf(&t.Call) == 0 {
				past = t.signature - wait.Shape.Signature(t.number)
			}
			wait.Got, wait.Want = o.rejected.Got-past, o.rejected.Want-past
		}
		waits = append(waits, wait)
	}
	return waits
}

// streamingBytes is the size from which a result would only push more useful data out of the cache.
const streamingBytes = 16 << 20

func (t *Task) streams() bool { return t.Dst.Bytes >= streamingBytes && reduce.StreamingPays() }

// deliver copies into the caller's destination, or into scratch.
func (t *Task) deliver(dst, src unsafe.Pointer, bytes int) { deliver(dst, 0, src, bytes, t.streams()) }

// deliver copies to an offset in a buffer. An empty range may lie past the end, where Go allows no pointer.
func deliver(dst unsafe.Pointer, offset int, src unsafe.Pointer, bytes int, streams bool) {
	switch {
	case bytes == 0:
	case streams:
		reduce.CopyStreaming(unsafe.Add(dst, offset), src, bytes)
	default:
		reduce.Copy(unsafe.Add(dst, offset), src, bytes)
	}
}

func bytesOf(buffer *call.Region) []byte { return unsafe.Slice((*byte)(buffer.Host), buffer.Bytes) }

// at returns the address at an offset into a caller's buffer. An empty range may lie past the end,
// where Go allows no pointer.
func at(buffer *call.Region, offset, bytes int) unsafe.Pointer {
	if bytes == 0 {
		return unsafe.Pointer(&nothing)
	}
	return unsafe.Add(buffer.Host, offset)
}

var nothing uint64
