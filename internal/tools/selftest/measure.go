package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/shoal/shoal"
	"github.com/shoal/shoal/internal/tools/bench"
)

const (
	timedCalls  = 5
	checkRounds = 2
)

// Measurement is the outcome of one trial. The algorithm, protocol and kernel are those that ran, and the transports
// those of all ranks, joined by "+".
type Measurement struct {
	Collective   string  `json:"collective"`
	Type         string  `json:"type"`
	Bytes        int     `json:"bytes"`
	Algorithm    string  `json:"algorithm"`
	Protocol     string  `json:"protocol"`
	Kernel       string  `json:"kernel,omitempty"`
	Transports   string  `json:"transports,omitempty"`
	Registered   bool    `json:"registered"`
	Role         string  `json:"role,omitempty"`
	Microseconds float64 `json:"time_us"`
	BusGBps      float64 `json:"busbw_gbps"`
	Wrong        int     `json:"wrong"`
}

// Outcome is what a rank, or a whole session, got through before an error, if there was one.
type Outcome struct {
	Measurements []Measurement `json:"measurements"`
	Error        string        `json:"error,omitempty"`
	// Secondary says that the error only follows from another rank's.
	Secondary bool `json:"-"`
}

func (o *Outcome) fail(err error) {
	if err != nil && o.Error == "" {
		o.Error, o.Secondary = err.Error(), errors.Is(err, shoal.ErrRankLost)
	}
}

// merge takes the slowest rank's times, and all ranks' wrong elements.
func merge(ranks []Outcome) (all Outcome) {
	for _, rank := range ranks {
		if rank.Error != "" && (all.Error == "" || all.Secondary && !rank.Secondary) {
			all.Error, all.Secondary = rank.Error, rank.Secondary
		}
		for i, m := range rank.Measurements {
			if i == len(all.Measurements) {
				all.Measurements = append(all.Measurements, m)
				continue
			}
			sum := &all.Measurements[i]
			sum.Wrong, sum.Microseconds, sum.BusGBps = sum.Wrong+m.Wrong, max(sum.Microseconds, m.Microseconds), min(sum.BusGBps, m.BusGBps)
			sum.Transports = joinTransports(sum.Transports, m.Transports)
		}
	}
	return all
}

func joinTransports(a, b string) string {
	names := strings.FieldsFunc(a+"+"+b, func(r rune) bool { return r == '+' })
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

// seat is a rank's GPU and buffers. They come before the communicator and go after it, because allocating may
// wait for the kernel of a rank that shares the GPU.
type seat struct {
	gpu    *bench.GPU
	memory bench.Buffers
}

func takeSeat(s Session, rank int) (_ seat, err error) {
	var at seat
	if at.gpu, err = bench.OpenGPU(s.GPUs[rank]); err != nil {
		return at, err
	}
	if at.memory, err = bench.AllocBuffers(s.Bytes, at.gpu.Alloc); err != nil {
		err = errors.Join(err, at.gpu.Close())
	}
	return at, err
}

// RunHere runs a session with all its ranks in this process.
func RunHere(ctx context.Context, s Session) (outcome Outcome) {
	var seats []seat
	for rank := range s.GPUs {
		at, err := takeSeat(s, rank)
		if outcome.fail(err); err != nil {
			return outcome
		}
		defer func() { outcome.fail(at.gpu.Close()) }()
		seats = append(seats, at)
	}
	comms, err := shoal.Local(ctx, len(s.GPUs), shoal.OnGPU(s.GPUs[0], s.GPUs[1:]...))
	if outcome.fail(err); err != nil {
		return outcome
	}
	outcomes := make([]Outcome, len(comms))
	var ranks sync.WaitGroup
	for rank, comm := range comms {
		ranks.Go(func() { outcomes[rank] = seats[rank].run(ctx, s, comm) })
	}
	ranks.Wait()
	return merge(outcomes)
}

// runRank runs one rank of a session, in a process that a launcher has started.
func runRank(ctx context.Context, s Session, rank int) (outcome Outcome) {
	at, err := takeSeat(s, rank)
	if outcome.fail(err); err != nil {
		return outcome
	}
	defer func() { outcome.fail(at.gpu.Close()) }()
	comm, err := shoal.Init(ctx, shoal.OnGPU(s.GPUs[rank]))
	if outcome.fail(err); err != nil {
		return outcome
	}
	return at.run(ctx, s, comm)
}

// run closes the communicator.
func (at seat) run(ctx context.Context, s Session, comm *shoal.Comm) (outcome Outcome) {
	defer func() { outcome.fail(comm.Close()) }()
	for i, t := range s.trials() {
		m, err := at.measure(ctx, comm, t, uint64(i)*2*checkRounds)
		if err != nil {
			outcome.fail(fmt.Errorf("%s of %d bytes (%v, %v): %w", m.Collective, m.Bytes, t.algorithm, t.protocol, err))
			return outcome
		}
		outcome.Measurements = append(outcome.Measurements, m)
	}
	outcome.fail(comm.Barrier(ctx))
	return outcome
}

func (at seat) measure(ctx context.Context, comm *shoal.Comm, t trial, salt uint64) (m Measurement, err error) {
	m = Measurement{
		Collective: bench.CollectiveName(t.Collective), Type: t.Type.String(), Bytes: t.Bytes(), Registered: t.registered, Role: t.role,
	}
	if t.registered {
		if err := cmp.Or(comm.Register(ctx, at.memory.Src), comm.Register(ctx, at.memory.Dst)); err != nil {
			return m, err
		}
	}
	var choice shoal.Choice
	library := bench.Shoal{Comm: comm, GPU: at.gpu, Options: bench.Pin(t.algorithm, t.protocol)}.Explained(&choice)
	wait := func() error { return library.Wait(ctx) }
	var call func() error
	for _, inPlace := range []bool{t.WorksInPlace(), false} {
		checked := bench.Trial{Workload: t.Workload, Rank: comm.Rank(), Device: at.gpu, Group: []bench.Buffers{t.Place(comm.Rank(), at.memory, inPlace)}}
		call = library.Bind(ctx, t.Workload, checked.Group)
		wrong, err := checked.Verify(salt, checkRounds, call, wait, nil)
		if err != nil {
			return m, err
		}
		m.Wrong, salt = m.Wrong+wrong, salt+checkRounds
	}
	if err := comm.Barrier(ctx); err != nil {
		return m, err
	}
	// The clock starts after a first call, which brings the ranks' streams into step.
	if err := call(); err != nil {
		return m, err
	}
	elapsed, err := at.gpu.Time(bench.Repeat(timedCalls, call), wait)
	m.Algorithm, m.Protocol, m.Microseconds = choice.Algorithm.String(), choice.Protocol.String(), elapsed/timedCalls
	m.Kernel, m.Transports = choice.Kernel, choice.Transports
	if elapsed > 0 {
		m.BusGBps = float64(m.Bytes) * t.BusFactor() / m.Microseconds / 1000
	}
	return m, err
}
