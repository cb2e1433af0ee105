package main

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shoal/shoal/bench/internal/contest"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/launch"
)

// contender is the referee's side of one library's ranks.
type contender struct {
	*settings
	name string
	job  launch.Job
	// own says that the ranks call Shoal's Go API.
	own  bool
	team *contest.Team
}

// field is the contenders of a comparison, whose ranks sleep between their batches.
type field []*contender

// start must be followed by close, even if it fails.
func (f field) start(ctx context.Context, ranks int) error {
	var starting errgroup.Group
	for _, c := range f {
		starting.Go(func() (err error) {
			c.team, err = contest.Start(ctx, c.name, ranks, c.job)
			return err
		})
	}
	return starting.Wait()
}

func (f field) close() {
	var closing errgroup.Group
	for _, c := range f {
		if c.team != nil {
			closing.Go(func() error { c.team.Close(); return nil })
		}
	}
	_ = closing.Wait()
}

// race times the contenders in turn on the cases, and checks their results before and after.
func (f field) race(cases []contest.Case, rounds int) (*contest.Table, error) {
	table := &contest.Table{}
	for _, c := range f {
		series := &contest.Series{Name: c.name}
		for slot, work := range cases {
			point, err := c.prepare(slot, work)
			if err != nil {
				return nil, err
			}
			series.Points = append(series.Points, point)
		}
		table.Series = append(table.Series, series)
	}
	if err := table.Alternate(rounds); err != nil {
		return nil, err
	}
	for i, c := range f {
		for slot, point := range table.Series[i].Points {
			if err := c.check(slot, cases[slot].Calls[0], point); err != nil {
				return nil, err
			}
		}
	}
	return table, nil
}

func (c *contender) ask(messages func(rank int) []any) (total contest.Outcome, err error) {
	outcomes, err := contest.Ask[contest.Outcome](c.team, messages)
	for _, outcome := range outcomes {
		total.Add(outcome)
	}
	return total, err
}

// prepare returns a point with its buffers filled and its batch sized.
func (c *contender) prepare(slot int, work contest.Case) (*contest.Point, error) {
	outcome, err := c.ask(contest.Same(prepareRequest(slot, work)))
	if err != nil {
		return nil, err
	}
	point := &contest.Point{Bytes: work.Bytes(), Plan: outcome.Plan()}
	if err := c.check(slot, work.Calls[0], point); err != nil {
		return nil, err
	}
	batch, err := c.calibrate(slot)
	var allocations, calls float64
	point.Batch = func() (float64, error) {
		outcome, err := c.ask(contest.Same(batch))
		if c.name == shoalName {
			allocations, calls = allocations+float64(outcome.Allocations), calls+float64(batch.Warmups+batch.Calls)
			point.Allocations = new(allocations / calls)
		}
		return outcome.Microseconds, err
	}
	return point, err
}

// calibrate returns the request for a batch of about the wanted length. Half as many calls again come
// first, untimed, while caches fill and the woken processes settle.
func (c *contender) calibrate(slot int) (request, error) {
	batch := request{
		Verb: verbTime, Slot: int64(slot), Warmups: 1, Calls: 2, Touch: flag(c.touch || c.touchOnly), Communicate: flag(!c.touchOnly),
	}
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

// check adds the wrong elements of a call on fresh data to the point's.
func (c *contender) check(slot int, w bench.Workload, point *contest.Point) error {
	check := request{Verb: verbCheck, Slot: int64(slot), Salt: int64(1 + slot + len(point.Samples)<<8)}
	outcome, err := c.ask(func(rank int) []any {
		if c.own {
			return []any{check}
		}
		pattern, withTiles := c.patterns.of(w, rank, uint64(check.Salt)), check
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

// patterns keeps the checks' data, which the referee would otherwise work out again for each peer.
type patterns map[patternKey]bench.Pattern

type patternKey struct {
	bench.Workload
	rank int
	salt uint64
}

func (p patterns) of(w bench.Workload, rank int, salt uint64) bench.Pattern {
	key := patternKey{w, rank, salt}
	if _, known := p[key]; !known {
		p[key] = w.Pattern(rank, salt)
	}
	return p[key]
}
