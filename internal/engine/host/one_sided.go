package host

import (
	"cmp"
	"context"
	"time"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/onesided"
	"github.com/shoal/shoal/internal/plan"
)

const (
	// copyBytes is how much of a put one turn copies, so that other tasks and the closing of a window get theirs.
	copyBytes = 1 << 20
	// promptBytes is the longest put that is made at once, even if nobody waits for it.
	promptBytes = 64 << 10
	// briefPolls lasts about as long as a neighbour takes to answer a short put.
	briefPolls = 2048
)

// oneSided is what the engine has for windows.
type oneSided struct {
	*onesided.Host // nil until the communicator has had one
	// wake rings a neighbour's doorbell, by its place.
	wake  func(place int)
	peers []*oneSidedPeer // by rank, from the first call
	// polling counts the tasks that depend on the network.
	polling int
	// spare is the tasks of a blocking call.
	spare []*Task
}

type oneSidedPeer struct {
	place int
	near  bool
	// puts keeps the calls to a neighbour in order, whichever way each goes. The agent does that for other peers.
	puts     queue
	counters *onesided.Counters
	// sent counts the signals to a neighbour, and taken those from any peer that waits have been promised.
	sent, taken [call.Counters]uint64
}

// oneSidedRun is a put, a signal or a wait.
type oneSidedRun struct {
	call call.OneSided
	peer *oneSidedPeer
	// alone is the queue of a task that waits for no other.
	alone queue
	// copied counts bytes. A put that the network carries is started once, and polls until it ends.
	copied           int
	started, polling bool
	put              onesided.Put
	// awaited is the count at which a wait ends.
	awaited uint64
}

// UseWindows lets the engine take one-sided calls.
func (e *Engine) UseWindows(windows *onesided.Host) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.oneSided = oneSided{Host: windows, peers: make([]*oneSidedPeer, e.Size), wake: func(int) {}}
	if shared, has := e.Transport.(interface{ Wake(place int) }); has {
		e.oneSided.wake = shared.Wake
	}
}

// RunOneSided makes calls and waits for them.
func (e *Engine) RunOneSided(ctx context.Context, calls []call.OneSided) (err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for e.runBriefly(&calls[0]) {
		if calls = calls[1:]; len(calls) == 0 {
			return nil
		}
	}
	tasks := e.oneSided.spare[:0]
	e.oneSided.spare = nil // another goroutine may come while this one sleeps
	for i := range calls {
		tasks = append(tasks, e.startOneSided(ctx, &calls[i]))
	}
	for _, t := range tasks {
		if !t.done {
			err = cmp.Or(err, e.drive(ctx, t, time.Time{}))
		}
		if err == nil {
			e.recycle(t)
		}
	}
	e.oneSided.spare = tasks
	return err
}

// runBriefly spares a short call on a neighbour its task. It does nothing, and reports false, if the call needs one.
func (e *Engine) runBriefly(c *call.OneSided) (ended bool) {
	if e.Monitor.Err() != nil || len(e.active) > 0 {
		return false
	}
	switch peer := e.oneSided.peer(int(c.Root)); {
	case !peer.near || c.Src.Bytes > promptBytes || c.Src.Bytes > 0 && c.Window.Bases[c.Root] == 0:
		return false
	case c.Collective == plan.WaitSignal:
		awaited := peer.taken[c.Counter] + uint64(c.Count)
		for polls := 0; peer.counters[c.Counter].Load() < awaited; polls++ {
			if polls == briefPolls || e.Oversubscribed {
				return false
			}
		}
		peer.taken[c.Counter] = awaited
	default:
		if c.Src.Bytes > 0 {
			_, _ = e.oneSided.CopyTo(peer.place, c, 0, c.Src.Bytes) // only the kernel's copy can fail
		}
		e.finishPut(peer, c)
	}
	e.recordBrief(&c.Shape)
	return true
}

// SubmitOneSided is Submit for a one-sided call.
func (e *Engine) SubmitOneSided(ctx context.Context, c *call.OneSided) (t *Task, ended bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if t = e.startOneSided(ctx, c); !t.done && e.Monitor.Err() == nil {
		e.wakeWaiters()
	}
	return t, t.done
}

// AwaitPuts returns when the puts so far are in their neighbours' windows, or with the agent.
func (e *Engine) AwaitPuts(ctx context.Context) (err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var last []*Task
	for rank, peer := range e.oneSided.peers {
		if peer != nil && peer.puts.head != nil {
			nothing := call.OneSided{Shape: call.Shape{Collective: plan.Put, Root: int32(rank)}}
			last = append(last, e.startOneSided(ctx, &nothing))
		}
	}
	for _, t := range last {
		err = cmp.Or(err, e.drive(ctx, t, time.Time{}))
	}
	return err
}

