// Host compares Shoal with tuned Open MPI and tuned MPICH on host memory, and over TCP with Gloo too.
// See ../README.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
)

const wideRounds = 5

type settings struct {
	contest.Settings
	peers            []string
	peersNamed       bool
	openMPI, mpich   string
	torch            string
	batch            time.Duration
	touch, touchOnly bool
	isolate, tcp     bool
	inPlace          bool
	preload, wide    bool
	collectives      []plan.Collective
	variants         []string
	space            contest.Space
	patterns         patterns
}

func parseSettings() (*settings, error) {
	s := &settings{Settings: contest.Settings{
		Ranks: []int{2}, Sizes: []string{"8", "1K", "16K", "256K", "4M", "64M"}, Rounds: 40, Timeout: 5 * time.Minute,
	}, patterns: patterns{}}
	// The types and operations are those that MPI has too.
	s.space = contest.Space{
		Seed: 1, Cases: 180, Kinds: contest.Collectives(), Smallest: "8", Largest: "32M", Footprint: 64 << 20,
		Types: []string{"float32", "float32", "float32", "float64", "float64", "int32", "int64", "uint8"},
		Ops:   []string{"sum", "sum", "sum", "max", "min", "prod"},
	}
	s.space.AddFlags()
	pflag.BoolVar(&s.wide, "wide", false, "time random cases, and print the worst first")
	pflag.BoolVar(&s.inPlace, "in-place", false, "use one buffer as input and output")
	all := pflag.Bool("every-collective", false, "make a table for each collective")
	pflag.StringArrayVar(&s.variants, "variant", nil, "also time Shoal with these settings, as 'NAME=VALUE NAME=VALUE'; may be repeated")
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
	if s.collectives = []plan.Collective{s.Collective()}; *all {
		s.collectives = []plan.Collective{
			plan.AllReduce, plan.AllGather, plan.ReduceScatter, plan.Broadcast, plan.Reduce, plan.AllToAll, plan.Gather, plan.Scatter, bench.SendRecv,
		}
	}
	if s.wide && !pflag.CommandLine.Changed("rounds") {
		s.Rounds = wideRounds
	}
	if s.wide && !pflag.CommandLine.Changed("ranks") {
		for ranks := 3; ranks <= min(8, max(3, runtime.NumCPU())); ranks++ {
			s.Ranks = append(s.Ranks, ranks)
		}
	}
	switch {
	case err != nil:
	case s.preload && s.tcp:
		err = errors.New("--preload compares on shared memory: leave out --tcp")
	case s.wide && (s.preload || len(s.variants) > 0):
		err = errors.New("--wide compares one Shoal with the peers: leave out --preload and --variant")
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
	if isolated() {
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
	comparison := compareSizes
	if s.wide {
		comparison = compareWidely
	}
	report := &contest.Report{To: os.Stdout, JSON: s.JSON}
	err = comparison(ctx, s, peers, report)
	return errors.Join(err, report.Err())
}

type result struct {
	Ranks    int  `json:"ranks"`
	TCP      bool `json:"tcp"`
	Touched  bool `json:"touched"`
	Isolated bool `json:"isolated"`
	*contest.Table
}
