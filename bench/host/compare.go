package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/launch"
)

const shoalName = "shoal"

// contender is the referee's side of one library's ranks.
type contender struct {
	*settings
	team   *contest.Team
	series *contest.Series
}

func compare(ctx context.Context, s *settings, peers []*peer, ranks int) (*contest.Table, error) {
	self, err := contest.Self()
	if err != nil {
		return nil, err
	}
	cores, err := launch.Cores()
	if err != nil {
		return nil, err
	}
	own := launch.Job{Ranks: ranks, Command: self, Bind: true, Prefix: true}
	if s.tcp {
		own.Env = shoalOverTCP
	}
	names, jobs := []string{shoalName}, map[string]launch.Job{shoalName: own}
	for _, peer := range s.runnable(peers, ranks, len(cores)) {
		names, jobs[peer.name] = append(names, peer.name), peer.job(ranks, len(cores))
	}
	table, err := race(ctx, s, names, jobs, ranks)
	if err != nil {
		return nil, err
	}
	table.Compare(shoalName, "the best peer", names[1:]...)
	return table, nil
}

func (s *settings) runnable(peers []*peer, ranks, cores int) (kept []*peer) {
	for _, peer := range peers {
		if strings.HasPrefix(peer.name, tunedMPICH) && ranks > cores && !s.peersNamed {
			fmt.Fprintf(os.Stderr, "bench: %s spins, so %d ranks on %d cores take minutes; it is left out unless --peers names it\n",
				peer.name, ranks, cores)
			continue
		}
		kept = append(kept, peer)
	}
	return kept
}

// race starts the named jobs, times them in turn, and checks their results.
func race(ctx context.Context, s *settings, names []string, jobs map[string]launch.Job, ranks int) (*contest.Table, error) {
	ctx, cancel := s.Limit(ctx)
	defer cancel()
	title := s.Title(ranks)
	if s.tcp {
		title += " over TCP"
	}
	table := &contest.Table{Title: title + ", " + s.describeTouch()}
	workloads := s.Workloads(ranks)
	var contenders []contender
	for _, name := range names {
		team, err := contest.Start(ctx, name, ranks, jobs[name])
		if err != nil {
			return nil, err
		}
		defer team.Close()
		c := contender{s, team, &contest.Series{Name: name}}
		if err := each(workloads, c.prepare); err != nil {
			return nil, err
		}
		contenders, table.Series = append(contenders, c), append(table.Series, c.series)
	}
	if err := table.Alternate(s.Rounds); err != nil {
		return nil, err
	}
	for _, c := range contenders {
		if err := each(workloads, c.check); err != nil {
			return nil, err
		}
	}
	return table, nil
}

func each(workloads []bench.Workload, do func(slot int64, w bench.Workload) error) error {
	for slot, w := range workloads {
		if err := do(int64(slot), w); err != nil {
			return err
		}
	}
	return nil
}

func (s *settings) describeTouch() string {
	switch {
	case s.touchOnly:
		return "touching alone"
	case s.touch:
		return "data touched"
	default:
		return "data untouched"
	}
}

func (c contender) ask(messages func(rank int) []any) (total contest.Outcome, err error) {
	outcomes, err := contest.Ask[contest.Outcome](c.team, messages)
	for _, outcome := range outcomes {
		total.Add(outcome)
	}
	return total, err
}

// prepare adds a point to the series, with its buffers filled and its batch sized.
func (c contender) prepare(slot int64, w bench.Workload) error {
	input, output := w.BufferBytes()
	outcome, err := c.ask(contest.Same(request{
		Verb: verbPrepare, Slot: slot, Collective: int64(w.Collective), Type: int64(w.Type), Count: int64(w.Count),
		InputBytes: int64(input), OutputBytes: int64(output),
	}))
	if err != nil {
		return err
	}
	point := &contest.Point{Bytes: w.Bytes(), Plan: outcome.Plan()}
	c.series.Points = append(c.series.Points, point)
	if err := c.check(slot, w); err != nil {
		return err
	}
	batch, err := c.calibrate(slot)
	var allocations, calls float64
	point.Batch = func() (float64, error) {
		outcome, err := c.ask(contest.Same(batch))
		if c.series.Name == shoalName {
			allocations, calls = allocations+float64(outcome.Allocations), calls+float64(batch.Warmups+batch.Calls)
			point.Allocations = new(allocations / calls)
		}
		return outcome.Microseconds, err
	}
	return err
}

// calibrate returns the request for a batch of about the wanted length. Half as many calls again come
// first, untimed, while caches fill and the woken processes settle.
func (c contender) calibrate(slot int64) (request, error) {
	batch := request{Verb: verbTime, Slot: slot, Warmups: 1, Calls: 2, Touch: flag(c.touch || c.touchOnly), Communicate: flag(!c.touchOnly)}
	wanted := float64(c.batch) / float64(time.Microsecond)
	for range 4 {
		outcome, err := c.ask(contest.Same(batch))
		if err != nil || outcome.Microseconds > 10*wanted {
			return batch, err
		}
		batch.Calls = int64(max(2, min(wanted/outcome.Microseconds, 50*float64(batch.Calls))))
		batch.Warmups = batch.Calls / 2
	}
	return batch, nil
}

func flag(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func (c contender) check(slot int64, w bench.Workload) error {
	point := c.series.Points[slot]
	check := request{Verb: verbCheck, Slot: slot, Salt: 1 + slot + int64(len(point.Samples))<<8}
	outcome, err := c.ask(func(rank int) []any {
		if c.series.Name == shoalName {
			return []any{check}
		}
		pattern, withTiles := w.Pattern(rank, uint64(check.Salt)), check
		withTiles.InputTile, withTiles.OutputParts = int64(len(pattern.Input)), int64(len(pattern.Output))
		messages := []any{&withTiles, pattern.Input}
		for _, tile := range pattern.Output {
			withTiles.OutputTile, messages = int64(len(tile)), append(messages, tile)
		}
		return messages
	})
	point.Wrong += outcome.Wrong
	return err
}
