package watch

import (
	"slices"
	"time"
)

// processInterval is how often neighbouring processes on this machine are looked at.
const processInterval = 200 * time.Millisecond

// pingsPerTimeout sets how long a link may be quiet before a ping, as a share of the peer timeout.
const pingsPerTimeout = 16

// heartbeatInterval returns 0 if there is nothing to check.
func (m *Monitor) heartbeatInterval() time.Duration {
	var interval time.Duration
	if m.PeerTimeout > 0 && m.size > 1 {
		interval = max(m.PeerTimeout/pingsPerTimeout, time.Millisecond)
	}
	nearby := slices.ContainsFunc(m.Processes, func(p Process) bool { return p.PID != 0 && p != m.Processes[m.Rank] })
	if nearby && (interval == 0 || interval > processInterval) {
		return processInterval
	}
	return interval
}

// heartbeat measures silence in ticks, not by the clock. A process that was stopped or starved misses ticks, and
// so does not blame others for the time in which it could not listen.
func (m *Monitor) heartbeat(interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-ticker.C:
		}
		m.mu.Lock()
		for rank, n := range m.neighbours {
			if n.process != nil && n.process.endedLately(interval/2) {
				m.ended(rank, n)
				m.repair()
			} else if m.PeerTimeout > 0 && (n.dialing || len(n.links) > 0) && m.state == watching {
				m.countSilence(rank, n, interval)
			}
		}
		m.mu.Unlock()
	}
}

func (m *Monitor) countSilence(rank int, n *neighbour, interval time.Duration) {
	if n.pinged {
		if n.unanswered += interval; n.unanswered >= m.PeerTimeout && (n.unreachable || m.GivesUpStopped) {
			m.conclude(Departure{Rank: rank, Silent: true})
			m.repair()
		}
	} else if n.quiet += interval; n.quiet >= m.PeerTimeout/pingsPerTimeout {
		n.pinged = true
		n.ping()
	}
}

// Ping tries the links to a rank now, if there are any. One that has been reset shows it only when it is used.
func (m *Monitor) Ping(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := m.neighbours[rank]; n != nil {
		n.ping()
	}
}
