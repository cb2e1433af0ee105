package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/gather"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// meeting is where ranks that do not know each other yet come together.
type meeting struct {
	key    wire.Key
	local  socket.Endpoint
	remote []socket.Endpoint // none if every rank is on the machine that holds the meeting
	// heldByRank means that a rank opens the meeting when it joins. Otherwise it has been open since NewID.
	heldByRank bool
	hint       string // what to check if it never opens
	secretless bool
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

// hold opens a meeting that a rank holds, and attends it.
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
	v := m.serve(cfg, listeners)
	ctx, release := v.server.Needing(ctx)
	defer release()
	defer v.close(ctx)
	m.remote = nil
	g, err := m.attend(ctx, cfg, rank, size)
	if errors.Is(ctx.Err(), context.Canceled) {
		v.table.Abandon(rank)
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
	dial := socket.Dial
	if m.heldByRank {
		dial = socket.Await
	}
	conn, err := dial(ctx, m.key, append([]socket.Endpoint{m.local}, m.remote...))
	if unreachable := (*socket.UnreachableError)(nil); errors.As(err, &unreachable) {
		return nil, m.explainAbsence(ctx, err)
	}
	if err != nil {
		return nil, err
	}
	a := applicant{cfg: cfg, key: m.key, rank: rank, self: describeSelf(cfg), proven: socket.AddrPort(conn.LocalAddr()).Addr()}
	a.self.atMeeting = !a.proven.IsValid()
	seat := gather.Sit(conn, gather.Claim{Rank: rank, Size: size, Who: a.self.describe(rank)})
	g, err := a.form(ctx, seat)
	seat.Leave(ctx, err)
	if errors.Is(err, gather.ErrNoAnswer) {
		if m.heldByRank && ctx.Err() == nil {
			return nil, &DepartedError{Rank: 0}
		}
		return nil, m.explainAbsence(ctx, err)
	}
	if err == nil && m.secretless && rank == 0 {
		g.warnIfOpen()
	}
	return g, err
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

var openJobWarning sync.Once

func (g *Group) warnIfOpen() {
	if g.spansMachines() || slices.ContainsFunc(g.members, func(m member) bool { return m.hostID != g.members[0].hostID }) {
		openJobWarning.Do(func() {
			g.server.Log.Warn("this job spans hosts and has no secret, so anyone who can reach them could join it: " +
				"give every rank the same random SHOAL_SECRET")
		})
	}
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