func (s *oneSided) peer(rank int) *oneSidedPeer {
	peer := s.peers[rank]
	if peer == nil {
		peer = &oneSidedPeer{counters: s.CountersOf(rank)}
		peer.place, peer.near = s.PlaceOf(rank)
		s.peers[rank] = peer
	}
	return peer
}

func (e *Engine) startOneSided(ctx context.Context, c *call.OneSided) *Task {
	whole := call.Call{Shape: c.Shape}
	t := e.newTask(ctx, &whole, e.number(trackOf(&whole), &whole))
	r := &t.oneSided
	r.call, r.copied, r.started, r.polling, r.alone = *c, 0, false, false, queue{}
	if t.runner = r; e.Monitor.Err() != nil { // the board may be gone
		e.push(&r.alone, t) // where it hears of the failure
		return t
	}
	r.peer = e.oneSided.peer(int(c.Root))
	q := &r.alone
	if c.Collective == plan.WaitSignal {
		r.peer.taken[c.Counter] += uint64(c.Count)
		r.awaited = r.peer.taken[c.Counter]
	} else if r.peer.near {
		q = &r.peer.puts
	}
	if q.head == nil && (c.Src.Bytes <= promptBytes || !r.peer.near) && r.advance(t) {
		t.end()
	} else {
		e.push(q, t)
	}
	return t
}

func (r *oneSidedRun) advance(t *Task) (ended bool) {
	var onNetwork bool
	if r.call.Collective == plan.WaitSignal {
		count := r.peer.counters[r.call.Counter].Load()
		ended, onNetwork, t.progress = count >= r.awaited, !r.peer.near, count
	} else {
		onNetwork = !r.peer.near || r.call.Src.Bytes > 0 && !onesided.Reaches(r.call.Window, int(t.Root))
		ended = r.write(t, onNetwork)
	}
	if polling := onNetwork && !ended; polling != r.polling {
		if r.polling = polling; polling {
			t.engine.oneSided.polling++
		} else {
			t.engine.oneSided.polling--
		}
	}
	if t.obstacles[0].present, t.obstacles[0].peer = !ended, int(t.Root); ended {
		r.call.Src.Host, r.call.Window = nil, nil
	}
	return ended
}

// write makes a put or a signal.
func (r *oneSidedRun) write(t *Task, onNetwork bool) (ended bool) {
	if onNetwork && !r.send(t) || !onNetwork && !r.copy(t) {
		return false
	}
	t.engine.finishPut(r.peer, &r.call)
	return true
}

func (e *Engine) finishPut(peer *oneSidedPeer, c *call.OneSided) {
	if peer.near && c.Signals() {
		peer.sent[c.Counter]++
		e.oneSided.SignalTo(peer.place, c.Counter, peer.sent[c.Counter])
		if e.oneSided.wake(peer.place); int(c.Root) == e.Rank {
			e.wakeWaiters()
		}
	}
	e.traffic[c.Root] += uint64(c.Src.Bytes)
}

// send has a neighbour confirm the data, because its signals go through the board and would overtake it.
func (r *oneSidedRun) send(t *Task) (ended bool) {
	c, p := &r.call, &r.put
	if !r.started {
		p.Peer, p.Offset, p.Src, p.Bytes, p.Window = int(c.Root), c.Offset, uintptr(c.Src.Host), c.Src.Bytes, 0
		if p.Counter, p.Confirm = onesided.NoCounter, r.peer.near; c.Signals() && !r.peer.near {
			p.Counter = c.Counter
		}
		if c.Window != nil {
			p.Window = c.Window.Number
		}
		r.started = true
		t.engine.oneSided.Send(p)
	}
	t.progress = p.Progress()
	return p.Done()
}

func (r *oneSidedRun) copy(t *Task) (ended bool) {
	e, total := t.engine, r.call.Src.Bytes
	if r.copied == total {
		return true
	}
	bytes := min(total-r.copied, copyBytes)
	if int(t.Root) == e.Rank { // in pieces, a put could overwrite its own source
		bytes = total
	}
	alive, err := e.oneSided.CopyTo(r.peer.place, &r.call, r.copied, bytes)
	if err != nil {
		_ = e.Monitor.Fail(err)
	} else if alive {
		r.copied += bytes
		t.advanced()
	}
	return r.copied == total
}
