package socket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

const (
	headStart    = 100 * time.Millisecond // of each endpoint over the next
	connectTime  = 5 * time.Second
	longestPause = 250 * time.Millisecond
	strangerRest = time.Second
	mostHangUps  = 8
	// timePerDialer is the extra time that a dial gets for each other process that dials at once. A handshake needs far
	// less.
	timePerDialer = 4 * time.Millisecond
	// pausePerDialer lengthens the pause between tries for each process that dials, since every try may ask a name server.
	pausePerDialer = 250 * time.Microsecond
)

// DataConnectTime is how long to try for a call's connection, whose failure would end the job. It outlasts the default
// silence after which heartbeats name a host that is cut off.
const DataConnectTime = 75 * time.Second

// UnreachableError says what happened at each endpoint.
type UnreachableError struct {
	// Refused means that some host answered, and nothing there listens for this key.
	Refused bool
	Reasons []string
}

func (e *UnreachableError) Error() string { return strings.Join(e.Reasons, "; ") }

// Refused reports whether err shows that the listener is gone, rather than slow or cut off.
func Refused(err error) bool {
	var unreachable *UnreachableError
	return errors.As(err, &unreachable) && unreachable.Refused
}

// Dial connects to the first of the endpoints that proves the key, preferring earlier ones. The listener must
// exist already. The error is an *UnreachableError, unless Incompatible holds or the fault is this process's.
func Dial(ctx context.Context, key wire.Key, endpoints []Endpoint) (net.Conn, error) {
	return race(ctx, dialer{key: key}, endpoints)
}

// DialFor is Dial that tries again for so long when a connection times out, as one does while its listener's queue is
// full or the network drops packets.
func DialFor(ctx context.Context, key wire.Key, endpoints []Endpoint, retry time.Duration) (net.Conn, error) {
	return race(ctx, dialer{key: key, retryFor: retry}, endpoints)
}

// DialAmong is Dial for one of many that come at once. A listener whose queue is full ignores new connections as a
// host that is cut off does, so it gets more time the more there are.
func DialAmong(ctx context.Context, key wire.Key, endpoints []Endpoint, dialers int) (net.Conn, error) {
	return race(ctx, dialer{key: key, among: dialers, retryFor: time.Duration(dialers) * timePerDialer}, endpoints)
}

// Await is DialAmong for a listener that may not exist yet: it keeps trying until ctx ends.
func Await(ctx context.Context, key wire.Key, endpoints []Endpoint, dialers int) (net.Conn, error) {
	return race(ctx, dialer{key: key, retries: true, among: dialers}, endpoints)
}

// race overlaps its attempts, so that an endpoint that swallows them delays the others by headStart at most.
func race(ctx context.Context, d dialer, endpoints []Endpoint) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	endpoints = withZones(endpoints)
	conns, errs := make([]net.Conn, len(endpoints)), make([]error, len(endpoints))
	var attempts sync.WaitGroup
	for i, endpoint := range endpoints {
		turn, yield := context.WithTimeout(ctx, headStart)
		attempts.Go(func() {
			defer yield()
			conns[i], errs[i] = d.persist(ctx, endpoint, yield)
			if conns[i] != nil || hopeless(errs[i]) {
				cancel()
			}
		})
		<-turn.Done()
		if ctx.Err() != nil {
			break
		}
	}
	attempts.Wait()

	var winner net.Conn
	for _, conn := range conns {
		if winner == nil {
			winner = conn
		} else if conn != nil {
			_ = conn.Close()
		}
	}
	if winner != nil {
		rememberZone(winner)
		return winner, nil
	}
	return nil, summarize(endpoints, errs)
}

func summarize(endpoints []Endpoint, errs []error) error {
	var summary UnreachableError
	for i, err := range errs {
		if hopeless(err) {
			return Explain(err)
		}
		if err == nil {
			continue
		}
		summary.Refused = summary.Refused || errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, wire.ErrStranger)
		if detailed := (*net.OpError)(nil); errors.As(err, &detailed) {
			err = detailed.Err
		}
		summary.Reasons = append(summary.Reasons, fmt.Sprintf("%s: %v", endpoints[i], err))
	}
	return &summary
}

func hopeless(err error) bool { return Incompatible(err) || OutOfDescriptors(err) }

type dialer struct {
	key      wire.Key
	retries  bool
	among    int           // how many dial at once, if that is known
	retryFor time.Duration // after tries that time out
}

// pause returns the rest before the next try.
func (d dialer) pause(waited time.Duration) time.Duration {
	return min(500*time.Microsecond+waited/8, max(longestPause, time.Duration(d.among)*pausePerDialer))
}

// persist calls failed after each attempt that fails, and in the end returns the last telling error.
func (d dialer) persist(ctx context.Context, endpoint Endpoint, failed func()) (net.Conn, error) {
	start := time.Now()
	var last error
	for hangUps := 0; ; {
		conn, err := d.attempt(ctx, endpoint)
		if err == nil || hopeless(err) {
			return conn, err
		}
		failed()
		if hungUp(err) {
			if hangUps++; hangUps > mostHangUps {
				err = wire.ErrStranger
			}
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		pause := d.pause(time.Since(start))
		if errors.Is(err, wire.ErrStranger) {
			pause = max(pause, strangerRest)
		}
		// A listener hangs up when it is closing or found us too slow. EAGAIN is a Unix socket's full backlog.
		passing := hungUp(err) || errors.Is(err, unix.EAGAIN)
		if timedOut, ok := errors.AsType[net.Error](err); ok && timedOut.Timeout() {
			passing = passing || time.Since(start) < d.retryFor
		}
		if !d.retries && !passing || !sleep(ctx, pause) {
			return nil, last
		}
	}
}

func (d dialer) attempt(ctx context.Context, endpoint Endpoint) (net.Conn, error) {
	options := net.Dialer{KeepAlive: -1}
	if endpoint.Network != "unix" { // which never waits, so that a limit could only fail a process that is starved
		options.Timeout = connectTime
	}
	conn, err := options.DialContext(ctx, endpoint.Network, endpoint.Address)
	if err != nil {
		return nil, err
	}
	if err := Introduce(ctx, conn, d.key); err != nil {
		return nil, err
	}
	return conn, nil
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// CloseWith closes conn when ctx ends or when the returned function is called. What was written is still delivered.
func CloseWith(ctx context.Context, conn net.Conn) (end func()) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	return func() {
		stop()
		_ = conn.Close()
	}
}
