package bootstrap

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/notice"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// boards says where a rendezvous puts up its notice while it is open, and after it has ended either way. They are
// apart from its own addresses, which the program may want back.
type boards struct {
	notice                notice.Notice
	open, failed, started boardPlaces
}

// boardPlaces are alternatives: a board takes the first of each kind that is free.
type boardPlaces struct{ local, remote []socket.Endpoint }

func jobBoards(cfg *config.Config, job launcher.Job, occasion string) boards {
	places := func(name string, count int) (p boardPlaces) {
		for i := range count {
			p.local = append(p.local, boardSocket(fmt.Sprint(name, " ", job.Address, " ", i)))
		}
		p.remote = endpointsAt(cfg, job.Hosts, launcher.SparePorts(name)[:count])
		return p
	}
	return boards{
		notice: notice.Notice{
			Place: wire.DigestOf("notice", job.Name), Occasion: occasion, Labels: job.Labels,
			Holds: job.Holds, OneHost: len(job.Hosts) == 0,
		},
		// Jobs that differ only in their labels must find each other's.
		open:    places("open "+job.Name, 3),
		failed:  places("failed "+job.Identity()+" "+occasion, 1),
		started: places("started "+job.Identity()+" "+occasion, 1),
	}
}

// idBoards has none for the open rendezvous: whoever has the ID gets in.
func idBoards(name string, remote []socket.Endpoint) boards {
	return boards{
		notice: notice.Notice{Place: wire.DigestOf("notice", name)},
		failed: boardPlaces{[]socket.Endpoint{boardSocket(name)}, remote},
	}
}

// boardSocket, unlike socket.Local, is the same for all users.
func boardSocket(name string) socket.Endpoint {
	return socket.Endpoint{Network: "unix", Address: fmt.Sprintf("@shoal-notice-%x", wire.DigestOf(name))}
}

func (b boards) noticeOf(cfg *config.Config, rank, size int) notice.Notice {
	n, self := b.notice, describeSelf(cfg)
	n.Who, n.Process, n.User, n.Rank, n.Size = self.describe(rank), self.processToken, os.Geteuid(), rank, size
	return n
}

func (p boardPlaces) all() []socket.Endpoint { return slices.Concat(p.local, p.remote) }

// listen may return nothing: a job needs no board to start.
func (p boardPlaces) listen() []net.Listener {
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

// post puts up the notice of a rendezvous that has just opened, and takes down that of an earlier attempt.
func (b boards) post(ctx context.Context, own notice.Notice, v venue) (remove func()) {
	notice.Visit(ctx, b.failed.local, own)
	return notice.Post(b.open.listen(), own, v.table.Seated, v.server.Report)
}

// postStart leaves word for a surplus process that comes when all seats are taken.
func (b boards) postStart(own notice.Notice, g *Group) {
	notice.PostStart(g.open, b.started.listen(), own, func(rank int) (who, process string) {
		return g.members[rank].describe(rank), g.members[rank].processToken
	})
}

// postFailure leaves word for the ranks that had not come to a venue that is now closed, if there are any.
func (b boards) postFailure(v venue, listen func() []net.Listener) {
	size, failure := v.table.Outcome()
	absent := map[int]bool{}
	for rank := range size {
		if !v.table.Seated(rank) {
			absent[rank] = true
		}
	}
	if len(absent) > 0 {
		own := b.notice
		own.User, own.Failure = os.Geteuid(), fmt.Sprintf("%.2000s", failure)
		notice.PostFailure(listen(), own, absent)
	}
}
