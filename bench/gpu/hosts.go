package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
)

// The values of --hosts.
const (
	overTCP     = "tcp"
	overNothing = "nothing"
)

const (
	pluginSource = "internal/net/plugin/plugintest/testdata/plugin.c"
	readyTime    = 25 * time.Second
)

var tuningPattern = regexp.MustCompile(`^(\d+)x(\d+)(?:x(\d+))?$`)

func (s *settings) checkHosts() error {
	switch {
	case s.hosts == "":
		return nil
	case s.hosts != overTCP && s.hosts != overNothing:
		return fmt.Errorf("--hosts is %s or %s", overTCP, overNothing)
	case len(s.Ranks) != 1:
		return errors.New("--hosts takes one number of ranks, such as --ranks 2")
	case !slices.Contains(s.contenders, shoalOrdinary):
		return errors.New("--hosts needs the contender " + shoalOrdinary)
	case slices.ContainsFunc(s.tunings, func(tuning string) bool { return !tuningPattern.MatchString(tuning) }):
		return errors.New("write each of --tunings as THREADSxSOCKETS or THREADSxSOCKETSxCHANNELS, such as 4x1")
	case slices.ContainsFunc(s.variants, func(variant string) bool { return !strings.Contains(variant, "=") }):
		return errors.New("write each of --variants as NAME=VALUE")
	}
	return nil
}

// entrant is one library under one tuning. It has a job of its own, because NCCL reads its settings once in a process.
type entrant struct {
	*match
	name, contender string
	env             []string

	// dismissed is closed to end its job.
	dismissed chan struct{}
	series    *contest.Series
	check     func() error
}

// hostsResult is everything measured between ranks that pose as hosts.
type hostsResult struct {
	Network string           `json:"network"`
	Notes   []string         `json:"notes"`
	Tables  []*contest.Table `json:"tables"`
}

func (r *hostsResult) note(format string, arguments ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, arguments...))
}

// compareHosts reports what it has measured, even with an error.
func compareHosts(ctx context.Context, s *settings, report *contest.Report) error {
	env := []string{"NCCL_NET=Socket", "NCCL_NET_PLUGIN=none"}
	if s.hosts == overNothing {
		folder, err := os.MkdirTemp("", "shoal-bench")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(folder) }()
		plugin := filepath.Join(folder, "libnccl-net.so")
		build := exec.CommandContext(ctx, "cc", "-O2", "-shared", "-fPIC", "-pthread", "-DMOVES_NOTHING=1", "-o", plugin, pluginSource)
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("cannot build the net plugin; run from the repository's root, with a C compiler: %w\n%s", err, output)
		}
		env = []string{"SHOAL_NET=plugin", "NCCL_NET_PLUGIN=" + plugin, "NCCL_NET_GDR_LEVEL=SYS", "SHOAL_MAX_BLOCKS=8"}
	}
	ctx, cancel := s.Limit(ctx)
	defer cancel()
	result, all := &hostsResult{Network: s.hosts}, s.entrants(env)
	for _, e := range all {
		e.dismissed = make(chan struct{})
	}
	defer each(all, (*entrant).close)
	entered, err := result.keep(all, func(e *entrant) error { return e.start(ctx, s) })
	for _, mode := range s.modes {
		if err == nil {
			entered, err = result.measure(entered, mode)
		}
	}
	if len(result.Tables) > 0 {
		result.describe(all[0])
		report.Add(result, result.Tables, result.Notes...)
	}
	return err
}

// entrants returns Shoal at its defaults first.
func (s *settings) entrants(env []string) []*entrant {
	all := []*entrant{{name: shoalOrdinary, contender: shoalOrdinary, env: env}}
	for _, variant := range s.variants {
		all = append(all, &entrant{name: shoalOrdinary + " " + variant, contender: shoalOrdinary, env: slices.Concat(env, strings.Split(variant, "+"))})
	}
	if !slices.Contains(s.contenders, ncclOrdinary) {
		return all
	}
	for _, tuning := range s.tunings {
		numbers := tuningPattern.FindStringSubmatch(tuning)
		tuned := slices.Concat(env, []string{"NCCL_SOCKET_NTHREADS=" + numbers[1], "NCCL_NSOCKS_PERTHREAD=" + numbers[2]})
		if tuning == "1x1" || strings.HasPrefix(tuning, "1x1x") { // as without the variables, the proxy itself does the work
			tuned = slices.Clone(env)
		}
		if numbers[3] != "" {
			tuned = append(tuned, "NCCL_MIN_NCHANNELS="+numbers[3])
		}
		all = append(all, &entrant{name: ncclOrdinary + " " + tuning, contender: ncclOrdinary, env: tuned})
	}
	return all
}

