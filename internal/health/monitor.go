package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/bootstrap"
)

const (
	tick = 50 * time.Millisecond
	// grace lets a call finish whose data a rank delivered just before it left.
	grace = 200 * time.Millisecond
	// patience is how long a rank may take to answer a question.
	patience = 500 * time.Millisecond
)

// Monitor watches one rank of a communicator and holds its sticky error.
type Monitor struct {
	group   *bootstrap.Group
	timeout time.Duration
	engines []Engine

	fault     atomic.Pointer[Fault]
	failing   sync.Mutex
	healthy   context.Context
	endHealth context.CancelFunc
	alert     chan struct{}
	stop      context.CancelFunc
	running   sync.WaitGroup

	mu        sync.Mutex
	farewells map[int]*report
}

// NewMonitor returns a monitor for engines to report to. Start sets it going.
func NewMonitor(group *bootstrap.Group, timeout time.Duration) *Monitor {
	m := &Monitor{group: group, timeout: timeout, alert: make(chan struct{}, 1), farewells: map[int]*report{}}
	m.healthy, m.endHealth = context.WithCancel(context.Background())
	return m
}

// Start watches the engines until Stop.
func (m *Monitor) Start(engines ...Engine) {
	m.engines = engines
	ctx, stop := context.WithCancel(context.Background())
	m.stop = stop
	m.group.Serve(func([]byte) []byte { return m.report().encode() })
	m.running.Go(func() { m.listen(ctx) })
	m.running.Go(func() { m.watch(ctx) })
}

// Stop ends all waits with a Closed fault that only this rank sees, and returns the rank's farewell.
// The monitor does not touch the engines afterwards.
func (m *Monitor) Stop() []byte {
	m.stop()
	m.running.Wait()
	last := m.report()
	last.Waits = nil
	farewell := last.encode()
	m.group.Serve(func([]byte) []byte { return farewell })
	m.fail(&Fault{Kind: Closed, Detail: "Close was called before the call was complete"}, false)
	m.failing.Lock()
	defer m.failing.Unlock()
	m.engines = nil
	return farewell
}

// Err returns the communicator's fault, or nil.
func (m *Monitor) Err() error {
	if fault := m.fault.Load(); fault != nil {
		return fault
	}
	return nil
}

// Guard runs a step that talks to the other ranks outside the engines. A fault ends it, and if it
// fails for want of a rank, so does the communicator.
func (m *Monitor) Guard(ctx context.Context, step func(context.Context) error) error {
	if err := m.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.healthy, cancel)()
	err := step(ctx)
	if err == nil {
		return nil
	}
	if fault := Explain(err, m.group.Peers()); fault != nil {
		m.fail(fault, true)
	} else if ctx.Err() != nil {
		return m.GiveUp(ctx.Err())
	}
	return cmp.Or(m.Err(), err)
}

// Alert makes the monitor look at the engines now.
func (m *Monitor) Alert() {
	select {
	case m.alert <- struct{}{}:
	default:
	}
}

// Abort fails the communicator on every rank, naming this one.
func (m *Monitor) Abort() { m.fail(m.blameSelf(Aborted, "called Abort", nil), true) }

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
		fault := m.diagnoseTimeout(context.Background(), "its deadline passed")
		fault.Cause = cause
		m.fail(fault, true)
	default:
		m.fail(m.blameSelf(Aborted, "cancelled a call that was under way", cause), true)
	}
	return m.Err()
}

// Departed reports whether a rank has closed its communicator.
func (m *Monitor) Departed(rank int) bool { return m.farewell(rank) != nil }

// fail tells the peers first: once the caller has its error it may exit, and they would blame it.
func (m *Monitor) fail(fault *Fault, announce bool) {
	m.failing.Lock()
	defer m.failing.Unlock()
	if m.fault.Load() != nil {
		return
	}
	if announce {
		m.group.Announce((&report{Fault: fault}).encode())
	}
	m.fault.Store(fault)
	m.endHealth()
	for _, engine := range m.engines {
		engine.Halt()
	}
}

func (m *Monitor) culprit(rank int, call string) Culprit {
	peer := m.group.Peers()[rank]
	return Culprit{Rank: rank, Host: peer.Hostname, PID: peer.PID, Call: call}
}

func (m *Monitor) blameSelf(kind Kind, did string, cause error) *Fault {
	self := m.culprit(m.group.Rank(), "")
	return &Fault{Kind: kind, Culprits: []Culprit{self}, Detail: fmt.Sprintf("%v %s", self, did), Cause: cause}
}

func (m *Monitor) farewell(rank int) *report {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.farewells[rank]
}

// listen adopts the faults that other ranks found, and notes the ranks that leave.
func (m *Monitor) listen(ctx context.Context) {
	var lost *Fault
	var verdict <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case message := <-m.group.Announcements():
			m.adopt(decodeReport(message))
		case <-verdict:
			m.fail(lost, true)
		case departure := <-m.group.Departures():
			if departure.Closed {
				m.noteFarewell(departure.Rank, decodeReport(departure.Farewell))
			} else if lost == nil {
				lost, verdict = m.lostRank(departure), time.After(grace)
			}
		}
	}
}

func (m *Monitor) adopt(r *report) {
	if r != nil && r.Fault != nil {
		m.fail(r.Fault, false)
	}
}

func (m *Monitor) noteFarewell(rank int, last *report) {
	m.adopt(last)
	if last == nil {
		last = &report{}
	}
	m.mu.Lock()
	m.farewells[rank] = last
	m.mu.Unlock()
}

func (m *Monitor) lostRank(departure bootstrap.Departure) *Fault {
	culprit := m.culprit(departure.Rank, "")
	what := "exited or was killed without closing the communicator"
	if departure.Silent {
		what = "has been silent for longer than SHOAL_PEER_TIMEOUT: it is frozen, or its host is cut off"
	}
	return &Fault{Kind: RankLost, Culprits: []Culprit{culprit}, Detail: fmt.Sprintf("%v %s", culprit, what)}
}
