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

// contextOf leaves out the idle function.
func contextOf(w *C.shoal_wait) (ctx context.Context, cancel context.CancelFunc, err error) {
	ctx = context.Background()
	if w != nil && w.scope != 0 {
		s, err := scopes.get(uint64(w.scope))
		if err != nil {
			return nil, nil, err
		}
		ctx = s.Context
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

// aside runs a function that waits outside the engines, which leaves this thread free to idle.
func aside(w *C.shoal_wait, run func(context.Context) error) error {
	ctx, cancel, err := contextOf(w)
	if err != nil {
		return err
	}
	defer cancel()
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	outcome := make(chan error, 1)
	go func() { outcome <- run(ctx) }()
	if !idles(w) && !masksSignals {
		return <-outcome
	}
	period := signalPeriod
	if idles(w) {
		period = max(time.Duration(w.idle_ns), 100*time.Microsecond)
	}
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case err := <-outcome:
			return err
		case <-ticker.C:
			if !idles(w) {
				C.shoal_deliver_signals()
			} else if C.shoal_call_idle(w) != 0 {
				interrupt()
				return <-outcome
			}
		}
	}
}
