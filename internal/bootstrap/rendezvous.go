package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shoal/shoal/internal/bootstrap/diagnostic"
	"github.com/shoal/shoal/internal/bootstrap/rendezvous"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// rivalTime is how long a rank spends on telling others that it is there twice.
const rivalTime = 2 * time.Second

// rendezvousPoint is where ranks that do not know each other yet find each other.
type rendezvousPoint struct {
	key    wire.Key
	local  socket.Endpoint
	remote []socket.Endpoint // none if every rank is on the machine that holds the rendezvous
	// heldByRank means that a rank opens the rendezvous when it joins. Otherwise it has been open since NewID.
	heldByRank  bool
	hint        string // what to check if it never opens
	diagnostics diagnostics
	// ids are all that a scalable start was given, if there are several. This point is that of the first.
	ids []ID
}

// root is the serving side of a rendezvous, like NCCL's bootstrap root.
type root struct {
	ranks   *rendezvous.Server
	sockets *socket.Server
}

func (p rendezvousPoint) serve(cfg *config.Config, listeners []net.Listener) root {
	ranks := rendezvous.NewServer()
	sockets := &socket.Server{Listeners: listeners, Key: p.key, Log: cfg.Logger(), Handle: ranks.Serve}
	// The addresses are free again before any rank can go on to the next rendezvous.
	ranks.OnFull, ranks.Trouble = sockets.StopListening, sockets.Trouble
	ranks.Dial, ranks.Who = dialID, describeSelf(cfg).String()
	sockets.Start()
	return root{ranks, sockets}
}

func (r root) close(ctx context.Context) {
	// A rank that is just arriving at a relay would take its silence for the cause of the failure.
	if r.ranks.Close(ctx); r.ranks.Relays() {
		r.sockets.Drain(time.Second)
	}
	r.sockets.Close()
}

// hold opens a rendezvous that a rank holds, and joins it.
func (p rendezvousPoint) hold(ctx context.Context, cfg *config.Config, rank, size int) (*Group, error) {
	local, err := p.local.Listen()
	if errors.Is(err, unix.EADDRINUSE) {
		// Another process has this rank's role. Its rendezvous will tell everyone.
		return p.join(ctx, cfg, rank, size)
	}
	if err != nil {
		return nil, err
	}
	listeners := []net.Listener{local}
	if len(p.remote) > 0 {
		public, err := listenOnAnyPort(p.remote)
		if err != nil {
			_ = local.Close()
			return nil, fmt.Errorf("%w: set %s to this host and a free port", err, cfg.Spelling("SHOAL_COMM_ID"))
		}
		listeners = append(listeners, public)
	}
	g, err := p.joinAsHolder(ctx, cfg, p.serve(cfg, listeners), rank, size)
	if errors.Is(err, diagnostic.ErrRival) {
		// Claiming this rank at the rival's rendezvous tells all its ranks.
		brief, cancel := context.WithTimeout(ctx, rivalTime)
		defer cancel()
		p.diagnostics = diagnostics{}
		if g, _ := p.join(brief, cfg, rank, size); g != nil {
			_ = g.Close(nil)
		}
	}
	return g, err
}

