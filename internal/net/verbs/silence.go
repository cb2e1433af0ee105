package verbs

import (
	"fmt"
	"time"
)

// silence is how long a connection has waited for an acknowledgement. The peer's adapter gives those, whatever its
// process does. Adapters keep this time too, but with a large NCCL_IB_TIMEOUT they outlast a call's deadline, and
// Soft-RoCE takes 7 retries for no limit.
type silence struct {
	since time.Time // zero if nothing is awaited
	after uint64    // that many acknowledgements
}

// longestSilence leaves an adapter four times its nominal time, as InfiniBand's specification does.
func (n *network) longestSilence() time.Duration {
	return max(time.Second, 4*min(retryTime(n.timeout, n.config.IBRetries), n.config.Timeout/6))
}

// checkSilences has a sleeper look again soon if an acknowledgement is awaited, since no event says that none came.
func (n *network) checkSilences() {
	const pause = 100 * time.Millisecond
	now, awaits := time.Now(), false
	for _, c := range n.conns {
		c.checkSilence(now)
		awaits = awaits || !c.since.IsZero()
	}
	switch {
	case !awaits:
	case n.reminder == nil:
		n.reminder = time.AfterFunc(pause, n.ring)
	default:
		n.reminder.Reset(pause)
	}
}

// checkSilence fails the connection, and not the adapter, since the peer may only have left.
func (c *conn) checkSilence(now time.Time) {
	overdue := !c.since.IsZero() && now.Sub(c.since) > c.network.longestSilence()
	if overdue {
		c.poll() // nobody may have looked since
	}
	switch {
	case c.err != nil || c.acknowledged == c.started:
		c.silence = silence{}
	case c.since.IsZero() || c.after != c.acknowledged:
		c.silence = silence{now, c.acknowledged}
	case overdue:
		c.err = c.broke(fmt.Sprint("nothing was acknowledged for ", now.Sub(c.since).Round(100*time.Millisecond)), checkPath)
		c.network.ring()
	}
}
