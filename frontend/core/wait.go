package main

// #include "entry.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

type scope struct {
	context.Context
	cancel context.CancelFunc
}

var scopes = table[scope]{missing: fault.Error{Kind: fault.Aborted, Detail: "the operation was cancelled"}}

//export shoal_go_scope_new
func shoal_go_scope_new(handle *C.shoal_scope, _ *C.shoal_error) C.int {
	ctx, cancel := context.WithCancel(context.Background())
	*handle = C.shoal_scope(scopes.add(scope{ctx, cancel}))
	return C.SHOAL_OK
}

//export shoal_go_scope_end
func shoal_go_scope_end(handle C.shoal_scope, e *C.shoal_error) C.int {
	s, err := scopes.take(uint64(handle))
	if err == nil {
		s.cancel()
	}
	return report(err, e)
}

func scopeOf(w *C.shoal_wait) (context.Context, error) {
	if w == nil || w.scope == 0 {
		return context.Background(), nil
	}
	s, err := scopes.get(uint64(w.scope))
	return s.Context, err
}

// contextOf leaves out the idle function.
func contextOf(w *C.shoal_wait) (ctx context.Context, cancel context.CancelFunc, err error) {
	if ctx, err = scopeOf(w); err != nil {
		return nil, nil, err
	}
	if w == nil || w.timeout_ns <= 0 {
		return ctx, func() {}, nil
	}
	ctx, cancel = context.WithTimeout(ctx, time.Duration(w.timeout_ns))
	return ctx, cancel, nil
}

// signalPeriod is how long a wait may hold back a signal, where it does.
const signalPeriod = 10 * time.Millisecond

func idles(w *C.shoal_wait) bool { return w != nil && w.idle != nil }

// idler is the context of a wait in an engine, which only polls Err.
type idler struct {
	context.Context
	wait      *C.shoal_wait
	last      time.Time
	cancelled atomic.Bool
}

var idlers = sync.Pool{New: func() any { return new(idler) }}

// Idle implements health.Idler.
func (i *idler) Idle() time.Duration {
	if !idles(i.wait) {
		C.shoal_deliver_signals()
		return signalPeriod
	}
	period, now := time.Duration(i.wait.idle_ns), time.Now()
	if i.last.IsZero() {
		i.last = now
	}
	if now.Sub(i.last) >= period && !i.cancelled.Load() {
		i.last = now
		i.cancelled.Store(C.shoal_call_idle(i.wait) != 0)
	}
	return period
}

func (i *idler) Err() error {
	if i.cancelled.Load() {
		return context.Canceled
	}
	return i.Context.Err()
}

// inEngine runs a function that waits in an engine, on this thread.
func inEngine(w *C.shoal_wait, run func(context.Context) error) error {
	ctx, cancel, err := contextOf(w)
	if err != nil {
		return err
	}
	defer cancel()
	if !idles(w) && !masksSignals {
		return run(ctx)
	}
	i := idlers.Get().(*idler)
	i.Context, i.wait, i.last = ctx, w, time.Time{}
	if err = run(i); err == nil && !i.cancelled.Load() { // a failed call's task keeps its context
		idlers.Put(i)
	}
	return err
}

// extensible is a context that is ended by hand, with an error of one's choice, so that its deadline can move.
type extensible struct {
	context.Context
	ended    context.Context
	deadline atomic.Pointer[time.Time]
}

func (x *extensible) Done() <-chan struct{} { return x.ended.Done() }

func (x *extensible) Err() error { return context.Cause(x.ended) }

func (x *extensible) Deadline() (deadline time.Time, ok bool) {
	if moved := x.deadline.Load(); moved != nil {
		return *moved, true
	}
	return deadline, false
}

// aside runs a function that waits outside the engines, which leaves this thread free to idle.
func aside(w *C.shoal_wait, run func(context.Context) error) error {
	parent, err := scopeOf(w)
	if err != nil {
		return err
	}
	ended, end := context.WithCancelCause(parent)
	defer end(nil)
	ctx, began := &extensible{Context: parent, ended: ended}, time.Now()
	expiry := func() <-chan time.Time {
		if w == nil || w.timeout_ns <= 0 {
			return nil
		}
		deadline := began.Add(time.Duration(w.timeout_ns))
		ctx.deadline.Store(&deadline)
		return time.After(time.Until(deadline))
	}
	expired := expiry()
	outcome := make(chan error, 1)
	go func() { outcome <- run(ctx) }()
	var ticks <-chan time.Time
	if idles(w) {
		ticks = time.Tick(max(time.Duration(w.idle_ns), 100*time.Microsecond))
	} else if masksSignals {
		ticks = time.Tick(signalPeriod)
	}
	for {
		select {
		case err := <-outcome:
			return err
		case <-expired:
			end(context.DeadlineExceeded)
		case <-ticks:
			switch {
			case !idles(w):
				C.shoal_deliver_signals()
			case C.shoal_call_idle(w) != 0:
				end(nil)
				return <-outcome
			default:
				expired = expiry()
			}
		}
	}
}