// joinAsHolder joins a rendezvous that this rank has opened, and then closes it.
func (p rendezvousPoint) joinAsHolder(ctx context.Context, cfg *config.Config, r root, rank, size int) (*Group, error) {
	ctx, release := r.sockets.Needing(ctx)
	defer release()
	own := p.diagnostics.infoOf(cfg, rank, size)
	stopServing := p.diagnostics.serveOpen(ctx, own, r)
	// A process with the same rank on another host would otherwise wait at a rendezvous of its own.
	ctx, stop := diagnostic.Watch(ctx, slices.Concat(p.diagnostics.open.remote, p.diagnostics.started.all()), own, r.sockets.Report)
	inside := p
	inside.remote, inside.diagnostics = nil, diagnostics{}
	g, err := inside.join(ctx, cfg, rank, size)
	if errors.Is(ctx.Err(), context.Canceled) {
		r.ranks.Abandon(rank)
	}
	stopServing()
	r.close(ctx)
	_ = stop() // a finding has ended ctx
	if err == nil {
		p.diagnostics.serveStarted(own, g)
	} else if !errors.Is(err, diagnostic.ErrRival) {
		p.diagnostics.serveFailure(r, p.diagnostics.failed.listen)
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

func (p rendezvousPoint) join(ctx context.Context, cfg *config.Config, rank, size int) (*Group, error) {
	holder := "the process that made the ID"
	if p.heldByRank {
		holder = "rank 0"
	}
	watched, stop := watchJoining(cfg, rank, holder)
	defer stop()
	e, err := p.enter(ctx, cfg, rank, size)
	if err != nil {
		return nil, err
	}
	j := joiner{cfg: cfg, key: p.key, rank: rank, self: describeSelf(cfg), proven: socket.AddrPort(e.conn.LocalAddr()).Addr()}
	if !j.proven.IsValid() {
		j.self.nearRoot = 1 + e.index
	}
	g, err := j.formAt(ctx, e, rendezvous.Claim{Rank: rank, Size: size, Who: j.self.describe(rank)}, watched)
	if !errors.Is(err, rendezvous.ErrNoAnswer) {
		return g, err
	}
	if p.heldByRank && ctx.Err() == nil {
		return nil, &DepartedError{Rank: 0}
	}
	if e.index > 0 { // the first ID's rendezvous may have failed before this one was needed
		if failure := p.askWhyClosed(ctx, cfg, rank, size); failure != nil {
			return nil, failure
		}
	}
	return nil, p.explainAbsence(ctx, err)
}

func (p rendezvousPoint) endpoints() []socket.Endpoint {
	return append([]socket.Endpoint{p.local}, p.remote...)
}

// dial asks the diagnostic sockets if it cannot get in.
func (p rendezvousPoint) dial(ctx context.Context, cfg *config.Config, rank, size int) (net.Conn, error) {
	var conn net.Conn
	var err error
	var finding func() error
	if p.heldByRank {
		sockets := slices.Concat(p.diagnostics.open.all(), p.diagnostics.failed.all(), p.diagnostics.started.all())
		ctx, finding = diagnostic.Watch(ctx, sockets, p.diagnostics.infoOf(cfg, rank, size), func(err error) {
			cfg.Logger().Warn("still waiting for this job's rendezvous", "reason", err)
		})
		defer func() { _ = finding() }()
		conn, err = socket.Await(ctx, p.key, p.endpoints(), size)
	} else {
		conn, err = socket.DialAmong(ctx, p.key, p.endpoints(), size)
	}
	if _, unreachable := errors.AsType[*socket.UnreachableError](err); !unreachable {
		return conn, err
	}
	if !p.heldByRank {
		if failure := p.askWhyClosed(ctx, cfg, rank, size); failure != nil {
			return nil, failure
		}
	} else if found := finding(); found != nil {
		p.hint = found.Error()
	} else {
		p.hint += "; it may also have given up and exited before this rank came"
	}
	return nil, p.explainAbsence(ctx, err)
}

// askWhyClosed returns nil unless an ID's rendezvous has failed without this rank.
func (p rendezvousPoint) askWhyClosed(ctx context.Context, cfg *config.Config, rank, size int) error {
	own := p.diagnostics.infoOf(cfg, rank, size)
	own.Overdue = true // an ID's rendezvous never opens again
	if f := diagnostic.Query(ctx, p.diagnostics.failed.all(), own); f.Final {
		return f.Err
	}
	return nil
}

// isNearby reports whether the rendezvous is open on this machine, to this user.
func (p rendezvousPoint) isNearby(ctx context.Context) bool {
	conn, err := socket.Dial(ctx, p.key, []socket.Endpoint{p.local})
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// explainAbsence is for a rendezvous that could not be reached or did not answer.
func (p rendezvousPoint) explainAbsence(ctx context.Context, err error) error {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return context.Cause(ctx)
	case p.heldByRank:
		return &MissingError{Ranks: []int{0}, Hint: fmt.Sprintf("it holds the rendezvous: %v; %s", err, p.hint)}
	}
	return errors.Join(fmt.Errorf("cannot reach the process that made the ID (%w): %s", err, p.hint), ctx.Err())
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
