package bootstrap

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/shoal/shoal/internal/bootstrap/diagnostic"
	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// diagnostics says where a rendezvous describes itself while it is open, and after it has ended either way. These
// sockets are apart from its own addresses, which the program may want back.
type diagnostics struct {
	info                  diagnostic.Info
	open, failed, started diagnosticSockets
}

// diagnosticSockets are alternatives: a server takes the first of each kind that is free.
type diagnosticSockets struct{ local, remote []socket.Endpoint }

func jobDiagnostics(cfg *config.Config, job launcher.Job, occasion string) diagnostics {
	places := func(name string, count int) (p diagnosticSockets) {
		for i := range count {
			p.local = append(p.local, diagnosticSocket(fmt.Sprint(name, " ", job.Address, " ", i)))
		}
		p.remote = endpointsAt(cfg, job.Hosts, launcher.SparePorts(name)[:count])
		return p
	}
	return diagnostics{
		info: diagnostic.Info{
			Place: wire.DigestOf("notice", job.Name), Occasion: occasion, Labels: job.Labels,
			Holds: job.Holds, OneHost: len(job.Hosts) == 0,
		},
		// Jobs that differ only in their labels must find each other's.
		open:    places("open "+job.Name, 3),
		failed:  places("failed "+job.Identity()+" "+occasion, 1),
		started: places("started "+job.Identity()+" "+occasion, 1),
	}
}

// idDiagnostics returns the diagnostics of an ID's rendezvous. It has sockets only for a failure, because whoever has the ID
// gets in while the rendezvous is open.
func idDiagnostics(name string, remote []socket.Endpoint) diagnostics {
	return diagnostics{
		info:   diagnostic.Info{Place: wire.DigestOf("notice", name)},
		failed: diagnosticSockets{[]socket.Endpoint{diagnosticSocket(name)}, remote},
	}
}

// diagnosticSocket, unlike socket.Local, is the same for all users.
func diagnosticSocket(name string) socket.Endpoint {
	return socket.Endpoint{Network: "unix", Address: fmt.Sprintf("@shoal-notice-%x", wire.DigestOf(name))}
}

func (d diagnostics) infoOf(cfg *config.Config, rank, size int) diagnostic.Info {
	info, self := d.info, describeSelf(cfg)
	info.Who, info.Process, info.User, info.Rank, info.Size = self.describe(rank), self.processToken, os.Geteuid(), rank, size
	return info
}

func (p diagnosticSockets) all() []socket.Endpoint { return slices.Concat(p.local, p.remote) }

// listen may return nothing: a job needs no diagnostic socket to start.
func (p diagnosticSockets) listen() []net.Listener {
	listeners := listenOnEach(p.local, 1)
	if listener, _ := listenOnAnyPort(p.remote); listener != nil {
		listeners = append(listeners, listener)
	}
	return listeners
}

func listenOnEach(endpoints []socket.Endpoint, most int) (listeners []net.Listener) {
	for _, endpoint := range endpoints {
		if len(listeners) == most {
			break
		}
		if listener, err := endpoint.Listen(); err == nil {
			listeners = append(listeners, listener)
		}
	}
	return listeners
}

// serveOpen describes a rendezvous that has just opened, and ends the report of an earlier attempt's failure.
func (d diagnostics) serveOpen(ctx context.Context, own diagnostic.Info, r root) (stopServing func()) {
	diagnostic.Query(ctx, d.failed.local, own)
	return diagnostic.ServeOpen(d.open.listen(), own, r.ranks.Joined, r.sockets.Report)
}

// serveStarted answers a surplus process that comes when all ranks have joined.
func (d diagnostics) serveStarted(own diagnostic.Info, g *Group) {
	diagnostic.ServeStarted(g.open, d.started.listen(), own, func(rank int) (who, process string) {
		return g.members[rank].describe(rank), g.members[rank].processToken
	})
}

// serveFailure answers the ranks that had not joined a rendezvous that is now closed, if there are any.
func (d diagnostics) serveFailure(r root, listen func() []net.Listener) {
	size, failure := r.ranks.Outcome()
	absent := map[int]bool{}
	for rank := range size {
		if !r.ranks.Joined(rank) {
			absent[rank] = true
		}
	}
	if len(absent) > 0 {
		own := d.info
		own.User, own.Failure = os.Geteuid(), fmt.Sprintf("%.2000s", failure)
		diagnostic.ServeFailure(listen(), own, absent)
	}
}
