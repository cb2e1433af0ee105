package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"os"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
)

// wideContenders are numbered as a target's are. Shoal comes first, as a survey wants it.
var wideContenders = []string{shoalAsNCCL, ncclOrdinary}

func wideSpace() contest.Space {
	return contest.Space{
		Seed: 1, Cases: 156, Smallest: "256", Largest: "256M", Footprint: 256 << 20, GroupCalls: []int{2, 3, 8, 32},
		Kinds: append(contest.Collectives(), "allreduce", contest.GroupedSends, contest.UniformGroup, contest.MixedGroup),
		Types: []string{
			"float32", "float32", "float32", "bfloat16", "bfloat16", "bfloat16", "float16", "float16",
			"float64", "int32", "int64", "int8", "uint8", "f8e4m3",
		},
		Ops:      []string{"sum", "sum", "sum", "sum", "sum", "sum", "avg", "avg", "max", "min", "prod"},
		Memories: slices.Sorted(maps.Keys(allocators)),
	}
}

func (s *settings) drawCases() (err error) {
	if _, err := os.Stat(s.shoalNCCL); err != nil {
		return errors.New("--wide needs Shoal's library: run make, and give --shoal-nccl build/lib/libnccl.so.2")
	}
	if !pflag.CommandLine.Changed("ranks") {
		s.Ranks = []int{2, 3, 4, 5, 6, 7, 8}
	}
	if s.calls < 1 {
		return errors.New("--calls must be at least 1")
	}
	if err := choose(&s.space.Memories, wideSpace().Memories); err != nil {
		return err
	}
	if len(s.space.Memories) == 0 || len(s.modes) == 0 {
		return errors.New("--memories and --modes each need a value")
	}
	s.contenders, s.space.Ranks, s.space.Modes = wideContenders, s.Ranks, s.modes
	s.cases, err = s.space.Draw()
	// Eager comes first: once NCCL has been captured, its eager calls do extra work.
	slices.SortStableFunc(s.cases, func(a, b contest.Case) int { return cmp.Or(a.Ranks-b.Ranks, cmp.Compare(a.Mode, b.Mode)) })
	return err
}

// communicator says which one a target runs on. It has the first so many ranks of the job.
type communicator struct {
	contender        string
	ranks, maxBlocks int
}

// communicatorOf gives NCCL all the blocks that can be resident. For calls that it makes of sends and receives, it
// rounds their number up to a power of two, so those need a communicator with a lower limit.
func (s *settings) communicatorOf(t target) communicator {
	work := s.cases[t.Workload]
	c := communicator{contender: s.contenders[t.Contender], ranks: work.Ranks}
	if isNCCL(c.contender) {
		c.maxBlocks = residentBlocks(c.ranks)
		if slices.Contains([]plan.Collective{plan.AllToAll, plan.Gather, plan.Scatter, bench.SendRecv}, work.Calls[0].Collective) {
			c.maxBlocks = 1 << (bits.Len(uint(c.maxBlocks)) - 1)
		}
	}
	return c
}

// compareWide reports the cases that it has timed, even with an error. A case that fails costs a new job, and no other case.
func compareWide(ctx context.Context, s *settings, report *contest.Report) (err error) {
	var survey contest.Survey
	var job *wideMatch
	const mostFailures = 3
	for i, failures := 0, 0; i < len(s.cases) && failures < mostFailures && ctx.Err() == nil; i++ {
		if job == nil {
			var startErr error
			if job, startErr = startWideMatch(ctx, s); startErr != nil {
				err = errors.Join(err, startErr)
				break
			}
			survey.Title, survey.Seed = "Shoal over NCCL on one "+job.result.GPU, s.space.Seed
		}
		if table, caseErr := job.measure(i); caseErr == nil {
			survey.Add(s.cases[i], table)
		} else {
			err = errors.Join(err, fmt.Errorf("case %d (%v): %w", s.cases[i].Number, s.cases[i], caseErr))
			job.close()
			job, failures = nil, failures+1
		}
	}
	if len(survey.Findings) > 0 {
		report.AddSurvey(&survey)
	}
	if job != nil {
		job.close()
	}
	return cmp.Or(err, ctx.Err())
}

// wideMatch is one job for all cases, since starting processes takes longer than most cases do.
type wideMatch struct {
	*match
	cancel context.CancelCauseFunc
	joined map[communicator]bool
}

func startWideMatch(ctx context.Context, s *settings) (*wideMatch, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	m := &wideMatch{cancel: cancel, joined: map[communicator]bool{}}
	var err error
	// Each communicator gets its own limit, unless the user has set one for all.
	if m.match, err = startMatch(ctx, s, s.cases[len(s.cases)-1].Ranks, verbJoinHost, "NCCL_MAX_CTAS="+os.Getenv("NCCL_MAX_CTAS")); err != nil {
		cancel(nil)
		return nil, err
	}
	return m, nil
}

func (m *wideMatch) close() {
	m.team.Close()
	m.cancel(nil)
}

func (m *wideMatch) join(t target) error {
	if c := m.communicatorOf(t); m.joined[c] {
		return nil
	}
	id, err := m.ask(request{Verb: verbMakeID, Target: t})
	if err == nil {
		_, err = m.ask(request{Verb: verbJoinNCCL, Target: t, ID: id.Text})
	}
	m.joined[m.communicatorOf(t)] = true
	return err
}

func (m *wideMatch) measure(index int) (*contest.Table, error) {
	limit := time.AfterFunc(m.Timeout, func() { m.cancel(fmt.Errorf("not done after %v: see --timeout", m.Timeout)) })
	defer limit.Stop()
	table := new(contest.Table)
	var checks []func() error
	for contender, name := range m.contenders {
		t := target{int64(contender), int64(index), m.cases[index].Mode == "graph"}
		if err := m.join(t); err != nil {
			return nil, fmt.Errorf("join %s: %w", name, err)
		}
		point, _, check, err := m.preparePoint(t, name, m.cases[index].Bytes())
		if err != nil {
			return nil, err
		}
		table.Series, checks = append(table.Series, &contest.Series{Name: name, Points: []*contest.Point{point}}), append(checks, check)
	}
	if err := table.Alternate(m.Rounds); err != nil {
		return nil, err
	}
	return table, bench.Sequence(checks...)()
}
