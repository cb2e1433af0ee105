package health

import (
	"sync/atomic"
	"time"

	"github.com/shoal/shoal/internal/fault"
	"github.com/shoal/shoal/internal/plan"
)

// Usage is one rank's counters, as shoal metrics and Python get them. It involves no other rank and no driver.
type Usage struct {
	Communicator string `json:"communicator"`
	Group        string `json:"group"`
	JobRank      int    `json:"job_rank"`
	Rank         int    `json:"rank"`
	Size         int    `json:"size"`
	// Calls has an entry for each collective, and each other kind of call, that the rank has made.
	Calls map[string]CallUsage `json:"calls"`
	// StalledSeconds is how long the rank's oldest wait has stood still.
	StalledSeconds float64 `json:"stalled_s"`
	// InUse is Monitor.InUse.
	InUse bool `json:"in_use"`
	// Failure is the kind of the communicator's error, if it has one.
	Failure string `json:"failure,omitempty"`
	Error   string `json:"error,omitempty"`
	Links
}

// CallUsage is a Tally in the units of metrics.
type CallUsage struct {
	Calls         uint64  `json:"calls"`
	Bytes         uint64  `json:"bytes"`
	Seconds       float64 `json:"time_s"`
	WaitedSeconds float64 `json:"waited_s"`
}

// Links describes what carries a rank's data.
type Links struct {
	// HostBytesSent is what calls on host memory have sent, by transport.
	HostBytesSent map[string]uint64 `json:"host_bytes_sent"`
	Adapters      []Adapter         `json:"adapters"`
}

// Adapter is a port that a rank uses.
type Adapter struct {
	Network        string  `json:"network"`
	Name           string  `json:"name"`
	Port           int     `json:"port"`
	BytesPerSecond float64 `json:"bytes_per_s"`
}

// DescribeLinks sets where Usage gets the rank's links. It must precede Start.
func (m *Monitor) DescribeLinks(describe func() Links) { m.links = describe }

// Usage returns the rank's counters.
func (m *Monitor) Usage() Usage {
	who := m.group.Mention(m.group.Rank())
	u := Usage{
		Communicator: m.Name(), Group: m.group.Label(), JobRank: who.JobRank, Rank: who.Rank, Size: m.Size(), Calls: map[string]CallUsage{},
		StalledSeconds: time.Duration(m.stalled.Load()).Seconds(), InUse: m.InUse(),
	}
	if failure := m.fault.Load(); failure != nil {
		u.Failure, u.Error, u.StalledSeconds = failure.Kind.String(), failure.Error(), 0
	}
	m.observing.RLock()
	defer m.observing.RUnlock()
	if m.links != nil && m.engines != nil {
		u.Links = m.links()
	}
	for kind, t := range m.tallies() {
		if t != (Tally{}) {
			u.Calls[plan.Collective(kind).String()] = CallUsage{t.Calls, t.Bytes, t.Time.Seconds(), t.Waited.Seconds()}
		}
	}
	return u
}

// tallies needs the observers' lock.
func (m *Monitor) tallies() (all Tallies) {
	for _, engine := range m.engines {
		if counting, ok := engine.(meter); ok {
			counting.AddTallies(&all)
		}
	}
	m.sampler.sample()
	m.sampler.mu.Lock()
	defer m.sampler.mu.Unlock()
	all.Add(&m.sampler.tallies)
	return all
}

// countWait adds time that the rank was seen to spend waiting to its tallies.
func (m *Monitor) countWait(wait Wait, elapsed time.Duration) {
	m.waited.Add(int64(elapsed))
	m.sampler.mu.Lock()
	defer m.sampler.mu.Unlock()
	m.sampler.tallies.Of(wait.Shape).Waited += elapsed
}

// failures counts, by kind, the communicators that have failed in this process, those that are closed too.
var failures [len(fault.Sentinels)]atomic.Uint64

// Failures returns those counts.
func Failures() map[string]uint64 {
	counts := map[string]uint64{}
	for kind := range failures {
		if fault.Kind(kind) != fault.Closed {
			counts[fault.Kind(kind).String()] = failures[kind].Load()
		}
	}
	return counts
}

// OwnSurvey is a survey of this rank alone, with all the calls that SHOAL_TRACE_CALLS has kept.
func (m *Monitor) OwnSurvey() Survey {
	reports := make(Reports, m.Size())
	own := m.Report()
	reports[m.group.Rank()] = own
	var logged Calls
	m.observing.RLock()
	defer m.observing.RUnlock()
	for _, engine := range m.engines {
		if logging, ok := engine.(meter); ok {
			logging.Logged(&logged)
		}
	}
	m.sampler.mu.Lock()
	defer m.sampler.mu.Unlock()
	for track := range logged {
		own.Calls[track] = mergeCalls(append(logged[track], m.sampler.logs[track].Entries()...), own.Calls[track])
	}
	return m.survey(reports)
}
