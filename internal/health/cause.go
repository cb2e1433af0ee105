package health

import (
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/shoal/shoal/internal/fault"
)

// A failure spreads: the program that gets it aborts its other communicators, closes them or exits, and so fails ranks that
// have never heard of the first culprit. So a worker (usually a process) remembers its first failure. Before the program can
// act, it tells the peers in its other communicators, without failing them. Later errors then name that failure first. The
// failure "stands" until the program shows that it has recovered, by making a communicator or by completing a call after a
// while. The same peers are then told of the recovery.

const (
	// recoveryTime is how long after a failure a collective shows that the program has gone on.
	recoveryTime = 10 * time.Second
	// causeTopics is where the topics of such news start, above those of Shrink's rounds. Those of recoveries follow.
	causeTopics = 1 << 20
)

// cause is the failure that stands for a worker.
type cause struct {
	first *fault.Error
	at    time.Time
	// own says that one of the worker's communicators has failed. Otherwise it has only heard of the failure.
	own bool
}

// deliberate is true of an abort, with which many programs end every communicator. It explains only further aborts.
func (c *cause) deliberate() bool { return c.first.Kind == fault.Aborted }

// note reports whether the failure is the first of the worker's own.
func (w *worker) note(first *fault.Error, own bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.overcome != nil && first.Kind == fault.RankLost && amongProcesses(first.Culprits, w.overcome.Culprits) {
		return false
	}
	old, fresh := w.cause.Load(), &cause{first, time.Now(), own}
	switch {
	case old == nil, old.deliberate() && !fresh.deliberate():
	case own && !old.own && !fresh.deliberate():
	default:
		return false
	}
	w.cause.Store(fresh)
	return own
}

// forget drops the failure that stands, if it is at least that old, and returns it.
func (w *worker) forget(age time.Duration) *cause {
	c := w.cause.Load()
	if c == nil || time.Since(c.at) < age {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.cause.CompareAndSwap(c, nil) {
		return nil
	}
	if c.first.Kind == fault.RankLost {
		w.overcome = c.first
	}
	return c
}

// noteRecovery forgets a failure that the worker has only heard of.
func (w *worker) noteRecovery(first *fault.Error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c := w.cause.Load(); c != nil && !c.own && amongProcesses(first.Culprits, c.first.Culprits) {
		w.cause.Store(nil)
	}
}

// goOn notes that the program has recovered from the failure that stands, if that is at least as old as the given age.
func (m *Monitor) goOn(age time.Duration) {
	if c := m.worker.Load().forget(age); c != nil && c.own && !c.deliberate() {
		m.tellWorkersPeers(2*causeTopics, Report{Fault: c.first, Elsewhere: true, Overcome: true})
	}
}

// tellWorkersPeers announces news of a failure in the worker's communicators that still work, and returns them.
func (m *Monitor) tellWorkersPeers(topics int, r Report) []*Monitor {
	// Many ranks may have this news at once, and a topic bounds how much of it travels.
	topic, news := topics+int(crc32.ChecksumIEEE(encode(processesOf(r.Fault.Culprits)))%causeTopics), encodeNews(r)
	told := m.siblings()
	if r.Overcome {
		told = append(told, m)
	}
	told = slices.DeleteFunc(told, func(other *Monitor) bool { return other.Err() != nil })
	for _, other := range told {
		other.group.Announce(topic, news)
	}
	return told
}

// spread notes this communicator's failure, and tells the worker's others if it is the first.
func (m *Monitor) spread(failure *fault.Error) {
	first := failure.First()
	if !m.worker.Load().note(first, true) || first.Kind == fault.Aborted {
		return
	}
	others := m.tellWorkersPeers(causeTopics, Report{Fault: first, Elsewhere: true})
	for start := time.Now(); len(others) > 0 && time.Since(start) < grace; others = others[1:] {
		others[0].group.Flush()
	}
}

// afterCause makes an error about ranks that have left start with the failure that stands, unless both blame the same ranks.
func (m *Monitor) afterCause(failure *fault.Error) *fault.Error {
	if c := m.worker.Load().cause.Load(); c != nil && !c.deliberate() && !amongProcesses(failure.Culprits, c.first.Culprits) {
		return failure.After(c.first)
	}
	return failure
}

// explainAbort says why the program has most likely called Abort: for a failure, or because its own limit has passed
// while ranks were late.
func (m *Monitor) explainAbort() *fault.Error {
	c := m.worker.Load().cause.Load()
	if c == nil || c.deliberate() {
		for _, monitor := range append([]*Monitor{m}, m.siblings()...) {
			if late := monitor.standingWarning(); late != nil && monitor.Err() == nil {
				failure := m.blameSelf(fault.Aborted, "called Abort after this warning: "+late.Detail, nil)
				failure.Origin = late.First()
				return failure
			}
		}
	}
	if c == nil || c.deliberate() && amongProcesses(c.first.Culprits, []fault.Culprit{m.culprit(m.group.Rank(), "")}) {
		return m.blameSelf(fault.Aborted, "called Abort", nil)
	}
	return m.blameSelf(fault.Aborted, "aborted this communicator", nil).After(c.first)
}

// processesOf identifies ranks by host, pid and job rank, which are the same in every communicator.
func processesOf(ranks []fault.Culprit) (processes []string) {
	for _, rank := range ranks {
		processes = append(processes, fmt.Sprint(rank.Host, " ", rank.PID, " ", rank.JobRank))
	}
	return processes
}

func amongProcesses(some, all []fault.Culprit) bool {
	known := processesOf(all)
	slices.Sort(known)
	return !slices.ContainsFunc(processesOf(some), func(process string) bool {
		_, found := slices.BinarySearch(known, process)
		return !found
	})
}
