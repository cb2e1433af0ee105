// Package health ends the waits that cannot succeed, and names the rank at fault.
//
// Engines only record their calls and say what they are waiting for. A monitor looks at that a few times a second. When
// something stands still it asks the other ranks, and then warns or fails the communicator. docs/glossary.md defines worker,
// step, track, gossip and final status.
package health

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
	"github.com/shoal/shoal/internal/fault"
)

const (
	tick = 50 * time.Millisecond
	// grace lets a call finish whose data a rank delivered just before it left.
	grace = 200 * time.Millisecond

	deadlinePassed = "its deadline passed"
)

// Monitor watches one rank of a communicator, and holds the error with which that has failed.
type Monitor struct {
	group  *bootstrap.Group
	config *config.Config

	fault      atomic.Pointer[fault.Error]
	failing    sync.Mutex
	healthy    context.Context
	endHealth  context.CancelFunc
	untilAbort context.Context
	abort      context.CancelFunc
	alert      chan struct{}
	running    sync.WaitGroup
	open       context.Context // ends at Stop
	stop       context.CancelFunc
	shared     singleflight.Group // see askShared
	waited     atomic.Int64
	stalled    atomic.Int64 // the age of the oldest stall
	// worker is private to this monitor until Start finds the one that it shares with others.
	worker atomic.Pointer[worker]
	// timeout is zero until SetTimeout.
	timeout atomic.Int64

	// An engine may fail the communicator while it holds a lock that observers need, so they must not hold
	// failing. Changing engines takes both locks.
	observing sync.RWMutex
	engines   []Engine
	sampler   sampler
	links     func() Links

	mu            sync.Mutex
	finalStatuses map[int]*Report
	closed        []int // their ranks, in the order of their arrival
	lost          map[int]bootstrap.Departure
	step          Step
	shrinking     shrinking
	// late is the warning that stands, if any.
	late *fault.Error
	// stepStarted is when the rank entered its latest step.
	stepStarted time.Time
}

// NewMonitor returns a monitor for engines to report to. Start sets it going.
func NewMonitor(group *bootstrap.Group, cfg *config.Config) *Monitor {
	m := &Monitor{
		group: group, config: cfg, alert: make(chan struct{}, 1),
		finalStatuses: map[int]*Report{}, lost: map[int]bootstrap.Departure{},
	}
	m.worker.Store(&worker{})
	m.open, m.stop = context.WithCancel(context.Background())
	m.healthy, m.endHealth = context.WithCancel(context.Background())
	m.untilAbort, m.abort = context.WithCancel(context.Background())
	return m
}

// Start watches the engines until Stop.
func (m *Monitor) Start(engines ...Engine) {
	m.setEngines(engines)
	process.add(m)
	m.goOn(0)
	m.group.Serve(m.answer)
	m.running.Go(func() { m.listen(m.open) })
	if Checked {
		m.running.Go(m.watch)
	}
}

// Stop ends all waits with a Closed fault that only this rank sees, and returns the rank's final status.
// The monitor does not touch the engines afterwards.
func (m *Monitor) Stop() []byte {
	process.remove(m)
	last := m.Report()
	last.Waits, last.Step, last.Late, last.Stalled, last.Closed = nil, Step{}, "", 0, true
	if m.large() { // ranks that made the same calls then leave the same status, which crosses each link once
		last = &Report{Calls: Calls{untimed(last.Calls[HostCollectives]), untimed(last.Calls[DeviceCollectives])}, Closed: true}
	}
	finalStatus := encodeNews(*last)
	m.group.Serve(func([]byte) []byte { return finalStatus })
	m.fail(&fault.Error{Kind: fault.Closed, Detail: "Close was called before the call was complete"}, false)
	m.stop()
	m.running.Wait()
	m.setEngines(nil)
	return finalStatus
}

func (m *Monitor) setEngines(engines []Engine) {
	m.observing.Lock()
	defer m.observing.Unlock()
	m.failing.Lock()
	defer m.failing.Unlock()
	m.engines = engines
	m.sampler.follow(engines, m.config.TraceCalls)
}

// Err returns the communicator's fault, or nil.
func (m *Monitor) Err() error {
	if failure := m.fault.Load(); Checked && failure != nil {
		return failure
	}
	return nil
}

// SetTimeout replaces SHOAL_TIMEOUT for the engines' waits.
func (m *Monitor) SetTimeout(timeout time.Duration) { m.timeout.Store(int64(timeout)) }

// Alert makes the monitor look at the engines now.
func (m *Monitor) Alert() {
	select {
	case m.alert <- struct{}{}:
	default:
	}
}

// Abort fails the communicator on every rank, naming this one, and what has led to that if anything has.
func (m *Monitor) Abort() {
	m.fail(m.explainAbort(), true)
	m.abort()
}

// UntilAbort returns a context that Abort ends, even after Stop.
func (m *Monitor) UntilAbort() context.Context { return m.untilAbort }

// Fail fails the communicator on every rank for an error of this one, and returns the fault. An
// error that is no fault.Error is the device's. Its text may name ranks by their numbers here, as in "rank 1".
func (m *Monitor) Fail(err error) error {
	failure := &fault.Error{Kind: fault.Device, Detail: err.Error(), Cause: err}
	errors.As(err, &failure)
	m.fail(m.blameSelf(failure.Kind, "failed: "+m.group.Translate(failure.Detail), failure.Cause), true)
	return m.Err()
}

// GiveUp fails the communicator because the context of an unfinished call has ended, and returns the
// fault. The caller must hold no engine's lock.
func (m *Monitor) GiveUp(cause error) error {
	switch {
	case m.Err() != nil:
	case errors.Is(cause, context.DeadlineExceeded):
		m.fail(m.diagnoseTimeout(deadlinePassed, nil), true)
	default:
		m.fail(m.blameSelf(fault.Aborted, "cancelled a call that was under way", cause), true)
	}
	return m.Err()
}

// fail stores the fault, and tells the peers before the caller can see it. The caller may exit once it has its error, and
// the peers would then blame this rank.
func (m *Monitor) fail(failure *fault.Error, announce bool) {
	m.failing.Lock()
	defer m.failing.Unlock()
	if m.fault.Load() != nil {
		return
	}
	if announce {
		m.group.Announce(0, encodeNews(Report{Fault: failure}))
	}
	m.group.Flush()
	if failure.Kind != fault.Closed {
		failures[failure.Kind].Add(1)
		m.spread(failure)
	}
	m.fault.Store(failure)
	m.endHealth()
	for _, engine := range m.engines {
		engine.Halt()
	}
}

func (m *Monitor) culprit(rank int, call string) fault.Culprit {
	culprit := m.group.Who(rank)
	culprit.Call = call
	return culprit
}

// spell describes a call, whose peer may have another number in the job.
func (m *Monitor) spell(call fmt.Stringer) string { return m.group.Translate(call.String()) }

// jobRanks returns the ranks' numbers in the job.
func (m *Monitor) jobRanks(ranks []int) []int {
	numbers := make([]int, len(ranks))
	for i, rank := range ranks {
		numbers[i] = m.group.Mention(rank).JobRank
	}
	return numbers
}

func (m *Monitor) blameSelf(kind fault.Kind, did string, cause error) *fault.Error {
	self := m.culprit(m.group.Rank(), "")
	return &fault.Error{Kind: kind, Culprits: []fault.Culprit{self}, Detail: fmt.Sprintf("%v %s", self, did), Cause: cause}
}
