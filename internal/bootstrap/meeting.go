package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/gather"
	"github.com/shoal/shoal/internal/bootstrap/notice"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// rivalTime is how long a rank spends on telling others that it is there twice.
const rivalTime = 2 * time.Second

// meeting is where ranks that do not know each other yet come together.
type meeting struct {
	key    wire.Key
	local  socket.Endpoint
	remote []socket.Endpoint // none if every rank is on the machine that holds the meeting
	// heldByRank means that a rank opens the meeting when it joins. Otherwise it has been open since NewID.
	heldByRank bool
	hint       string // what to check if it never opens
	boards     boards
}

// venue is the serving side of a meeting.
type venue struct {
	table  *gather.Table
	server *socket.Server
}

func (m meeting) serve(cfg *config.Config, listeners []net.Listener) venue {
	table := gather.NewTable()
	server := &socket.Server{Listeners: listeners, Key: m.key, Log: cfg.Logger(), Handle: table.Serve}
	// The addresses are free again before any rank can go on to the next meeting.
	table.OnFull, table.Trouble = server.StopListening, server.Trouble
	server.Start()
	return venue{table, server}
}

func (v venue) close(ctx context.Context) {
	v.table.Close(ctx)
	v.server.Close()
}

// hold opens a rendezvous that a rank holds, and attends it.
func (m meeting) hold(ctx context.Context, cfg *config.Config, rank, size int) (*Group, error) {
	local, err := m.local.Listen()
	if errors.Is(err, unix.EADDRINUSE) {
		// Another process has this rank's role. Its meeting will tell everyone.
		return m.attend(ctx, cfg, rank, size)
	}
	if err != nil {
		return nil, err
	}
	listeners := []net.Listener{local}
	if len(m.remote) > 0 {
		public, err := listenOnAnyPort(m.remote)
		if err != nil {
			_ = local.Close()
			return nil, fmt.Errorf("%w: set %s to this host and a free port", err, cfg.Spelling("SHOAL_COMM_ID"))
		}
		listeners = append(listeners, public)
	}
	g, err := m.preside(ctx, cfg, m.serve(cfg, listeners), rank, size)
	if errors.Is(err, notice.ErrRival) {
		// Claiming the seat at the rival's table tells all its ranks.
		brief, cancel := context.WithTimeout(ctx, rivalTime)
		defer cancel()
		m.boards = boards{}
		if g, _ := m.attend(brief, cfg, rank, size); g != nil {
			_ = g.Close(nil)
		}
	}
	return g, err
}

// preside attends a rendezvous that this rank has opened, and then closes it.
func (m meeting) preside(ctx context.Context, cfg *config.Config, v venue, rank, size int) (*Group, error) {
	ctx, release := v.server.Needing(ctx)
	defer release()
	own := m.boards.noticeOf(cfg, rank, size)
	remove := m.boards.post(ctx, own, v)
	// A process with the same rank on another host would otherwise wait at a rendezvous of its own.
	ctx, stop := notice.Watch(ctx, slices.Concat(m.boards.open.remote, m.boards.started.all()), own, v.server.Report)
	inside := m
	inside.remote, inside.boards = nil, boards{}
	g, err := inside.attend(ctx, cfg, rank, size)
	if errors.Is(ctx.Err(), context.Canceled) {
		v.table.Abandon(rank)
	}
	remove()
	v.close(ctx)
	_ = stop() // a finding has ended ctx
	if err == nil {
		m.boards.postStart(own, g)
	} else if !errors.Is(err, notice.ErrRival) {
		m.boards.postFailure(v, m.boards.failed.listen)
	}
	return g, err
}

// listenOnAnyPort takes the first port that is free, on all interfaces: the name that other hosts use for this
// one may resolve differently here.
func listenOnAnyPort(endpoints []socket.Endpoint) (listener net.Listener, err error) {
	for _, endpoint := range endpoints {
		_, port, _ := net.SplitHostPort(endpoint.Address)
		endpoint.Address = ":" + port
		if listener, err = endpoint.Listen(); err == nil {
			break
		}
	}
	return listener, err
}

func (m meeting) attend(ctx context.Context, cfg *config.Config, rank, size int) (*Group, error) {
	holder := "the process that made the ID"
	if m.heldByRank {
		holder = "rank 0"
	}
	watched, stop := watchJoining(cfg, rank, holder)
	defer stop()
	conn, err := m.dial(ctx, cfg, rank, size)
	if err != nil {
		return nil, err
	}
	a := applicant{cfg: cfg, key: m.key, rank: rank, self: describeSelf(cfg), proven: socket.AddrPort(conn.LocalAddr()).Addr()}
	a.self.atMeeting = !a.proven.IsValid()
	seat := gather.Sit(conn, gather.Claim{Rank: rank, Size: size, Who: a.self.describe(rank)})
	watched.Store(seat)
	g, err := a.form(ctx, seat)
	seat.Leave(ctx, err)
	if errors.Is(err, gather.ErrNoAnswer) {
		if m.heldByRank && ctx.Err() == nil {
			return nil, &DepartedError{Rank: 0}
		}
		return nil, m.explainAbsence(ctx, err)
	}
	return g, err
}

// dial reads the boards if it cannot get in.
func (m meeting) dial(ctx context.Context, cfg *config.Config, rank, size int) (net.Conn, error) {
	endpoints, own := append([]socket.Endpoint{m.local}, m.remote...), m.boards.noticeOf(cfg, rank, size)
	dial := socket.Dial
	var finding func() error
	if m.heldByRank {
		dial = socket.Await
		ctx, finding = notice.Watch(ctx, slices.Concat(m.boards.open.all(), m.boards.failed.all(), m.boards.started.all()), own, func(err error) {
			cfg.Logger().Warn("still waiting for this job's rendezvous", "reason", err)
		})
		defer func() { _ = finding() }()
	}
	conn, err := dial(ctx, m.key, endpoints)
	if _, unreachable := errors.AsType[*socket.UnreachableError](err); !unreachable {
		return conn, err
	}
	if !m.heldByRank {
		own.Overdue = true // an ID's rendezvous never opens again
		if f := notice.Visit(ctx, m.boards.failed.all(), own); f.Final {
			return nil, f.Err
		}
	} else if found := finding(); found != nil {
		m.hint = found.Error()
	} else {
		m.hint += "; it may also have given up and exited before this rank came"
	}
	return nil, m.explainAbsence(ctx, err)
}

// isNearby reports whether the rendezvous is open on this machine, to this user.
func (m meeting) isNearby(ctx context.Context) bool {
	conn, err := socket.Dial(ctx, m.key, []socket.Endpoint{m.local})
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// explainAbsence is for a meeting that could not be reached or did not answer.
func (m meeting) explainAbsence(ctx context.Context, err error) error {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return context.Cause(ctx)
	case m.heldByRank:
		return &MissingError{Ranks: []int{0}, Hint: fmt.Sprintf("it holds the meeting: %v; %s", err, m.hint)}
	}
	return errors.Join(fmt.Errorf("cannot reach the process that made the ID (%w): %s", err, m.hint), ctx.Err())
}

func checkPlace(rank, size int) error {
	if size < 1 || size > MaxRanks {
		return fmt.Errorf("a group cannot have %d ranks: use 1 to %d", size, MaxRanks)
	}
	if rank < 0 || rank >= size {
		return fmt.Errorf("there is no rank %d among %d: use 0 to %d", rank, size, size-1)
	}
	return nil
}
