package onesided

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/lateness"
	"github.com/shoal/shoal/internal/memory"
)

// nobody is what a wait that is over waits for.
const nobody = -1

// partingTime lets the last frames of a peer that has left arrive.
const partingTime = time.Second

func hasLeft(group *bootstrap.Group, peer int) bool {
	select {
	case <-group.Gone(peer):
		return true
	default:
		return false
	}
}

// awaitPeers polls until awaited says nobody, or gives an error. The time is bounded like a call's.
func awaitPeers(ctx context.Context, group *bootstrap.Group, cfg *config.Config, awaited func() (peer int, err error)) error {
	peer, err := awaited()
	if peer == nobody || err != nil {
		return err
	}
	if _, has := ctx.Deadline(); !has {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cfg.Timeout)
		defer cancel()
	}
	first := group.Who(peer)
	defer lateness.Watch(cfg, group.Subject(), "closing a window", func(context.Context) string {
		return fmt.Sprintf("A put to or from %v is still under way", first)
	})()
	const longestPause = 5 * time.Millisecond
	for pause := 20 * time.Microsecond; peer != nobody && err == nil; pause = min(2*pause, longestPause) {
		if cause := ctx.Err(); cause != nil {
			kind := fault.Aborted
			if errors.Is(cause, context.DeadlineExceeded) {
				kind = fault.Timeout
			}
			return &fault.Error{Kind: kind, Detail: fmt.Sprintf("a put to or from rank %d is still under way", peer), Cause: cause}
		}
		time.Sleep(pause)
		peer, err = awaited()
	}
	return err
}

// await calls awaited under the lock. If that does not come to an end, the communicator fails.
func (a *Agent) await(ctx context.Context, awaited func() (peer int)) error {
	err := awaitPeers(ctx, a.Group, a.Config, func() (int, error) {
		if !a.lock() {
			return nobody, a.Monitor.Err()
		}
		defer a.mu.Unlock()
		defer a.Network.Interrupt() // whoever sleeps there must prepare again
		return awaited(), nil
	})
	if err != nil {
		a.fail(err)
	}
	return a.Monitor.Err()
}

// anyOrigin returns a peer that is still there and whose origin meets the condition, or nobody.
func (a *Agent) anyOrigin(condition func(*origin) bool) (peer int) {
	for peer, o := range a.origins {
		if condition(o) && !hasLeft(a.Group, peer) {
			return peer
		}
	}
	return nobody
}

// Flush returns when the puts that have been started have landed.
func (a *Agent) Flush(ctx context.Context) error {
	var questions []*Put
	if a.lock() {
		for peer, o := range a.origins {
			if o.unconfirmed || o.oldest != nil {
				questions = append(questions, &Put{Peer: peer, Counter: NoCounter, Confirm: true})
				o.add(questions[len(questions)-1])
			}
		}
		a.mu.Unlock()
	}
	return a.await(ctx, func() int {
		if questions = slices.DeleteFunc(questions, func(p *Put) bool { return p.Done() || hasLeft(a.Group, p.Peer) }); len(questions) == 0 {
			return nobody
		}
		return questions[0].Peer
	})
}

// Withdraw undoes Expose. Nothing touches the window afterwards, even if the communicator has failed.
func (a *Agent) Withdraw(ctx context.Context, number int) error {
	a.mu.Lock()
	e, mark := a.windows[number], a.Sink.Mark()
	delete(a.windows, number)
	a.mu.Unlock()
	if e == nil {
		return nil
	}
	start := time.Now()
	err := a.await(ctx, func() int {
		for _, t := range a.targets {
			if t.lane.holds(e) && (!hasLeft(a.Group, t.peer) || time.Since(start) < partingTime) {
				return t.peer
			}
		}
		if peer := a.anyOrigin(func(o *origin) bool { return o.holds(e) }); peer != nobody {
			return peer
		}
		if !a.deregister(e) || !a.Sink.Landed(mark) {
			return a.Group.Rank()
		}
		return nobody
	})
	if err != nil {
		_ = a.halt() // err says more
	}
	return err
}

// deregister first abandons the frames that still hold the window, whose peers have left.
func (a *Agent) deregister(e *exposure) (done bool) {
	done = true
	for _, t := range a.targets {
		t.abandoned = t.abandoned || t.lane.holds(e)
		done = t.lane.deregister(e) && done
	}
	for _, o := range a.origins {
		done = o.lane.deregister(e) && done
	}
	return done
}

// Drain returns when the network has sent all that was started. Meanwhile the agent must go on working, because
// the peers may be draining too.
func (a *Agent) Drain(ctx context.Context) error {
	a.draining.Store(true)
	return a.await(ctx, func() int {
		for _, t := range a.targets {
			if !t.heard && !hasLeft(a.Group, t.peer) {
				return t.peer
			}
		}
		return a.anyOrigin(func(o *origin) bool { return !o.idle() })
	})
}

// Settle follows Drain and the end of the passes. It returns when the peers' hosts have what was sent.
func (a *Agent) Settle(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.halted {
		return nil
	}
	return a.Network.Drain(ctx)
}

// halt closes the network, which is the only way to take back memory that it has been given.
func (a *Agent) halt() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.halted = true
	a.cancel()
	return a.Network.Close()
}

// Close frees everything. Call it once the group is closed.
func (a *Agent) Close() error {
	err := a.halt()
	a.running.Wait()
	for _, mapped := range a.mapped {
		err = errors.Join(err, memory.Unmap(mapped))
	}
	a.mapped = nil
	return err
}
