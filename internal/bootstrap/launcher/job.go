// Package launcher works out, from what a launcher tells a process, which rank it is and where its job meets.
package launcher

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/shoal/shoal/internal/bootstrap/wire"
	"github.com/shoal/shoal/internal/config"
)

// Job is one process's place among those that were started together.
type Job struct {
	Launcher   string
	Rank, Size int
	Name       string // what the launcher that gave the ranks calls the job, and the port
	Labels     Labels // what else tells it from other jobs
	Address    string // the rendezvous's host as the user named it, if the user did
	Secret     string // set if the launcher can pass one between ranks

	// Holds says that this process opens the rendezvous, on the first of the ports that is free. The others try
	// every host and port. There are none if the whole job is on one host.
	Holds bool
	Hosts []string
	Ports []int
	Hint  string // what to check if the rendezvous never opens
}

// Identity is the same on all ranks, and different for any other job whose rendezvous is on the same host.
func (j Job) Identity() string { return j.Name + j.Labels.String() }

// launch is what one launcher says.
type launch struct {
	Job
	unique  bool // no other job has the Name, so it needs no Labels
	oneHost bool // all ranks are known to be on this host
	spread  bool // they are known not to be
	// findHolder, if set, fills in Holds and Hosts for a job on several hosts.
	findHolder func(ctx context.Context, job *Job) error
}

// Detect reads the environment. A process with no launcher is a job of one.
func Detect(ctx context.Context, getenv func(string) string, cfg *config.Config) (Job, error) {
	env := &environment{get: getenv}
	l := innermost(ctx, env, cfg)
	switch {
	case env.err != nil:
		return Job{}, env.err
	case l == nil:
		return Job{Launcher: "no launcher", Size: 1}, nil
	case l.Size == 1:
		return l.Job, nil
	}
	l.Holds = l.Rank == 0
	l.Hint = "check that it was started, as the same user"
	if !l.unique {
		l.Labels = env.labels(l.Size)
	}

	var err error
	switch address := env.get("MASTER_ADDR"); {
	case cfg.CommID != "":
		err = l.rendezvousAtAddress(cfg.CommID)
	case address != "" && env.get("MASTER_PORT") != "":
		// torchrun's own store has MASTER_PORT, and so may one that the program has opened.
		port := env.number("MASTER_PORT", 1, 65535)
		l.rendezvousAt(strings.Trim(address, "[]"), port)
		if len(l.Hosts) > 0 {
			if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" {
				l.Ports = nil
			}
			l.Ports = append(l.Ports, SparePorts(l.Identity())...)
		}
	case l.oneHost && (l.Name != "" || env.has(ownLabel) || env.has("TORCHELASTIC_RUN_ID")):
	case l.findHolder != nil:
		err = l.findHolder(ctx, &l.Job)
		l.Ports = SparePorts(l.Identity())
	default:
		err = fmt.Errorf("rank %d of %d does not know where the others are: %s", l.Rank, l.Size, nameTheHost)
	}
	return l.Job, errors.Join(env.err, err)
}

const nameTheHost = "set MASTER_ADDR and MASTER_PORT, or SHOAL_COMM_ID=host:port, to rank 0's host on every rank"

// AtAddress returns the job whose rank 0 listens at host:port.
func AtAddress(getenv func(string) string, address string, rank, size int) (Job, error) {
	l := launch{Job: Job{Launcher: "SHOAL_COMM_ID", Rank: rank, Size: size, Holds: rank == 0}}
	l.Labels = (&environment{get: getenv}).labels(size)
	err := l.rendezvousAtAddress(address)
	return l.Job, err
}

func (l *launch) rendezvousAtAddress(address string) error {
	host, portText, err := net.SplitHostPort(address)
	port, _ := strconv.Atoi(portText)
	if err != nil || port < 1 || port > 65535 {
		return fmt.Errorf("cannot meet at %q: write host:port", address)
	}
	// This address is meant for Shoal, so it outranks the launcher, which cannot see network namespaces.
	l.oneHost = false
	l.rendezvousAt(host, port)
	return nil
}

func (l *launch) rendezvousAt(host string, port int) {
	// The host is no part of the name, because hosts may spell it differently.
	l.Name += " port " + strconv.Itoa(port)
	l.Hint = "check that it was started, and that every rank has the same address and port for it"
	if host == "localhost" {
		l.Address = "127.0.0.1"
	} else {
		l.Address = host
	}
	ip, _ := netip.ParseAddr(l.Address)
	if !l.oneHost && (l.spread || !ip.IsLoopback()) {
		l.Hosts, l.Ports = []string{host}, []int{port}
	}
}

// SparePorts derives ports from a job's name. They lie below those that Linux and Kubernetes hand out.
func SparePorts(name string) []int {
	const first, count = 20000, 9000
	digest := wire.DigestOf(name)
	ports := make([]int, 3)
	for i := range ports {
		ports[i] = first + int(binary.BigEndian.Uint32(digest[4*i:])%count)
	}
	return ports
}

// environment keeps the first error, so that a launcher's variables can be read in a row.
type environment struct {
	get func(string) string
	err error
}

func (e *environment) has(name string) bool { return e.get(name) != "" }

func (e *environment) fail(err error) {
	if e.err == nil {
		e.err = err
	}
}

func (e *environment) number(name string, least, most int) int {
	n, err := strconv.Atoi(strings.TrimSpace(e.get(name)))
	if err != nil || n < least || n > most {
		e.fail(fmt.Errorf("%s=%q: write a number from %d to %d", name, e.get(name), least, most))
	}
	return n
}

// read starts a launch from the variables that hold the rank, the size and, if set, the size on this host.
func (e *environment) read(launcher, rank, size, localSize string) *launch {
	l := &launch{Job: Job{Launcher: launcher, Size: e.number(size, 1, wire.MaxRanks)}}
	l.Rank = e.number(rank, 0, l.Size-1)
	if e.has(localSize) {
		l.oneHost = e.number(localSize, 1, wire.MaxRanks) >= l.Size
		l.spread = !l.oneHost
	}
	return l
}
