package socket

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/shoal/shoal/internal/bootstrap/wire"
)

// A connection that proves nothing costs a descriptor for a while: less long when there is a crowd of them.
const (
	handshakeTime        = 10 * time.Second
	crowdedHandshakeTime = time.Second
	crowd                = 128
)

// A server works on this many new connections at a time, each for pacedTime at most. When thousands of ranks come
// at once, the rest wait in the kernel's queue, where they cost no descriptor.
const (
	mostPaced = 2 * crowd
	pacedTime = 5 * time.Second
)

// starvationTime is how long a server may lack descriptors before the calls that need it fail.
const starvationTime = time.Second

// Handler owns a connection that has proved its key.
type Handler func(ctx context.Context, conn net.Conn)

// Server accepts connections and hands on those that prove its key. Set the fields, then call Start.
type Server struct {
	Listeners []net.Listener
	Key       wire.Key
	Log       *slog.Logger
	// Handle runs in a goroutine of its own and owns conn. Close cancels ctx and waits for it.
	Handle Handler
	// Route, if set, replaces Key and Handle by those for the key that a connection names. It returns no handler for
	// an unknown one.
	Route func(name wire.Digest) (wire.Key, Handler)

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	paced   chan struct{}

	mu       sync.Mutex
	unproven list.List // of arrival, oldest first
	trouble  error
	needy    list.List // of context.CancelCauseFunc
}

type arrival struct {
	conn net.Conn
	at   time.Time
}

// Start begins to accept.
func (s *Server) Start() {
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.paced = make(chan struct{}, mostPaced)
	if s.Route == nil {
		s.Route = func(wire.Digest) (wire.Key, Handler) { return s.Key, s.Handle }
	}
	s.Add(s.Listeners)
}

// Add accepts on further listeners, which the caller closes before Close.
func (s *Server) Add(listeners []net.Listener) {
	for _, listener := range listeners {
		s.running.Go(func() { s.accept(s.ctx, listener) })
	}
}

// Admit takes a connection that has come in some other way. It does not block, and must not follow Close.
func (s *Server) Admit(conn net.Conn) { s.running.Go(func() { s.admit(conn, func() {}) }) }

// StopListening frees the addresses and leaves connections alone.
func (s *Server) StopListening() { CloseAll(s.Listeners) }

// Close stops everything and waits for the handlers.
func (s *Server) Close() {
	s.StopListening()
	s.cancel()
	s.running.Wait()
}

// Drain is Close, but first gives the connections that it has accepted some time to be served.
func (s *Server) Drain(limit time.Duration) {
	s.StopListening()
	defer time.AfterFunc(limit, s.cancel).Stop()
	s.running.Wait()
	s.cancel()
}

// Trouble returns the first thing that kept out what may have been a rank, or nil.
func (s *Server) Trouble() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trouble
}

// Needing returns a context for a call that needs the server. It ends, with the cause, if the server stays out
// of descriptors: the call could only time out, and blame the ranks that were kept out.
func (s *Server) Needing(ctx context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	entry := s.needy.PushBack(cancel)
	return ctx, func() {
		cancel(nil)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.needy.Remove(entry)
	}
}

func (s *Server) starve(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for entry := s.needy.Front(); entry != nil; entry = entry.Next() {
		entry.Value.(context.CancelCauseFunc)(cause)
	}
}

func (s *Server) accept(ctx context.Context, listener net.Listener) {
	const pause = 20 * time.Millisecond
	var failing time.Duration
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			s.Report(Explain(err))
			if failing += pause; failing >= starvationTime && OutOfDescriptors(err) {
				s.starve(Explain(err))
				failing = 0
			}
			sleep(ctx, pause)
			continue
		}
		failing = 0
		done := s.pace(ctx)
		entry := s.arrive(conn)
		s.running.Go(func() {
			defer done()
			s.admit(conn, func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.unproven.Remove(entry)
			})
		})
	}
}

func (s *Server) admit(conn net.Conn, afterHandshake func()) {
	var handle Handler
	err := handshake(s.ctx, conn, func() error {
		return wire.AdmitAny(conn, func(name wire.Digest) (key wire.Key, found bool) {
			key, handle = s.Route(name)
			return key, handle != nil
		})
	})
	if afterHandshake(); err == nil {
		_ = conn.SetDeadline(time.Time{})
		handle(s.ctx, conn)
	} else if Incompatible(err) {
		s.Report(err)
	}
}

// pace waits until there is room for a new connection.
func (s *Server) pace(ctx context.Context) (done func()) {
	select {
	case s.paced <- struct{}{}:
	case <-ctx.Done():
		return func() {}
	}
	overdue := time.AfterFunc(pacedTime, func() { <-s.paced })
	return func() {
		if overdue.Stop() {
			<-s.paced
		}
	}
}

func (s *Server) arrive(conn net.Conn) *list.Element {
	now := time.Now()
	_ = conn.SetDeadline(now.Add(handshakeTime))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unproven.Len() >= crowd {
		oldest := s.unproven.Remove(s.unproven.Front()).(arrival)
		_ = oldest.conn.SetDeadline(oldest.at.Add(crowdedHandshakeTime))
	}
	return s.unproven.PushBack(arrival{conn, now})
}

// Report notes what kept out a possible rank. It logs only once, so that a stranger cannot fill the log.
func (s *Server) Report(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trouble == nil {
		s.trouble = err
		s.Log.Warn("turned a connection away", "reason", err)
	}
}
