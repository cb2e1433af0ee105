package net

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/lateness"
	"github.com/shoal/shoal/internal/net/adapter"
)

const (
	// departureTime lets the news of a rank's departure catch up with the end of its links.
	departureTime = 500 * time.Millisecond
	// verdictTime lets the group decide what became of a rank that refuses connections.
	verdictTime  = 2 * time.Second
	longestPause = 10 * time.Millisecond
)

// Drain returns when every peer's host has what was sent to it, the peer has left, or the context
// is cancelled. Call it before the group is closed, and use no link afterwards.
func (t *Transport) Drain(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, t.config.Timeout)
	defer cancel()
	var awaited atomic.Int64
	defer lateness.Watch(t.config, t.group.Subject(), "Close", func(context.Context) string {
		return t.describeBacklog(int(awaited.Load()))
	})()
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, longestPause) {
		waiting := slices.DeleteFunc(t.backend.Settle(), func(peer int) bool { return t.leaves(peer, 0) })
		if len(waiting) == 0 || errors.Is(ctx.Err(), context.Canceled) {
			return nil
		}
		awaited.Store(int64(waiting[0]))
		if ctx.Err() != nil {
			return fmt.Errorf("%s: %w; receive whatever is sent, or call Abort before Close", t.describeBacklog(waiting[0]), ctx.Err())
		}
		time.Sleep(pause)
	}
}

func (t *Transport) describeBacklog(peer int) string {
	return t.describe(peer) + " has not taken the data that was sent to it"
}

// leaves reports whether the peer has left the group, or does so within the limit.
func (t *Transport) leaves(peer int, limit time.Duration) bool {
	gone := t.group.Gone(peer)
	select {
	case <-gone:
		return true
	default:
	}
	select {
	case <-gone:
		return true
	case <-t.open.Done():
	case <-time.After(limit):
	}
	return false
}

// inquiries are the goroutines that find out why links broke, one for each peer.
type inquiries struct {
	mu      sync.Mutex
	peers   map[int]bool
	running sync.WaitGroup
	verdict sync.Once
}

func (q *inquiries) wait() { q.running.Wait() }

// failed reports a fault of this rank's own.
func (t *Transport) failed(cause error) {
	q := &t.inquiries
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.open.Err() == nil && t.options.Failed != nil {
		q.running.Go(func() { q.verdict.Do(func() { t.options.Failed(cause) }) })
	}
}

// broken fails the transport unless the peer has left, which is for the group to report.
func (t *Transport) broken(peer int, cause error) {
	q := &t.inquiries
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.peers[peer] || t.open.Err() != nil || t.options.Failed == nil {
		return
	}
	if q.peers == nil {
		q.peers = map[int]bool{}
	}
	q.peers[peer] = true
	q.running.Go(func() {
		if t.stillPresent(peer) {
			q.verdict.Do(func() { t.options.Failed(&LinkError{Peer: peer, Cause: cause, who: t.describe(peer)}) })
		}
	})
}

func (t *Transport) stillPresent(peer int) bool {
	select {
	case <-t.open.Done():
		return false
	case <-time.After(departureTime):
	}
	conn, err := t.group.Dial(t.open, peer, t.firstTag()+probeTag)
	if err == nil {
		_ = conn.Close() // it has served its purpose
	}
	// A firewall refuses as a rank that has gone does, but then no news of a departure follows.
	if _, refused := errors.AsType[*bootstrap.DepartedError](err); refused && t.leaves(peer, verdictTime) {
		return false
	}
	return !errors.Is(err, bootstrap.ErrClosed) && t.open.Err() == nil
}

func (t *Transport) describe(rank int) string {
	return t.group.Who(rank).String()
}

// LinkError reports a link that broke while both of its ranks were in the group.
type LinkError struct {
	Peer  int
	Cause error
	who   string
}

func (e *LinkError) Error() string {
	if _, advises := errors.AsType[*adapter.Error](e.Cause); advises {
		return fmt.Sprintf("its link to %s broke although that rank has not left: %v", e.who, e.Cause)
	}
	return fmt.Sprintf("its link to %s broke although that rank has not left: %v; check the network and the firewalls between them",
		e.who, e.Cause)
}

func (e *LinkError) Unwrap() error { return e.Cause }
