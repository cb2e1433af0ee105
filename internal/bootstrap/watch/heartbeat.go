package watch

import (
	"time"

	"github.com/shoal/shoal/internal/pulse"
)

// pingsPerTimeout sets how long a link may be quiet before a ping, as a share of the peer timeout.
const pingsPerTimeout = 16

var heartbeats pulse.Set

// heartbeatInterval returns 0 if there is nothing to check.
func (m *Monitor) heartbeatInterval() time.Duration {
	if m.PeerTimeout == 0 || m.size == 1 {
		return 0
	}
	return max(m.PeerTimeout/pingsPerTimeout, time.Millisecond)
}

// heartbeat measures silence in ticks, not by the clock. A process that was stopped or starved misses ticks, and
// so does not blame others for the time in which it could not listen.
func (m *Monitor) heartbeat(interval time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for rank, n := range m.neighbours {
		if (n.dialing || len(n.links) > 0) && m.state == watching {
			m.countSilence(rank, n, interval)
		}
	}
}

func (m *Monitor) countSilence(rank int, n *neighbour, interval time.Duration) {
	for _, l := range n.links {
		if heard := l.conn.Heard(); heard != l.heard {
			l.heard = heard
			n.heard()
		}
	}
	if n.pinged {
		if n.unanswered += interval; n.unanswered >= m.PeerTimeout && (n.unreachable || m.GivesUpStopped) {
			m.conclude(Departure{Rank: rank, Silent: true})
			m.repair()
		}
	} else if n.quiet += interval; n.quiet >= m.PeerTimeout/pingsPerTimeout {
		n.pinged = true
		for _, l := range n.links {
			l.conn.Ping()
		}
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
