// Gpu compares Shoal with NCCL, with all ranks on one GPU under MPS. See ../README.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/plan"
)

// The contenders: a library, and the kind of memory that it works on.
const (
	shoalOrdinary  = "shoal"
	shoalLibrary   = "shoal-library"
	shoalAsNCCL    = "shoal-nccl"
	ncclOrdinary   = "nccl"
	ncclAllocated  = "nccl-alloc"
	ncclRegistered = "nccl-registered"
	ncclWindow     = "nccl-window"
)

var (
	allContenders = []string{shoalOrdinary, shoalLibrary, shoalAsNCCL, ncclOrdinary, ncclAllocated, ncclRegistered, ncclWindow}
	allModes      = []string{"eager", "graph"}
)

type settings struct {
	contest.Settings
	contenders, modes     []string
	nccl, shoalNCCL, puts string
	calls                 int
	mps, hostFloor        bool
	hosts                 string
	tunings, variants     []string
	wide                  bool
	space                 contest.Space
	cases                 []contest.Case
}

func parseSettings() (*settings, error) {
	s := &settings{Settings: contest.Settings{
		Ranks: []int{2, 4, 8}, Sizes: []string{"1K", "16K", "256K", "4M", "64M", "512M"}, Rounds: 7, Timeout: 90 * time.Second,
	}, space: wideSpace()}
	pflag.BoolVar(&s.wide, "wide", false, "time seeded random cases of every collective, with both libraries through NCCL's interface")
	s.space.AddFlags()
	pflag.StringVar(&s.nccl, "nccl", "", "path of NCCL's library (default: install it under "+contest.PeersDir+")")
	pflag.StringVar(&s.shoalNCCL, "shoal-nccl", "", "path of Shoal's libnccl.so.2, for --wide, or to time its windows through NCCL's interface too")
	pflag.StringVar(&s.puts, "puts", "", "time sendrecv as a put with a signal, and a wait: `apart`, or grouped")
	withoutNCCL := pflag.Bool("no-nccl", false, "leave NCCL out")
	pflag.StringSliceVar(&s.contenders, "contenders", slices.Clone(allContenders), "what to time")
	pflag.StringSliceVar(&s.modes, "modes", slices.Clone(allModes), "how to launch the calls")
	pflag.IntVar(&s.calls, "calls", 40, "calls per batch; fewer where they would move over 4 GiB")
	pflag.BoolVar(&s.mps, "mps", true, "start a private MPS daemon")
	pflag.BoolVar(&s.hostFloor, "host-floor", false, "also time the copies of an all-reduce through host memory, for NCCL_P2P_DISABLE=1")
	pflag.StringVar(&s.hosts, "hosts", "", "make each rank pose as a host, joined by `tcp` on loopback, or by a net plugin that moves nothing")
	pflag.StringSliceVar(&s.tunings, "tunings", []string{"1x1", "4x1", "4x2", "1x1x8"}, "with --hosts tcp, NCCL's THREADSxSOCKETS[xCHANNELS]")
	pflag.StringSliceVar(&s.variants, "variants", nil, "with --hosts, also time Shoal with each of these `NAME=VALUE[+NAME=VALUE]`")
	if err := errors.Join(s.Parse(), choose(&s.contenders, allContenders), choose(&s.modes, allModes)); err != nil {
		return nil, err
	}
	if s.wide {
		return s, s.drawCases()
	}
	if *withoutNCCL || s.hosts == overNothing {
		s.contenders = slices.DeleteFunc(s.contenders, isNCCL)
	}
	if s.shoalNCCL == "" {
		s.contenders = slices.DeleteFunc(s.contenders, func(name string) bool { return name == shoalAsNCCL })
	}
	if len(s.contenders) == 0 || s.calls < 1 {
		return nil, errors.New("nothing to time: give a contender, and --calls of 1 or more")
	}
	if s.hostFloor && slices.ContainsFunc(s.Ranks, func(ranks int) bool { return s.Workloads(ranks)[0].Collective != plan.AllReduce }) {
		return nil, errors.New("--host-floor is for --collective allreduce")
	}
	return s, errors.Join(s.checkHosts(), s.checkPuts())
}

// choose checks the names and puts them in the order of the known ones.
func choose(names *[]string, known []string) error {
	for _, name := range *names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%q is none of %s", name, strings.Join(known, ", "))
		}
	}
	*names = slices.DeleteFunc(slices.Clone(known), func(name string) bool { return !slices.Contains(*names, name) })
	return nil
}

func isNCCL(contender string) bool { return strings.HasPrefix(contender, ncclOrdinary) }

func (s *settings) usesNCCL() bool { return slices.ContainsFunc(s.contenders, isNCCL) }

func main() { contest.Main(referee, serve) }

func referee(ctx context.Context) (err error) {
	s, err := parseSettings()
	if err != nil {
		return err
	}
	if s.usesNCCL() {
		if s.nccl, err = findNCCL(ctx, s.nccl); err != nil {
			return err
		}
	}
	if s.mps {
		stop, startErr := startMPS(ctx)
		if startErr != nil {
			return startErr
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	report := contest.Report{To: os.Stdout, JSON: s.JSON}
	if s.wide {
		return errors.Join(compareWide(ctx, s, &report), report.Err())
	}
	if s.hosts != "" {
		return errors.Join(compareHosts(ctx, s, &report), report.Err())
	}
	if err := fillKernelCache(ctx, s); err != nil {
		return err
	}
	for _, ranks := range s.Ranks {
		result, err := compare(ctx, s, ranks)
		if len(result.Tables) > 0 {
			report.Add(result, result.Tables, result.notes()...)
		}
		if err != nil {
			return errors.Join(report.Err(), fmt.Errorf("%d ranks: %w", ranks, err))
		}
	}
	return report.Err()
}

func findNCCL(ctx context.Context, path string) (string, error) {
	if path == "" {
		const library = "lib/libnccl.so.2"
		// Of its dependencies it needs only a C++ library, newer than some systems have.
		prefix, err := contest.Install(ctx, filepath.Join(contest.PeersDir, "nccl"), library,
			"--no-deps", "nccl=2.32", "libstdcxx", "libgcc")
		return filepath.Join(prefix, library), err
	}
	if info, err := os.Stat(path); err != nil || info.IsDir() {
		return "", fmt.Errorf("--nccl %s is not a file: give the path of libnccl.so.2", path)
	}
	return filepath.Abs(path)
}
