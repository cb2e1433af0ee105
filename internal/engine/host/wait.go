package host

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/call"
	"github.com/shoal/shoal/internal/health"
)

// A waiter spins, then yields its processor between polls, then sleeps.
const (
	// Waking peers takes a fence, which a short wait on one host does without.
	pollsBeforeFlush = 32
	pollsBeforeYield = 1024
	yieldTime        = time.Millisecond
	yieldsPerCheck   = 16
	// A yield that takes yieldTime gave another program a time slice, in which the peers fell asleep. Waits then
	// spin for as long as a peer takes to wake, or every call would lose that much, until such a spin is in vain.
	pollsWhileWary = 16 * pollsBeforeYield
	// sleepLimit is how late a sleeper may notice that a context has ended.
	sleepLimit = 10 * time.Millisecond
	// turnsPerCheck is how many busy turns pass between looks at the contexts.
	turnsPerCheck = 64
)

// await is entered with the lock and releases it. With a nil task it waits for all.
func (e *Engine) await(ctx context.Context, t *Task) error {
	err := e.drive(ctx, t, time.Time{})
	if err == nil && t != nil {
		e.recycle(t)
	}
	e.mu.Unlock()
	return err
}

// drive advances all tasks until one has ended, or a time that is not zero has come. It needs the lock.
func (e *Engine) drive(ctx context.Context, t *Task, until time.Time) error {
	if t != nil && t.Form&call.Tagged != 0 {
		t.tagged.countWaiter(ctx, 1)
		defer t.tagged.countWaiter(ctx, -1)
	}
	var b backoff
	for turn := 1; ; turn++ {
		// After a failure the buffers of queued tasks are their callers' again, so nothing may advance.
		if err := e.Monitor.Err(); err != nil {
			if t != nil && t.done {
				err = nil
			}
			e.withdraw()
			return err
		}
		before := e.moved
		e.advance()
		if t == nil && len(e.active)+len(e.matcher.open) == 0 || t != nil && t.done || !until.IsZero() && time.Now().After(until) {
			e.Transport.Flush()
			e.wakeWaiters()
			return nil
		}
		if e.moved != before {
			b = backoff{}
			e.wakeWaiters()
			if turn%turnsPerCheck == 0 {
				e.idle(ctx, func() {})
				e.callBack(ctx)
			}
			continue
		}
		e.pause(ctx, &b)
	}
}

// withdraw takes a failed call's buffers back from the peers, once: afterwards the links may be unmapped.
func (e *Engine) withdraw() {
	if head := e.collectives.head; !e.withdrawn && head != nil && (head.runner == &head.exchange || head.epilogue.sums == &head.exchange) {
		head.exchange.withdraw(head)
	}
	if e.withdrawn = true; e.oneSided.Host != nil {
		e.oneSided.Quiesce()
	}
	for _, q := range e.active {
		for t := q.head; t != nil; t = t.next {
			t.announceEnd()
		}
	}
	for _, t := range e.matcher.open {
		t.announceEnd()
	}
}

// wakeWaiters wakes this engine's other waiters, whose tasks may have been completed for them.
func (e *Engine) wakeWaiters() {
	if e.idlers > 0 {
		e.Transport.Interrupt()
	}
}

type backoff struct {
	polls, yields int
	since         time.Time
	sleepy, armed bool
	nap           time.Duration
}

func (e *Engine) pause(ctx context.Context, b *backoff) {
	b.polls++
	if b.polls >= pollsWhileWary && b.yields == 0 {
		e.wary = false
	}
	if (b.polls < pollsBeforeYield || e.wary && b.yields == 0) && !e.Oversubscribed {
		if b.polls == pollsBeforeFlush || !e.OneHost {
			e.Transport.Flush()
		}
		return
	}
	e.Transport.Flush()
	switch {
	case b.armed:
		if b.armed = false; e.oneSided.Host != nil {
			e.oneSided.Yield()
		}
		e.idle(ctx, func() { e.Transport.Sleep(b.nap) })
	case b.sleepy:
		if b.nap = e.callBack(ctx); e.Monitor.Err() == nil {
			b.armed = true
			e.Transport.PrepareSleep()
		}
	default:
		e.yield(ctx, b)
	}
}

func (e *Engine) yield(ctx context.Context, b *backoff) {
	b.yields++
	if b.yields%yieldsPerCheck != 0 {
		switch {
		case e.SharedProcess:
			e.idle(ctx, yieldGoroutine)
		case e.Oversubscribed || !e.OneHost || e.sharesCPU(): // a longer spin could keep the peer from running
			e.idle(ctx, yieldThread)
		default:
			start := time.Now()
			if e.idle(ctx, yieldThread); time.Since(start) > yieldTime {
				e.wary = true
			}
		}
		return
	}
	if b.since.IsZero() {
		b.since = time.Now()
	}
	b.sleepy = time.Since(b.since) > yieldTime
	e.idle(ctx, yieldGoroutine)
	e.callBack(ctx)
}

// callBack lets the context's owner work, and returns how long the waiter may then sleep. The waiter is no idler
// meanwhile, because the owner may close the engine: it must look for a failure before it uses the transport again.
func (e *Engine) callBack(ctx context.Context) time.Duration {
	if _, has := ctx.(health.Idler); !has {
		return sleepLimit
	}
	e.mu.Unlock()
	defer e.mu.Lock()
	return health.Idle(ctx, sleepLimit)
}

func (e *Engine) sharesCPU() bool {
	return slices.Contains(e.SharesCPU[:e.Rank], true) || slices.Contains(e.SharesCPU[e.Rank+1:], true)
}

// idle runs rest without the lock, unless a context has ended: then it fails the communicator.
func (e *Engine) idle(ctx context.Context, rest func()) {
	cause := ctx.Err()
	for _, q := range e.active {
		for t := q.head; t != nil && cause == nil; t = t.next {
			cause = t.ctx.Err()
		}
	}
	e.idlers++
	e.mu.Unlock()
	if cause != nil {
		_ = e.Monitor.GiveUp(cause)
	} else {
		rest()
	}
	e.mu.Lock()
	e.idlers--
}

func yieldGoroutine() { runtime.Gosched() }

func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// background is the goroutine that advances tasks for which nobody is waiting yet.
type background struct {
	mu      sync.Mutex
	work    chan struct{}
	stopped bool
	running sync.WaitGroup
}

// Detach makes the queued tasks advance without a waiter.
func (e *Engine) Detach() {
	b := &e.background
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stopped {
		return
	}
	if b.work == nil {
		b.work = make(chan struct{}, 1)
		b.running.Go(func() {
			for range b.work {
				_ = e.Wait(context.Background(), nil) // the tasks' own waiters get the error
			}
		})
	}
	select {
	case b.work <- struct{}{}:
	default:
	}
}

func (b *background) stop() {
	b.mu.Lock()
	b.stopped = true
	if b.work != nil {
		close(b.work)
	}
	b.mu.Unlock()
	b.running.Wait()
}