func (e *entrant) start(ctx context.Context, s *settings) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-e.dismissed:
		case <-ctx.Done():
		}
		cancel(fmt.Errorf("it took over %v to get ready", readyTime))
	}()
	join := verbJoinShoal
	if isNCCL(e.contender) {
		join = verbJoinHost
	}
	if e.match, err = startMatch(ctx, s, s.Ranks[0], join, e.env...); err == nil && isNCCL(e.contender) {
		err = e.joinNCCL()
	}
	if err == nil {
		_, err = e.ask(request{Verb: verbAllocate, Target: target{Contender: int64(slices.Index(s.contenders, e.contender))}})
	}
	return err
}

func (e *entrant) close() error {
	if e.match != nil {
		e.team.Close()
	}
	return nil
}

// each takes a step that is not timed with all entrants at once.
func each(entrants []*entrant, step func(*entrant) error) []error {
	errs := make([]error, len(entrants))
	var stepping sync.WaitGroup
	for i, e := range entrants {
		stepping.Go(func() { errs[i] = step(e) })
	}
	stepping.Wait()
	return errs
}

// keep leaves out the entrants whose step fails or hangs, but cannot do without the first.
func (r *hostsResult) keep(entrants []*entrant, step func(*entrant) error) (kept []*entrant, err error) {
	errs := each(entrants, func(e *entrant) error {
		if e != entrants[0] {
			defer time.AfterFunc(readyTime, func() { close(e.dismissed) }).Stop()
		}
		return step(e)
	})
	for i, e := range entrants {
		if errs[i] == nil {
			kept = append(kept, e)
		} else {
			r.note("%s is left out: %v.", e.name, errs[i])
		}
	}
	return kept, errs[0]
}

func (r *hostsResult) measure(entrants []*entrant, mode string) ([]*entrant, error) {
	entrants, err := r.keep(entrants, func(e *entrant) (err error) {
		e.series = &contest.Series{Name: e.name}
		e.check, err = e.prepare(e.series, slices.Index(e.contenders, e.contender), mode)
		return err
	})
	if err != nil {
		return nil, err
	}
	first := entrants[0]
	way := map[string]string{overTCP: "TCP on loopback", overNothing: "A NETWORK THAT MOVES NOTHING"}[r.Network]
	table := &contest.Table{Title: fmt.Sprintf("%s posing as hosts over %s, %s", first.Title(first.result.Ranks), way, mode)}
	var tunings []string
	for _, e := range entrants {
		if table.Series = append(table.Series, e.series); isNCCL(e.contender) {
			tunings = append(tunings, e.name)
		}
	}
	if err := table.Alternate(first.Rounds); err != nil {
		return nil, err
	}
	r.Tables = append(r.Tables, table)
	for _, e := range entrants {
		if !isNCCL(e.contender) {
			table.Compare(e.name, "nccl-best", tunings...)
			r.rate(e, mode)
		}
	}
	for _, lead := range table.Leads {
		worst := slices.Index(lead.Ratios, slices.Min(lead.Ratios))
		r.note("Worst size for %s, %s: %.2fx at %s, against %s.", lead.Of, mode, lead.Ratios[worst],
			bench.FormatSize(first.workloads[worst].Bytes()), lead.Best[worst])
	}
	if r.Network == overNothing {
		return entrants, nil
	}
	return entrants, cmp.Or(each(entrants, func(e *entrant) error { return e.check() })...)
}

func (r *hostsResult) rate(e *entrant, mode string) {
	i := largest(e.workloads)
	point := e.series.Points[i]
	r.note("At %s, %s, each rank of %s hands the network %.1f GB/s.", bench.FormatSize(point.Bytes), mode, e.name,
		float64(e.sent[i])/point.Microseconds/1e3)
}

func (r *hostsResult) describe(first *entrant) {
	r.note("All ranks share one %s and %d processors. Shoal's transport is %s.", first.result.GPU, runtime.GOMAXPROCS(0), first.result.Transports)
	if r.Network == overNothing {
		r.note("The network completes at once and moves no data, so results are not checked. This times a rank's kernel, " +
			"of at most 8 blocks, and its proxy. It says nothing about any adapter.")
	}
}
