package diagnostic

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
)

const (
	firstPause   = 100 * time.Millisecond
	longestPause = time.Second
	// pausePerRank keeps thousands of ranks from flooding the holder's host and the name servers.
	pausePerRank = time.Millisecond
	// grace lets a rank's own rendezvous open before it acts on what may be another's Info.
	grace = 2 * time.Second
)

// Query asks all the sockets at once. It prefers a final finding to any other.
func Query(ctx context.Context, endpoints []socket.Endpoint, own Info) Finding {
	ctx, cancel := context.WithTimeout(ctx, queryTime)
	defer cancel()
	findings := make([]Finding, len(endpoints))
	var queries sync.WaitGroup
	for i, endpoint := range endpoints {
		queries.Go(func() { findings[i] = query(ctx, endpoint, own) })
	}
	queries.Wait()
	var best Finding
	for _, f := range findings {
		if best.Err == nil || f.Final {
			best = f
		}
	}
	return best
}

func query(ctx context.Context, endpoint socket.Endpoint, own Info) Finding {
	conn, err := new(net.Dialer).DialContext(ctx, endpoint.Network, endpoint.Address)
	if err != nil {
		return Finding{}
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var theirs Info
	if wire.WriteNote(conn, own) != nil || wire.ReadNote(conn, &theirs) != nil || theirs.Place != own.Place {
		return Finding{}
	}
	return own.judge(theirs, theirs.Vacant)
}

// Watch queries the sockets while a rank waits. A final finding ends the context, as its cause; of any other,
// warn is told once. Stop returns the last finding.
func Watch(ctx context.Context, endpoints []socket.Endpoint, own Info, warn func(error)) (_ context.Context, stop func() error) {
	due := time.Now().Add(grace)
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < 2*grace {
		due = time.Now().Add(time.Until(deadline) / 2)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var last error
	var watching sync.WaitGroup
	watching.Go(func() {
		longest := max(longestPause, time.Duration(own.Size)*pausePerRank)
		for pause := firstPause; ; pause = min(2*pause, longest) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
			if own.Overdue = time.Now().After(due); !own.Overdue {
				pause = min(pause, time.Until(due)/2+time.Millisecond)
			}
			f := Query(ctx, endpoints, own)
			if f.Err == nil {
				continue
			}
			if last = f.Err; own.Overdue && f.Final {
				cancel(f.Err)
			} else if own.Overdue {
				warn(f.Err)
				warn = func(error) {}
			}
		}
	})
	return ctx, func() error {
		cancel(nil)
		watching.Wait()
		return last
	}
}
