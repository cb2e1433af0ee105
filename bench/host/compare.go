package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/launch"
)

const shoalName = "shoal"

// lineUp returns Shoal, its variants, and then the peers that can run so many ranks.
func lineUp(s *settings, peers []*peer, ranks int) (field, error) {
	cores, err := launch.Cores()
	if err != nil {
		return nil, err
	}
	var f field
	self, err := contest.Self()
	for _, variant := range slices.Insert(slices.Clone(s.variants), 0, "") {
		job := launch.Job{Ranks: ranks, Command: self, Bind: true, Prefix: true, Env: strings.Fields(variant)}
		if s.tcp {
			job.Env = append(job.Env, shoalOverTCP...)
		}
		f = append(f, &contender{settings: s, name: strings.TrimSpace(shoalName + " " + variant), job: job, own: true})
	}
	if s.preload {
		f = nil
	}
	for _, p := range peers {
		switch {
		case s.peersNamed:
		case ranks < p.leastRanks:
			continue
		case strings.HasPrefix(p.name, tunedMPICH) && ranks > threads(cores):
			fmt.Fprintf(os.Stderr, "bench: %s spins, so %d ranks on %d cores take minutes; it is left out unless --peers names it\n",
				p.name, ranks, len(cores))
			continue
		}
		f = append(f, &contender{settings: s, name: p.name, job: p.job(ranks, cores)})
		if s.preload {
			f = append(f, &contender{settings: s, name: p.name + preloadedSuffix, job: p.preloaded(p.job(ranks, cores))})
		}
	}
	if len(f) == 0 || s.wide && len(f) == 1 {
		return nil, fmt.Errorf("no MPI is left that can run %d ranks: name one with --peers", ranks)
	}
	return f, err
}

// compete keeps the contenders for a number of ranks running during a comparison.
func compete(ctx context.Context, s *settings, peers []*peer, ranks int, comparison func(field) error) error {
	f, err := lineUp(s, peers, ranks)
	if err != nil {
		return err
	}
	ctx, cancel := s.Limit(ctx)
	defer cancel()
	defer f.close()
	if err := f.start(ctx, ranks); err != nil {
		return err
	}
	return comparison(f)
}

// compareSizes makes a table of the sizes for each number of ranks and each collective.
func compareSizes(ctx context.Context, s *settings, peers []*peer, report *contest.Report) error {
	for _, ranks := range s.Ranks {
		err := compete(ctx, s, peers, ranks, func(f field) error {
			for _, cases := range s.sweeps(ranks) {
				table, err := f.race(cases, s.Rounds)
				if clear(s.patterns); err != nil {
					return err
				}
				w := cases[0].Calls[0]
				table.Title = fmt.Sprintf("%s of %v, %d ranks%s", bench.CollectiveName(w.Collective), w.Type, ranks, s.conditions())
				f.addLeads(table)
				report.Add(result{ranks, s.tcp, s.touch, isolated(), table}, []*contest.Table{table})
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (f field) addLeads(table *contest.Table) {
	var peers []string
	for _, c := range f {
		if !c.own {
			peers = append(peers, c.name)
		}
	}
	for _, c := range f {
		if c.own {
			table.Compare(c.name, "the best peer", peers...)
		} else if alone, preloaded := strings.CutSuffix(c.name, preloadedSuffix); preloaded {
			table.Compare(c.name, alone, alone)
		}
	}
}

// sweeps returns the cases of each table.
func (s *settings) sweeps(ranks int) (all [][]contest.Case) {
	for _, collective := range s.collectives {
		var cases []contest.Case
		for _, w := range s.WorkloadsOf(collective, ranks) {
			cases = append(cases, contest.Case{Ranks: ranks, Calls: []bench.Workload{w}, Buffers: 1, InPlace: s.inPlace && w.WorksInPlace()})
		}
		if len(cases) > 0 {
			all = append(all, cases)
		}
	}
	return all
}

// compareWidely times random cases, one after another.
func compareWidely(ctx context.Context, s *settings, peers []*peer, report *contest.Report) error {
	s.space.Ranks = s.Ranks
	cases, err := s.space.Draw()
	survey := &contest.Survey{Title: "Random cases on host memory" + s.conditions(), Seed: s.space.Seed}
	for err == nil && len(cases) > 0 {
		ranks := cases[0].Ranks
		err = compete(ctx, s, peers, ranks, func(f field) error {
			for ; len(cases) > 0 && cases[0].Ranks == ranks; cases = cases[1:] {
				table, err := f.race(cases[:1], s.Rounds)
				if clear(s.patterns); err != nil {
					return fmt.Errorf("case %d (%v): %w", cases[0].Number, cases[0], err)
				}
				survey.Add(cases[0], table)
			}
			return nil
		})
	}
	if len(survey.Findings) > 0 {
		report.AddSurvey(survey)
	}
	return err
}

func (s *settings) conditions() (text string) {
	if s.tcp {
		text = " over TCP"
	}
	if s.inPlace {
		text += ", in place"
	}
	switch {
	case s.touchOnly:
		return text + ", touching alone"
	case s.touch:
		return text + ", data touched"
	default:
		return text + ", data untouched"
	}
}
