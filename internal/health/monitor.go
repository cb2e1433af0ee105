package health

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
	"github.com/shoal/shoal/internal/config"
)

const (
	tick = 50 * time.Millisecond
	// grace lets a call finish whose data a rank delivered just before it left.
	grace = 200 * time.Millisecond
)

// Monitor watches one rank of a communicator and holds its sticky error.
type Monitor struct {
	group  *bootstrap.Group
	config *config.Config

	fault      atomic.Pointer[Fault]
	failing    sync.Mutex
	healthy    context.Context
	endHealth  context.CancelFunc
	untilAbort context.Context
	abort      context.CancelFunc
	alert      chan struct{}
	running    sync.WaitGroup
	stop       context.CancelFunc
	waited     atomic.Int64

	// An engine may fail the communicator while it holds a lock that observers need, so they must not hold
	// failing. Changing engines takes both locks.
	observing sync.RWMutex
	engines   []Engine

	mu        sync.Mutex
	farewells map[int]*Report
	lost      []bootstrap.Departure
	step      Step
	shrinking shrinking
	// late is the warning that stands, if any.
	late string
}

// NewMonitor returns a monitor for engines to report to. Start sets it going.
func NewMonitor(group *bootstrap.Group, cfg *config.Config) *Monitor {
	m := &Monitor{group: group, config: cfg, alert: make(chan struct{}, 1), farewells: map[int]*Report{}}
	m.healthy, m.endHealth = context.WithCancel(context.Background())
	m.untilAbort, m.abort = context.WithCancel(context.Background())
	return m
}

// Start watches the engines until Stop.
func (m *Monitor) Start(engines ...Engine) {
	m.setEngines(engines)
	ctx, stop := context.WithCancel(context.Background())
	m.stop = stop
	m.group.Serve(m.answer)
	m.running.Go(func() { m.listen(ctx) })
	if Checked {
		m.running.Go(m.watch)
	}
	process.add(m)
}

// Stop ends all waits with a Closed fault that only this rank sees, and returns the rank's farewell.
// The monitor does not touch the engines afterwards.
func (m *Monitor) Stop() []byte {
	process.remove(m)
	last := m.Report()
	last.Waits, last.Step, last.Late, last.Closed = nil, Step{}, "", true
	farewell := encodeNews(*last)
	m.group.Serve(func([]byte) []byte { return farewell })
	m.fail(&Fault{Kind: Closed, Detail: "Close was called before the call was complete"}, false)
	m.stop()
	m.running.Wait()
	m.setEngines(nil)
	return farewell
}

func (m *Monitor) setEngines(engines []Engine) {
	m.observing.Lock()
	defer m.observing.Unlock()
	m.failing.Lock()
	defer m.failing.Unlock()
	m.engines = engines
}

// Err returns the communicator's fault, or nil.
func (m *Monitor) Err() error {
	if fault := m.fault.Load(); Checked && fault != nil {
		return fault
	}
	return nil
}

// Alert makes the monitor look at the engines now.
func (m *Monitor) Alert() {
	select {
	case m.alert <- struct{}{}:
	default:
	}
}

// Abort fails the communicator on every rank, naming this one. A program that aborts after a warning has reached its
// own limit, so the others hear who was late too.
func (m *Monitor) Abort() {
	fault := m.blameSelf(Aborted, "called Abort", nil)
	m.mu.Lock()
	if m.late != "" {
		fault.Detail += " after this warning: " + m.late
	}
	m.mu.Unlock()
	m.fail(fault, true)
	m.abort()
}

// UntilAbort returns a context that Abort ends, even after Stop.
func (m *Monitor) UntilAbort() context.Context { return m.untilAbort }

// Fail fails the communicator on every rank for an error of this one, and returns the fault. An
// error that is no Fault is the device's.
func (m *Monitor) Fail(err error) error {
	fault := &Fault{Kind: Device, Detail: err.Error(), Cause: err}
	errors.As(err, &fault)
	m.fail(m.blameSelf(fault.Kind, "failed: "+fault.Detail, fault.Cause), true)
	return m.Err()
}

// GiveUp fails the communicator because the context of an unfinished call has ended, and returns the
// fault. The caller must hold no engine's lock.
func (m *Monitor) GiveUp(cause error) error {
	switch {
	case m.Err() != nil:
	case errors.Is(cause, context.DeadlineExceeded):
		m.fail(m.diagnoseTimeout("its deadline passed", nil), true)
	default:
		m.fail(m.blameSelf(Aborted, "cancelled a call that was under way", cause), true)
	}
	return m.Err()
}

// fail tells the peers first: once the caller has its error it may exit, and they would blame it.
func (m *Monitor) fail(fault *Fault, announce bool) {
	m.failing.Lock()
	defer m.failing.Unlock()
	if m.fault.Load() != nil {
		return
	}
	if announce {
		m.group.Announce(encodeNews(Report{Fault: fault}))
	}
	m.group.Flush()
	m.fault.Store(fault)
	m.endHealth()
	for _, engine := range m.engines {
		engine.Halt()
	}
}

func (m *Monitor) culprit(rank int, call string) Culprit {
	culprit := identify(m.group.Peers(), rank)
	culprit.Call = call
	return culprit
}

func (m *Monitor) blameSelf(kind Kind, did string, cause error) *Fault {
	self := m.culprit(m.group.Rank(), "")
	return &Fault{Kind: kind, Culprits: []Culprit{self}, Detail: fmt.Sprintf("%v %s", self, did), Cause: cause}
}
