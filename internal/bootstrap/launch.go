package bootstrap

import (
	"context"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/shoal/shoal/internal/bootstrap/launcher"
	"github.com/shoal/shoal/internal/bootstrap/socket"
	"github.com/shoal/shoal/internal/bootstrap/userkey"
	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// launches holds the number of earlier calls of FromLauncher, and is also their lock. They take turns because all of a job's
// rendezvous use the same port.
var launches = func() chan int {
	c := make(chan int, 1)
	c <- 0
	return c
}()

// FromLauncher joins the processes that were started together with this one. Without a launcher it returns a
// group of one. Each process may call it several times: its k-th call meets the others' k-th.
func FromLauncher(ctx context.Context, cfg *config.Config) (*Group, error) {
	ctx, cancel := withTimeout(ctx, cfg)
	defer cancel()
	var earlier int
	select {
	case earlier = <-launches:
		defer func() { launches <- earlier + 1 }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}

	job, err := launcher.Detect(ctx, os.Getenv, cfg)
	if err != nil {
		return nil, err
	}
	if err := checkPlace(job.Rank, job.Size); err != nil {
		return nil, fmt.Errorf("under %s: %w", job.Launcher, err)
	}
	if job.Size > 1 {
		cfg.Logger().Info(fmt.Sprintf("Bootstrap: rank %d of %d under %s%s, rendezvous at hosts %v, ports %v",
			job.Rank, job.Size, job.Launcher, job.Labels, job.Hosts, job.Ports), "subsystem", "INIT,BOOTSTRAP")
		return joinJob(withPlace(ctx, launchPlace(job.Rank, job.Size)), cfg, job, strconv.Itoa(earlier))
	}
	groups, err := Local(ctx, cfg, 1)
	if err != nil {
		return nil, err
	}
	return groups[0], nil
}

// joinJob joins one of a job's rendezvous, which the occasion tells apart.
func joinJob(ctx context.Context, cfg *config.Config, job launcher.Job, occasion string) (*Group, error) {
	name := job.Identity() + " " + occasion
	p := rendezvousPoint{
		key: wire.NewKey(name, job.Secret+cfg.Secret),
		// Two jobs may have the same port on different hosts, and both have ranks here.
		local:      socket.Local(name + " " + job.Address),
		remote:     endpointsAt(cfg, job.Hosts, job.Ports),
		heldByRank: true, hint: job.Hint, diagnostics: jobDiagnostics(cfg, job, occasion),
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if job.Secret+cfg.Secret == "" {
		// The group's own key stays secret: it is derived from random text that only admitted ranks get.
		plain := p
		p.key = p.key.With(&userkey.Check{
			Name: name, Who: describeSelf(cfg).describe(job.Rank),
			Nearby: func() bool { return plain.isNearby(ctx) }, Doomed: cancel,
		})
	}
	if job.Holds {
		return p.hold(ctx, cfg, job.Rank, job.Size)
	}
	return p.join(ctx, cfg, job.Rank, job.Size)
}

func endpointsAt(cfg *config.Config, hosts []string, ports []int) (endpoints []socket.Endpoint) {
	for _, port := range ports {
		for _, host := range hosts {
			endpoints = append(endpoints, socket.Endpoint{Network: socket.TCPNetwork(cfg), Address: net.JoinHostPort(host, strconv.Itoa(port))})
		}
	}
	return endpoints
}
