package measure

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/plan"
	"github.com/shoal/shoal/internal/tools/bench"
	"github.com/shoal/shoal/internal/tools/curves"
	"github.com/shoal/shoal/internal/tune/rules"
)

const (
	// A batch of calls lasts about this long.
	batchMicroseconds = 1000
	maxBatchCalls     = 1000
	// A call this long outlasts whatever the caches held.
	longCallMicroseconds = 4000
	// From this round on, an entrant drops out if its best time is this far above the leader's typical one.
	firstCut = 3
	hopeless = 1.5
	// A race goes on for up to this many times its rounds while noise could hide a difference of closeCall.
	maxOvertime = 4
	closeCall   = 0.03
	// A confidence interval whose ends are further apart than this, even after those rounds, supports no rule.
	widestInterval = 1.3
)

// A race times the candidates at one size.
type race struct {
	*Session
	usual    rules.Choice
	entrants []*entrant
	wait     func() error
}

type entrant struct {
	choice  rules.Choice
	call    func() error
	calls   int       // in a batch
	warmups int       // before it, to undo what the entrant before left in the caches
	times   []float64 // of a call on the slowest rank, for each round until it dropped out
	out     bool
}

func (s *Session) newRace(ctx context.Context, w bench.Workload) (*race, error) {
	trial := bench.Trial{Workload: w, Rank: s.comm.Rank(), Device: s.device}
	trial.Group = []bench.Buffers{w.Place(trial.Rank, s.memory, false)}
	if _, err := trial.Load(0); err != nil {
		return nil, err
	}
	library := bench.Shoal{Comm: s.comm, GPU: s.gpu}
	r := &race{Session: s, wait: func() error { return library.Wait(ctx) }}
	for _, choice := range append([]rules.Choice{curves.Default}, s.candidates(w.Collective)...) {
		forced := bench.Shoal{Comm: s.comm, GPU: s.gpu, Options: []shoal.Option{
			shoal.WithAlgorithm(shoal.Algorithm(choice.Algorithm)), shoal.WithProtocol(shoal.Protocol(choice.Protocol)),
		}}
		var explained shoal.Choice
		if err := bench.Sequence(forced.Explained(&explained).Bind(ctx, w, trial.Group), r.wait)(); err != nil {
			return nil, err
		}
		ran := rules.Choice{Algorithm: rules.Algorithm(explained.Algorithm), Protocol: plan.Protocol(explained.Protocol)}
		if choice == curves.Default {
			r.usual = ran
		}
		if ran != choice && (choice != curves.Default || !s.Automatic) { // it gave way to another candidate
			continue
		}
		e := &entrant{choice: choice, call: forced.Bind(ctx, w, trial.Group), calls: 1}
		if s.Touch {
			var err error
			if e.call, err = bench.Touched(e.call, trial.Group); err != nil {
				return nil, err
			}
		}
		r.entrants = append(r.entrants, e)
	}
	if len(r.entrants) == 0 {
		return nil, fmt.Errorf("the settings allow no choice for %v: unset NCCL_ALGO and NCCL_PROTO", w.Collective)
	}
	times, err := r.timeAll(ctx, 0)
	for i, time := range times {
		r.entrants[i].resize(time)
	}
	return r, err
}

// resize lengthens the batches to suit a call's time. A first batch of one call overstates that time.
func (e *entrant) resize(microseconds float64) {
	e.calls = max(e.calls, int(min(batchMicroseconds/microseconds, maxBatchCalls)))
	if e.warmups = 1 + e.calls/8; microseconds > longCallMicroseconds {
		e.warmups = 0
	}
}

// timeAll runs a batch of each entrant that is still in, in another order in each round.
func (r *race) timeAll(ctx context.Context, round int) ([]float64, error) {
	times := make([]float64, len(r.entrants))
	for turn := range r.entrants {
		if round%2 == 1 {
			turn = len(r.entrants) - 1 - turn
		}
		i := (turn + round) % len(r.entrants)
		e := r.entrants[i]
		if e.out {
			continue
		}
		if err := bench.Sequence(bench.Repeat(e.warmups, e.call), r.wait)(); err != nil {
			return nil, err
		}
		if err := r.comm.Barrier(ctx); err != nil {
			return nil, err
		}
		elapsed, err := r.device.Time(bench.Repeat(e.calls, e.call), r.wait)
		if err != nil {
			return nil, err
		}
		times[i] = max(elapsed/float64(e.calls), 1e-3)
	}
	return times, r.comm.AllReduce(ctx, shoal.Slice(times), shoal.Slice(times), shoal.Max)
}

func (r *race) runRound(ctx context.Context, round int) error {
	times, err := r.timeAll(ctx, round)
	if err != nil {
		return err
	}
	for i, e := range r.entrants {
		if !e.out {
			e.times = append(e.times, times[i])
			e.resize(times[i])
		}
	}
	if round+1 >= firstCut {
		limit := hopeless * curves.Median(r.leader().times)
		for _, e := range r.entrants {
			e.out = e.out || e.choice != curves.Default && slices.Min(e.times) > limit
		}
	}
	return nil
}

func (r *race) leader() (leader *entrant) {
	for _, e := range r.entrants {
		if !e.out && (leader == nil || curves.Median(e.times) < curves.Median(leader.times)) {
			leader = e
		}
	}
	return leader
}

// ratios compares two entrants round by round, which cancels what slowed both.
func (e *entrant) ratios(leader *entrant) []float64 {
	ratios := make([]float64, len(e.times))
	for round, time := range e.times {
		ratios[round] = time / leader.times[round]
	}
	return ratios
}

// estimates returns the microseconds of each entrant.
func (r *race) estimates() (times []float64) {
	leader := r.leader()
	for _, e := range r.entrants {
		// A ratio to a round in which the leader was held up would give less than the entrant ever took.
		times = append(times, max(slices.Min(e.times), curves.Median(leader.times)*curves.Median(e.ratios(leader))))
	}
	return times
}

// settle adds rounds while the outcome is in doubt.
func (r *race) settle(ctx context.Context) error {
	for round := r.Rounds; round < maxOvertime*r.Rounds && r.inDoubt(); round++ {
		if err := r.runRound(ctx, round); err != nil {
			return err
		}
	}
	return nil
}

// interval returns the 95% confidence interval of the median.
func interval(values []float64) (low, high float64) {
	sorted, n := slices.Sorted(slices.Values(values)), float64(len(values))
	outside := max(0, int(n/2-math.Sqrt(n)))
	return sorted[outside], sorted[len(sorted)-1-outside]
}

// inDoubt reports whether an entrant may be as fast as the leader, without being known to be about as fast.
func (r *race) inDoubt() bool {
	return r.noisy() || r.hasRival(func(low, high float64) bool { return high-low > 2*closeCall })
}

// noisy reports whether the leader's lead is too uncertain for a rule.
func (r *race) noisy() bool {
	wide := func(low, high float64) bool { return high > widestInterval*low }
	low, high := interval(r.leader().times)
	// Where the leader too is often that slow, an entrant may have dropped out only for being held up.
	unlucky := func(e *entrant) bool { return e.out && slices.Min(e.times) < high }
	return r.hasRival(wide) || wide(low, high) && slices.ContainsFunc(r.entrants, unlucky)
}

// hasRival looks among the entrants that may be as fast as the leader, at the interval of their ratios to it.
func (r *race) hasRival(such func(low, high float64) bool) bool {
	leader := r.leader()
	return slices.ContainsFunc(r.entrants, func(e *entrant) bool {
		low, high := interval(e.ratios(leader))
		return !e.out && low < 1+closeCall && such(low, high)
	})
}
