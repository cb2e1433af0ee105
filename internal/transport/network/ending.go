package network

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
)

const (
	// departureTime lets the news of a rank's departure catch up with the end of its links.
	departureTime = 500 * time.Millisecond
	longestPause  = 10 * time.Millisecond
)

// Drain returns when every peer's host has what was sent to it, or the peer has left. Call it before
// the group is closed, and use no link afterwards.
func (t *Transport) Drain(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, t.config.Timeout)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel()
	present := map[int]context.Context{}
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, longestPause) {
		waiting := slices.DeleteFunc(t.carrier.Settle(), func(peer int) bool {
			if present[peer] == nil {
				present[peer] = t.whilePresent(ctx, peer, &watching)
			}
			return present[peer].Err() != nil
		})
		if len(waiting) == 0 {
			return nil
		}
		if ctx.Err() != nil {
			return fmt.Errorf("%s has not taken the data that was sent to it: %w; receive whatever is sent, or call Abort before Close",
				t.describe(waiting[0]), ctx.Err())
		}
		time.Sleep(pause)
	}
}

// whilePresent returns a context that ends if the peer leaves the group before ctx ends.
func (t *Transport) whilePresent(ctx context.Context, peer int, watching *sync.WaitGroup) context.Context {
	present, left := context.WithCancel(t.open)
	watching.Go(func() {
		// Nobody dials this tag.
		if _, _ = t.group.Accept(ctx, peer, t.firstTag()+silentTag); ctx.Err() == nil {
			left()
		}
	})
	return present
}

// inquiries are the goroutines that find out why links broke, one for each peer.
type inquiries struct {
	mu      sync.Mutex
	peers   map[int]bool
	running sync.WaitGroup
	verdict sync.Once
}

func (q *inquiries) wait() { q.running.Wait() }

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
	_, departed := errors.AsType[*bootstrap.DepartedError](err)
	return !departed && !errors.Is(err, bootstrap.ErrClosed) && t.open.Err() == nil
}

func (t *Transport) describe(rank int) string {
	peer := t.group.Peers()[rank]
	return fmt.Sprintf("rank %d (%s, pid %d)", rank, peer.Hostname, peer.PID)
}

// LinkError reports a link that broke while both of its ranks were in the group.
type LinkError struct {
	Peer  int
	Cause error
	who   string
}

func (e *LinkError) Error() string {
	return fmt.Sprintf("its link to %s broke although that rank has not left: %v; check the network and the firewalls between them",
		e.who, e.Cause)
}

func (e *LinkError) Unwrap() error { return e.Cause }
