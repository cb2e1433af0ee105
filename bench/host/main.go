// Host compares Shoal with tuned Open MPI and tuned MPICH on host memory, and over TCP with Gloo too.
// See ../README.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/bench/internal/contest"
)

type settings struct {
	contest.Settings
	peers            []string
	peersNamed       bool
	openMPI, mpich   string
	torch            string
	batch            time.Duration
	touch, touchOnly bool
	isolate, tcp     bool
	preload          bool
}

func parseSettings() (*settings, error) {
	s := &settings{Settings: contest.Settings{
		Ranks: []int{2}, Sizes: []string{"8", "1K", "16K", "256K", "4M", "64M"}, Rounds: 40, Timeout: 5 * time.Minute,
	}}
	pflag.StringSliceVar(&s.peers, "peers", nil, "peers to run (default all)")
	pflag.StringVar(&s.openMPI, "openmpi", filepath.Join(contest.PeersDir, "openmpi"), "Open MPI's prefix; installed if absent")
	pflag.StringVar(&s.mpich, "mpich", filepath.Join(contest.PeersDir, "mpich"), "MPICH's prefix; installed if absent")
	pflag.StringVar(&s.torch, "torch", filepath.Join(contest.PeersDir, "torch"), "PyTorch's prefix, for Gloo; installed if absent")
	pflag.BoolVar(&s.tcp, "tcp", false, "use TCP on loopback instead of shared memory")
	pflag.BoolVar(&s.preload, "preload", false, "time each MPI against itself with libshoal-mpi.so preloaded")
	pflag.DurationVar(&s.batch, "batch", 10*time.Millisecond, "length of a timed batch")
	pflag.BoolVar(&s.touch, "touch", true, "write the input before each call and read the output after it")
	pflag.BoolVar(&s.touchOnly, "touch-only", false, "leave the calls out, to compare the cost of touching in Go and C")
	pflag.BoolVar(&s.isolate, "isolate", true, "run in a network namespace with only loopback, where permitted")
	err := s.Parse()
	s.peersNamed = pflag.CommandLine.Changed("peers")
	if err == nil && s.preload && s.tcp {
		err = errors.New("--preload compares on shared memory: leave out --tcp")
	}
	return s, err
}

func main() { contest.Main(referee, serveShoal) }

func referee(ctx context.Context) error {
	s, err := parseSettings()
	if err != nil {
		return err
	}
	peers, err := installPeers(ctx, s)
	if err != nil {
		return err
	}
	isolated := os.Getenv(isolatedVariable) != ""
	if isolated {
		if err := raiseLoopback(); err != nil {
			return err
		}
	} else if s.isolate {
		if started, err := rerunIsolated(ctx); started {
			return err
		}
		fmt.Fprintln(os.Stderr, "bench: network namespaces are not permitted, so the peers see this host's interfaces")
	}

	dir, err := os.MkdirTemp("", "shoal-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for _, peer := range peers {
		if err = peer.compile(ctx, dir); err == nil && s.preload {
			err = peer.buildPreload(ctx, dir)
		}
		if err != nil {
			return err
		}
	}
	comparison := compare
	if s.preload {
		comparison = comparePreloaded
	}
	report := contest.Report{To: os.Stdout, JSON: s.JSON}
	for _, ranks := range s.Ranks {
		table, err := comparison(ctx, s, peers, ranks)
		if err != nil {
			return err
		}
		report.Add(result{ranks, s.tcp, s.touch, isolated, table}, []*contest.Table{table})
	}
	return report.Err()
}

type result struct {
	Ranks    int  `json:"ranks"`
	TCP      bool `json:"tcp"`
	Touched  bool `json:"touched"`
	Isolated bool `json:"isolated"`
	*contest.Table
}
